"""Measuring error and cost: the FP64 reference, each layer's sensitivity, and real runs of a plan."""

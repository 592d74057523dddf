"""Floating-point arithmetic: tensors in, tensors out."""

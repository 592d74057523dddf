"""Observe single torch calls, in the steps that are inspected and in loads and merges."""

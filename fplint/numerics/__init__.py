"""Reproduce the arithmetic of GPUs on any device. Each function takes tensors and returns tensors."""

from fplint.numerics.dots import fp32_dot, tensor_core_dot

__all__ = ["fp32_dot", "tensor_core_dot"]

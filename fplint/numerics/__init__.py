"""The arithmetic of GPUs, reproduced on any device: tensors in, tensors out."""

from fplint.numerics.dots import fp32_dot, tensor_core_dot

__all__ = ["fp32_dot", "tensor_core_dot"]

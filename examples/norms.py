import torch
from torch.nn import functional as F


def original(x):
    return F.layer_norm(x, x.shape[-1:])


def port(x):
    x = x.bfloat16()
    centred = x - x.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)
    return centred * torch.rsqrt(variance + 1e-6)

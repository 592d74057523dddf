"""Pretrained ResNet-50: `fplint profile examples/resnet.py`. Needs the `hub` extra, and downloads 100 MB.

The pictures are synthetic. For your own, use `fplint profile hf:microsoft/resnet-50 --image photo.jpg`.
"""

import torch
from torch.nn import functional
from transformers import AutoModelForImageClassification


def get_model():
    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")


def get_inputs():
    for _ in range(2):
        # Noise at several scales is nearer to a photograph than white noise is.
        scales = [functional.interpolate(torch.randn(1, 3, n, n), 224, mode="bicubic") / n**0.5 for n in (4, 14, 56)]
        yield {"pixel_values": 2 * sum(scales)}

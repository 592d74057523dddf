"""A ResNet in channels-last layout, with explicit padding and batch norm as a scale and a shift."""

import copy

import torch
import transformers
from torch import nn
from torch.nn import functional as F


def original(**options):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 24], "depths": [1, 1, 1], "layer_type": "basic"}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=20, **sizes | options))


def inputs():
    return (torch.randn(2, 3, 48, 48),)


def call(model, images):
    return model(images).logits


class Unit(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.kernel, self.stride = source.convolution.weight, source.convolution.stride
        self.gain, self.shift = source.normalization.weight, source.normalization.bias
        self.register_buffer("mean", source.normalization.running_mean)
        self.register_buffer("variance", source.normalization.running_var)

    def forward(self, x):
        edge = self.kernel.shape[-1] // 2
        x = F.pad(x, (edge, edge, edge, edge))
        x = F.conv2d(x, self.kernel, stride=self.stride)
        scale = self.gain / (self.variance + 1e-5).sqrt()
        offset = self.shift - self.mean * scale
        return x * scale[:, None, None] + offset[:, None, None]


class Residual(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.first, self.second = map(Unit, source.layer)
        self.skip = source.shortcut if isinstance(source.shortcut, nn.Identity) else Unit(source.shortcut)

    def forward(self, x):
        y = self.first(x).clamp(min=0)
        y = self.second(y)
        y += self.skip(x)
        return F.relu(y)


class Port(nn.Module):
    def __init__(self, source):
        super().__init__()
        source = copy.deepcopy(source)
        self.stem = Unit(source.resnet.embedder.embedder)
        self.body = nn.Sequential(*(Residual(stage.layers[0]) for stage in source.resnet.encoder.stages))
        self.fc = source.classifier[1]

    def forward(self, images):
        x = images.contiguous(memory_format=torch.channels_last)
        x = self.stem(x).relu()
        x = F.max_pool2d(x, 3, stride=2, padding=1)
        x = self.body(x)
        x = x.mean((2, 3))
        return self.fc(x)

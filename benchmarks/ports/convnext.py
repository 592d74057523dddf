"""ConvNeXt that stays channels-first, with 1x1 convolutions for its linear layers."""

import copy

import torch
import transformers
from torch import nn
from torch.nn import functional as F


def original(**options):
    sizes = {"num_stages": 2, "hidden_sizes": [12, 20], "depths": [2, 1], "layer_scale_init_value": 0.5}
    return transformers.ConvNextForImageClassification(transformers.ConvNextConfig(num_labels=24, **sizes | options))


def inputs():
    return (torch.randn(2, 3, 32, 32),)


def call(model, images):
    return model(images).logits


def norm(x, layer, eps=1e-6):
    variance, mean = torch.var_mean(x, dim=1, keepdim=True, correction=0)
    x = (x - mean) / (variance + eps).sqrt()
    return torch.addcmul(layer.bias[:, None, None], x, layer.weight[:, None, None])


def pointwise(x, layer):
    return F.conv2d(x, layer.weight[..., None, None], layer.bias)


def block(x, layer):
    y = F.conv2d(x, layer.dwconv.weight, layer.dwconv.bias, padding=3, groups=x.shape[1])
    y = norm(y, layer.layernorm)
    y = pointwise(y, layer.pwconv1)
    y = y * torch.special.ndtr(y.float()).to(y.dtype)
    y = pointwise(y, layer.pwconv2)
    y = y * layer.layer_scale_parameter[:, None, None]
    return x + y


class Port(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.body, self.head = copy.deepcopy(source.convnext), copy.deepcopy(source.classifier)

    def forward(self, images):
        x = self.body.embeddings.patch_embeddings(images)
        x = norm(x, self.body.embeddings.layernorm)
        for stage in self.body.encoder.stages:
            if len(stage.downsampling_layer):
                before, shrink = stage.downsampling_layer
                x = shrink(norm(x, before))
            for layer in stage.layers:
                x = block(x, layer)
        x = F.adaptive_avg_pool2d(x, 1)
        x = norm(x, self.body.layernorm, 1e-12)
        return self.head(x.flatten(1))

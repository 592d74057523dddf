"""A vision transformer that cuts its own patches, and uses torch's fused attention."""

import copy

import torch
import transformers
from torch import nn
from torch.nn import functional as F


def original(**options):
    sizes = {"hidden_size": 32, "intermediate_size": 72, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=20, **sizes | options)
    return transformers.ViTForImageClassification(config)


def inputs():
    return (torch.randn(2, 3, 16, 16),)


def call(model, images):
    return model(images).logits


def parts(module, kind):
    return [copy.deepcopy(part) for part in module.modules() if isinstance(part, kind)]


class Block(nn.Module):
    def __init__(self, linears, norms):
        super().__init__()
        *qkv, self.proj, self.fc1, self.fc2 = linears
        self.norm1, self.norm2 = norms
        self.qkv = nn.Linear(32, 96)
        self.qkv.load_state_dict(
            {key: torch.cat([each.state_dict()[key] for each in qkv]) for key in ("weight", "bias")}
        )

    def forward(self, x):
        mixed = self.qkv(self.norm1(x))
        q, k, v = mixed.reshape(len(x), -1, 3, 2, 16).permute(2, 0, 3, 1, 4)
        heard = F.scaled_dot_product_attention(q, k, v)
        heard = heard.transpose(1, 2).reshape(x.shape)
        x = x + self.proj(heard)
        hidden = self.fc1(self.norm2(x))
        hidden = hidden * 0.5 * (1 + torch.erf(hidden / 2**0.5))
        return x + self.fc2(hidden)


class Port(nn.Module):
    def __init__(self, source):
        super().__init__()
        linears, norms, (conv,) = (parts(source, kind) for kind in (nn.Linear, nn.LayerNorm, nn.Conv2d))
        self.embed = nn.Linear(48, 32)
        self.embed.load_state_dict({"weight": conv.weight.flatten(1), "bias": conv.bias})
        self.token = nn.Parameter(source.vit.embeddings.cls_token.detach().flatten().clone())
        self.places = nn.Parameter(source.vit.embeddings.position_embeddings.detach()[0].clone())
        self.blocks = nn.Sequential(*(Block(linears[6 * i : 6 * i + 6], norms[2 * i : 2 * i + 2]) for i in range(3)))
        self.norm, self.head = norms[-1], linears[-1]

    def forward(self, images):
        grid = images.reshape(len(images), 3, 4, 4, 4, 4)
        patches = grid.permute(0, 2, 4, 1, 3, 5).reshape(len(images), 16, 48)
        x = self.embed(patches)
        x = torch.cat([self.token.expand(len(x), 1, -1), x], dim=1)
        x = x + self.places
        x = self.blocks(x)
        summary = self.norm(x[:, 0])
        return self.head(summary)

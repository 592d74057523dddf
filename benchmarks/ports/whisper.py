"""Whisper's encoder, on torch's own MultiheadAttention."""

import copy

import torch
import transformers
from torch import nn
from torch.nn import functional as F


def original(**options):
    sizes = {"d_model": 36, "num_mel_bins": 10, "max_source_positions": 15, "encoder_ffn_dim": 60}
    config = transformers.WhisperConfig(encoder_layers=2, encoder_attention_heads=3, **sizes | options)
    return transformers.models.whisper.modeling_whisper.WhisperEncoder(config)


def inputs():
    return (torch.randn(2, 10, 30),)


def call(model, mel):
    return model(mel.to(model.dtype)).last_hidden_state


class Block(nn.Module):
    def __init__(self, source):
        super().__init__()
        theirs = source.self_attn
        self.attention = nn.MultiheadAttention(36, 3)
        self.attention.in_proj_weight.data = torch.cat(
            [theirs.q_proj.weight, theirs.k_proj.weight, theirs.v_proj.weight]
        )
        self.attention.in_proj_bias.data = torch.cat([theirs.q_proj.bias, torch.zeros(36), theirs.v_proj.bias])
        self.attention.out_proj = theirs.out_proj
        self.ln1, self.ln2 = source.self_attn_layer_norm, source.final_layer_norm
        self.fc1, self.fc2 = source.fc1, source.fc2

    def forward(self, x):
        y = self.ln1(x)
        y = self.attention(y, y, y)[0]
        x = x + y
        y = self.fc1(self.ln2(x))
        y = self.fc2(F.gelu(y))
        return x + y


class Port(nn.Module):
    def __init__(self, source):
        super().__init__()
        source = copy.deepcopy(source)
        self.conv1, self.conv2, self.places = source.conv1, source.conv2, source.embed_positions.weight
        self.blocks, self.ln = nn.Sequential(*map(Block, source.layers)), source.layer_norm

    def forward(self, mel):
        x = F.conv1d(mel, self.conv1.weight, self.conv1.bias, padding=1)
        x = F.gelu(x)
        x = F.conv1d(x, self.conv2.weight, self.conv2.bias, padding=1)[..., ::2]
        x = F.gelu(x).permute(2, 0, 1)
        x = x + self.places[:, None]
        x = self.blocks(x)
        return self.ln(x).transpose(0, 1)

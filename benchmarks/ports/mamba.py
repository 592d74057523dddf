"""Mamba, with its scan as a plain loop over time."""

import copy

import torch
import transformers
from torch import nn
from torch.nn import functional as F


def original(**options):
    sizes = {"hidden_size": 24, "state_size": 6, "time_step_rank": 3, "num_hidden_layers": 2, "vocab_size": 113}
    return transformers.MambaForCausalLM(transformers.MambaConfig(**sizes | options))


def inputs():
    return (torch.randint(113, (2, 9)),)


def call(model, ids):
    return model(ids, use_cache=False).logits


def scan(u, step, rates, into, out_of):
    state, outputs = 0, []
    for t in range(u.shape[1]):
        decay = torch.exp(step[:, t, :, None] * rates)
        push = step[:, t, :, None] * into[:, t, None] * u[:, t, :, None]
        state = decay * state + push
        outputs.append((state * out_of[:, t, None]).sum(-1))
    return torch.stack(outputs, dim=1).to(u.dtype)


def mix(x, mixer):
    u, gate = mixer.in_proj(x).chunk(2, dim=-1)
    padded = F.pad(u.mT, (3, 0))
    u = F.conv1d(padded, mixer.conv1d.weight, mixer.conv1d.bias, groups=48).mT
    u = F.silu(u)
    step, into, out_of = mixer.x_proj(u).split([3, 6, 6], dim=-1)
    step = F.softplus(mixer.dt_proj(step))
    rates = -mixer.A_log.float().exp()
    y = scan(u, step, rates, into, out_of)
    y = y + u * mixer.D
    return mixer.out_proj(y * F.silu(gate))


class Port(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.body = copy.deepcopy(source.backbone)

    def forward(self, ids):
        x = self.body.embeddings(ids)
        for layer in self.body.layers:
            x = x + mix(F.rms_norm(x, (24,), layer.norm.weight, 1e-5), layer.mixer)
        x = F.rms_norm(x, (24,), self.body.norm_f.weight, 1e-5)
        return F.linear(x, self.body.embeddings.weight).float()

"""Each layer's gradient sensitivity as `--train` reports it, against `--method exact`.

python benchmarks/gradient_sensitivity.py
"""

import torch
from torch import nn
from torch.nn import functional

import fplint


def transformer():
    blocks = [nn.TransformerEncoderLayer(64, 4, 256, activation="gelu", batch_first=True) for _ in range(6)]
    return nn.Sequential(nn.Embedding(200, 64), *blocks, nn.Linear(64, 200), nn.Flatten(0, 1)), torch.randint(
        200, (4, 32)
    )


def relu_mlp():
    hidden = [part for _ in range(10) for part in (nn.Linear(128, 128), nn.ReLU())]
    for layer in hidden[::2]:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*hidden, nn.Linear(128, 10)), torch.randn(64, 128)


def relu_cnn():
    blocks = [part for n in (3, *[16] * 7) for part in (nn.Conv2d(n, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())]
    return nn.Sequential(*blocks, nn.MaxPool2d(4), nn.Flatten(), nn.Linear(256, 10)), torch.randn(8, 3, 16, 16)


def loss(logits, _):
    return functional.cross_entropy(logits, torch.arange(len(logits)) % logits.shape[1])


def main():
    for build in (transformer, relu_mlp, relu_cnn):
        torch.manual_seed(0)
        model, inputs = build()
        usual, exact = (
            fplint.profile(model, inputs, train=True, loss=loss, method=method, gpu="a100")
            for method in ("adjoint", "exact")
        )
        for fmt in ("tf32", "bf16", "fp16"):
            ratios = [a.sensitivity[fmt] / b.sensitivity[fmt] for a, b in zip(usual.layers, exact.layers, strict=True)]
            factors = [max(ratio, 1 / ratio) for ratio in ratios]
            print(
                f"{build.__name__} ({usual.to_dict()['method']}), {fmt}: {sum(factor <= 2 for factor in factors)} of "
                f"{len(factors)} layers within a factor of 2; the worst is {max(factors):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()

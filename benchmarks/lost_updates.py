"""The reported share of lost updates against what `torch.optim` loses on a model that is really cast to bf16.

    python benchmarks/lost_updates.py

The real figure is the share of elements that a step leaves unchanged, averaged over steps 46 to 55.
"""

import copy
import itertools

import torch
from torch import nn
from torch.nn import functional

from fplint.profiler.ranks import Ranks
from fplint.profiler.subject import Batch, Subject, Training
from fplint.profiler.task import Task
from fplint.profiler.training import lost

OPTIMIZERS = {
    "SGD": (lambda weights, lr: torch.optim.SGD(weights, lr, momentum=0.9), (1e-3, 1e-2, 1e-1)),
    "AdamW": (torch.optim.AdamW, (1e-5, 1e-4, 1e-3)),
}


def regression(activation):
    model = nn.Sequential(nn.Linear(32, 128), activation(), nn.Linear(128, 128), activation(), nn.Linear(128, 8))
    return model, lambda: (torch.randn(64, 32), torch.randn(64, 8)), functional.mse_loss


def convolutional():
    blocks = [(nn.Conv2d(inputs, 16, 3), nn.BatchNorm2d(16), nn.ReLU()) for inputs in (3, 16)]
    model = nn.Sequential(*itertools.chain(*blocks), nn.Flatten(), nn.Linear(16 * 16, 10))
    return model, lambda: (torch.randn(16, 3, 8, 8), torch.randint(10, (16,))), functional.cross_entropy


def transformer():
    block = nn.TransformerEncoderLayer(48, 4, 96, dropout=0.1, activation="gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(100, 48), block, nn.Linear(48, 100), nn.Flatten(0, 1))
    return model, lambda: (torch.randint(100, (4, 16)), torch.randint(100, (64,))), functional.cross_entropy


MODELS = {
    "tanh MLP": lambda: regression(nn.Tanh),
    "ReLU MLP": lambda: regression(nn.ReLU),
    "CNN": convolutional,
    "transformer": transformer,
}


def really_lost(model, data, loss, make):
    model = copy.deepcopy(model).bfloat16()
    optimizer, shares = make(model), []
    for inputs, targets in itertools.islice(itertools.cycle(data), 55):
        before = nn.utils.parameters_to_vector(model.parameters())
        optimizer.zero_grad()
        loss(model(inputs.bfloat16() if inputs.is_floating_point() else inputs).float(), targets).backward()
        optimizer.step()
        shares.append((nn.utils.parameters_to_vector(model.parameters()) == before).float().mean().item())
    return sum(shares[-10:]) / 10


def reported(model, data, loss, make):
    batches = tuple(Batch((inputs,), targets=(targets,)) for inputs, targets in data)
    training = Training(lambda output, batch: loss(output, *batch.targets), make)
    task = Task(Subject("model", model, batches, training=training), train=True)
    return lost.measure(lost.record_runs(task, None, Ranks())).shares["bf16"]


def main():
    gaps = []
    print(f"{'model':12}{'batches':>8}  {'optimizer':10}{'lr':>7}{'reported':>10}{'real':>8}")
    for (name, build), count, (optimizer, (kind, rates)) in itertools.product(
        MODELS.items(), (1, 4), OPTIMIZERS.items()
    ):
        for lr in rates:
            torch.manual_seed(0)
            model, draw, loss = build()
            case = (model, [draw() for _ in range(count)], loss, lambda m, kind=kind, lr=lr: kind(m.parameters(), lr))
            ours, real = reported(*case), really_lost(*case)
            gaps.append(abs(ours - real) * 100)
            print(f"{name:12}{count:8}  {optimizer:10}{lr:7.0e}{ours:10.1%}{real:8.1%}")
    print(f"{sum(gap <= 3 for gap in gaps)} of {len(gaps)} within 3 points; the largest gap is {max(gaps):.1f}")


if __name__ == "__main__":
    main()

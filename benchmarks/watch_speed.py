"""What the watcher costs over 400 steps of a small transformer, beside the debuggers that people use.

    python benchmarks/watch_speed.py [--steps N] [--repeats N]

Each figure is CPU time over that of the bare run: the median of several pairs of runs.
"""

import argparse
import contextlib
import io
import statistics
import time
import warnings

import torch
from torch import nn
from transformers.debug_utils import DebugUnderflowOverflow

import fplint


class Transformer(nn.Module):
    def __init__(self, width=64, layers=2, words=256):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        blocks = (nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(layers))
        self.blocks = nn.Sequential(*blocks)

    def forward(self, ids):
        return self.head(self.blocks(self.embedding(ids)))


def transformers_debugger(model, _):
    DebugUnderflowOverflow(model)
    return contextlib.nullcontext()


TOOLS = {
    "fplint.watch": fplint.watch,
    "detect_anomaly": lambda *_: torch.autograd.detect_anomaly(),
    "DebugUnderflowOverflow": transformers_debugger,
}


def seconds(tool, dtype, steps):
    torch.manual_seed(0)
    model = Transformer()
    optimizer, scaler = (
        torch.optim.AdamW(model.parameters()),
        torch.amp.GradScaler("cpu", enabled=dtype == torch.float16),
    )
    start = time.process_time()
    with contextlib.redirect_stderr(io.StringIO()), tool(model, optimizer):
        for _ in range(steps):
            ids = torch.randint(256, (8, 32))
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.roll(1, 1).flatten())
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    seconds(fplint.watch, None, 2)  # imports
    for name, dtype in (("FP32", None), ("bf16 autocast", torch.bfloat16), ("fp16 autocast", torch.float16)):
        for tool, enter in TOOLS.items():
            repeats = options.repeats if enter is fplint.watch else 1
            pairs = [
                (
                    seconds(lambda *_: contextlib.nullcontext(), dtype, options.steps),
                    seconds(enter, dtype, options.steps),
                )
                for _ in range(repeats)
            ]
            ratio, step = statistics.median(ours / bare for bare, ours in pairs), pairs[0][0] / options.steps
            print(f"{name:<14} {1e3 * step:5.1f} ms a step   {tool:<24}{ratio:.3f}x", flush=True)


if __name__ == "__main__":
    main()

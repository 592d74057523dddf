"""What the watcher costs over 400 steps of a small transformer, beside the debuggers that people use.

    python benchmarks/watch_speed.py [--steps N]

Each figure is CPU time over that of the bare run. The runs are processes that take turns every ten steps, so that a
busy machine slows them alike.
"""

import argparse
import contextlib
import io
import multiprocessing
import time
import warnings

import torch
from torch import nn
from transformers.debug_utils import DebugUnderflowOverflow

import fplint


class Transformer(nn.Module):
    def __init__(self, width, layers=2, words=256):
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
    "bare": lambda *_: contextlib.nullcontext(),
    "fplint.watch": fplint.watch,
    "detect_anomaly": lambda *_: torch.autograd.detect_anomaly(),
    "DebugUnderflowOverflow": transformers_debugger,
}


def train(tool, width, dtype, steps, take_turn=lambda: None):
    torch.manual_seed(0)
    model = Transformer(width)
    optimizer, scaler = (
        torch.optim.AdamW(model.parameters()),
        torch.amp.GradScaler("cpu", enabled=dtype == torch.float16),
    )
    start = time.process_time()
    with contextlib.redirect_stderr(io.StringIO()), tool(model, optimizer):
        for step in range(steps):
            if step % 10 == 0:
                take_turn()
            ids = torch.randint(256, (8, 32))
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.roll(1, 1).flatten())
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return time.process_time() - start


def in_turns(width, dtype, steps):
    """Return each tool's seconds."""

    def work(tool, pipe):
        pipe.send(train(tool, width, dtype, steps, lambda: (pipe.send(None), pipe.recv())))

    pipes = {name: multiprocessing.Pipe() for name in TOOLS}
    for name, (ours, theirs) in pipes.items():
        multiprocessing.get_context("fork").Process(target=work, args=(TOOLS[name], theirs)).start()
        ours.recv()
    seconds = dict.fromkeys(TOOLS)
    while None in seconds.values():
        for name, (ours, _) in pipes.items():
            ours.send(None)
            seconds[name] = ours.recv()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    train(fplint.watch, 64, None, 2)  # imports
    for width, dtype in ((64, None), (128, None), (64, torch.bfloat16), (64, torch.float16)):
        seconds = in_turns(width, dtype, steps)
        bare = seconds.pop("bare")
        ratios = ", ".join(f"{tool} {each / bare:.3f}x" for tool, each in seconds.items())
        print(f"Width {width}, autocast to {dtype}, {1e3 * bare / steps:.0f} ms a step: {ratios}", flush=True)


if __name__ == "__main__":
    main()

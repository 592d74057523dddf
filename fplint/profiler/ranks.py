"""Doing a list of independent jobs: with progress, and shared among ranks under torchrun."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import distributed

A = TypeVar("A")
R = TypeVar("R")

Progress = Callable[[str, int, int], None]  # a label, jobs done, jobs in all


@dataclass(frozen=True)
class Ranks:
    progress: Progress = lambda *_: None
    rank: int = 0
    size: int = 1
    group: Any = None

    def map(self, label: str, job: Callable[[A], R], items: Sequence[A]) -> list[R]:
        """Share the jobs out, and give every rank every result. A rank does its own items in order."""
        mine = items[self.rank :: self.size]
        results: list[R] = []
        for item in mine:
            self.progress(label, len(results), len(mine))
            results.append(job(item))
        if self.size == 1:
            return results
        gathered: list[Any] = [None] * self.size
        distributed.all_gather_object(gathered, results, self.group)
        return [gathered[place % self.size][place // self.size] for place in range(len(items))]

    def announce(self, label: str) -> None:
        self.progress(label, 0, 1)


@contextmanager
def launched_ranks(progress: Progress) -> Iterator[Ranks]:
    """Yield the ranks that torchrun started, or this process alone."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        yield Ranks(progress)
        return
    ours = not distributed.is_initialized()  # a profiled script may have done it
    if ours:
        distributed.init_process_group("gloo")
    try:
        rank, group = distributed.get_rank(), distributed.new_group(backend="gloo")
        yield Ranks(progress if rank == 0 else lambda *_: None, rank, distributed.get_world_size(), group)
    finally:
        if ours:
            distributed.destroy_process_group()

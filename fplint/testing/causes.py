"""Name the lines behind a result that `assert_accurate` refuses."""

from contextlib import suppress

import torch
from torch import Tensor

from fplint.domain.blame import Line
from fplint.domain.errors import FplintError
from fplint.profiler.blame import attribution, lines
from fplint.profiler.blame.attribution import Attribution
from fplint.profiler.blame.sweep import Sweep
from fplint.report.profile import blame_words, words
from fplint.testing.calls import CallUnderTest


def lines_behind(call: CallUnderTest, name: str, exact: Tensor, scale: Tensor | float) -> list[str]:
    """Return sentences on where the result's error comes from. Each element's error counts relative to `scale`."""
    with suppress(RuntimeError, IndexError, FplintError):  # the verdict stands without them
        trace = call.record(name)
        (output,) = trace.outputs.values()
        sweep = Sweep(trace, {}, [output], torch.float64)
        if fault := sweep.faults.first([output]):
            shares = attribution.of_fault(sweep, fault)
        else:
            weights = ((sweep.narrow[output].double() - exact) / scale / scale).nan_to_num(0, 0, 0)
            shares = attribution.of_outputs(sweep, {output: weights}, {output: exact})
        found = Attribution(sweep, shares, fault)
        if found.is_trusted:
            top = blame_words.top_lines(lines.ranked(found))[:3]
            return [*(_sentence(line, starts=fault is not None) for line in top), *lines.notes(found)]
    return []


def _sentence(line: Line, *, starts: bool) -> str:
    what = f"{abs(line.share):.0%} of the error {'arises' if line.share > 0 else 'is undone'}"
    place = f" at {words.place(line.file, line.line)}," if line.file else ""
    return f"{'It starts' if starts else what}{place} where {blame_words.explanation(line)}."

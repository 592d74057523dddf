"""From a command line's TARGET, or from a caller's model, to the subjects of a profile."""

from fplint.profiler.load.cuda import has_cuda
from fplint.profiler.load.request import Request
from fplint.profiler.load.targets import load, load_callable
from fplint.profiler.load.wrappers import subject_of

__all__ = ["Request", "has_cuda", "load", "load_callable", "subject_of"]

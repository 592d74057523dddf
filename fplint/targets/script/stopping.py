"""End a script in the middle of its loop."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from fplint.ops.sites import code_owner


class Stop(BaseException):
    """Ends the script. Neither `except Exception` nor `except KeyboardInterrupt` catches it."""


class Stopper:
    def __init__(self) -> None:
        self._outside: FrameType | None = None
        self.has_stopped = False

    def run(self, script: Callable[[], object]) -> None:
        """Run the script until it ends or is stopped. What it raises while it unwinds is ignored."""
        self._outside, tracer = sys._getframe(), sys.gettrace()
        try:
            script()
        except (Stop, Exception, SystemExit):
            if not self.has_stopped:
                raise
        finally:
            sys.settrace(tracer)

    def stop(self) -> NoReturn:
        self.has_stopped = True
        raise Stop

    def again_if_stopped(self) -> None:
        """Stop again if a bare `except` swallowed the stop. This time the first line of any handler raises too."""
        if not self.has_stopped:
            return
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._outside:
            if code_owner(frame.f_code.co_filename) == "user":
                frame.f_trace = _stop_at_next_line
            frame = frame.f_back
        sys.settrace(lambda *_: None)
        raise Stop


def _stop_at_next_line(frame: FrameType, event: str, argument: Any) -> Any:
    if event == "line":
        raise Stop
    return _stop_at_next_line

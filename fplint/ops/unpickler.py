"""torch's weights-only unpickler, taught the opcodes of pickle protocols 3 to 5.

Only plain data is built here. Every global, call and change of state still goes through torch's checks.
"""

import io
import pickletools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from fplint.ops.patches import Patches
from fplint.ops.private import weights_only_unpickler

_LITERALS = ("SHORT_BINUNICODE", "BINUNICODE8", "SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8")


class _Unpickler(weights_only_unpickler.Unpickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], **options: Any) -> None:
        super().__init__(file, **options)
        self._opcodes, self._current = self._older_opcodes(file), io.BytesIO()
        self.read, self.readline = self._read, lambda: self._current.readline()

    def _read(self, size: int) -> bytes:
        if (data := self._current.read(size)) or not size:
            return data
        self._current = io.BytesIO(next(self._opcodes))
        return self._current.read(size)

    def _older_opcodes(self, file: IO[bytes]) -> Iterator[bytes]:
        """Carry out the newer opcodes, and yield each other one with its argument once torch has run the last."""
        for opcode, argument, start in pickletools.genops(file):
            if opcode.name in _LITERALS:
                self.stack.append(argument)
            elif opcode.name == "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            elif opcode.name == "ADDITEMS":
                items = self.pop_mark()
                set.update(self.stack[-1], items)
            elif opcode.name == "STACK_GLOBAL":
                name, module = self.stack.pop(), self.stack.pop()
                yield b"c" + "\n".join((module, name, "")).encode()
            elif opcode.name != "FRAME":
                assert start is not None
                end = file.tell()
                file.seek(start)
                yield file.read(end - start)


@contextmanager
def newer_protocols() -> Iterator[None]:
    """Let `torch.load(weights_only=True)` read them."""
    with Patches() as patches:
        patches.set(weights_only_unpickler, "Unpickler", _Unpickler)
        yield

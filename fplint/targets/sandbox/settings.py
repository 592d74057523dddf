"""What every process in a sandbox has to know about it."""

import json
import os
from dataclasses import asdict, dataclass

VARIABLE = "FPLINT_SANDBOX"


@dataclass(frozen=True)
class Settings:
    scratch: str  # the folder that holds everything the code writes
    writable: list[str]  # folders that stay real; these paths, and `scratch`, hold no symbolic links
    allow_processes: bool
    landlock: bool  # whether the kernel refuses the writes that the view misses
    process_group: int  # the cleanup process's, which child processes join so that it can end them
    made: list[str]  # the writable folders that fplint had to make

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def inherited(cls) -> "Settings | None":
        """Return the settings of the sandbox that this process runs in, if it runs in one."""
        return cls(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def path(self, *names: str) -> str:
        return os.path.join(self.scratch, *names)

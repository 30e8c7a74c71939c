"""Runs the programs that set a runtime up, such as uv and gcc, under a time limit."""

import os
import re
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from onnxfix.errors import Unavailable
from onnxfix.runtimes.child import NO_TELEMETRY, kill

# A token can stand before the host, in the path or in the query, so messages keep only the host.
_ADDRESS = re.compile(r"(https?://)(?:\S*@)?([\w.:\[\]-]*)\S*", re.IGNORECASE)


class Deadline:
    """One time limit for several steps."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._end = seconds, time.monotonic() + seconds

    @property
    def left(self) -> float:
        return max(self._end - time.monotonic(), 0)


class Failed(Unavailable):
    """A program ran, and exited with an error."""

    def __init__(self, program: str, output: str, status: int) -> None:
        self.status = status
        self.output = _ADDRESS.sub(r"\1\2", " ".join(output.split()))
        super().__init__(f"{program} failed: {self.output[-400:]}")


class TimedOut(Unavailable):
    """A program was killed at its deadline."""


def execute(*command: str | Path, deadline: Deadline, variables: Mapping[str, str] = os.environ) -> str:
    """Run a command, and return its combined output. A signal or the deadline kills it, with its children."""
    program = Path(command[0]).name
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**variables, **NO_TELEMETRY},
        )
    except OSError as error:
        raise Unavailable(f"cannot start {command[0]}: {error.strerror}") from error
    try:
        output = process.communicate(timeout=deadline.left)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        raise TimedOut(f"{program} did not finish within {deadline.seconds:g} s") from None
    finally:
        kill(process)
    if process.returncode:
        raise Failed(program, output, process.returncode)
    return output

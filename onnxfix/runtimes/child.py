"""A process that answers calls, and whose crashes, hangs and memory blow-ups become ordinary failures."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import psutil

from onnxfix.errors import Hang, RunFailure
from onnxfix.runtimes import channel

NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}
_POLL_SECONDS = 0.05
# Neither the script's folder nor the current one goes on sys.path, where their files could shadow other modules.
_LAUNCH = "import runpy, sys; sys.path = list(filter(None, sys.path)); runpy.run_path(sys.argv[1], run_name='__main__')"


class Death(RunFailure):
    """The process crashed, or outgrew its memory."""


class Child:
    """Runs a script that calls `channel.serve`. It starts on the first call, and again after it dies."""

    def __init__(
        self, name: str, python: Path, script: Path, variables: Mapping[str, str], timeout: float, memory: int | None
    ) -> None:
        self.timeout = timeout
        self._memory = memory or int(0.8 * psutil.virtual_memory().available)
        self._name, self._command, self._variables = name, [str(python), "-c", _LAUNCH, str(script)], variables
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @property
    def resident_memory(self) -> int:
        with contextlib.suppress(psutil.Error):
            if process := self._process:
                # On Windows a virtual environment's python.exe only launches the real one.
                members = [psutil.Process(process.pid), *(_descendants(process) if sys.platform == "win32" else ())]
                return max(member.memory_info().rss for member in members)
        return 0

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            kill(process)

    def call(self, name: str, **arguments: object) -> Any:
        process = self._process = self._process or self._start()

        def exchange() -> Any:
            assert process.stdin and process.stdout
            channel.send(process.stdin, (name, arguments))
            return channel.receive(process.stdout)

        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(exchange)
            deadline = time.monotonic() + self.timeout
            try:
                while not wait([reply], _POLL_SECONDS).done:
                    self._enforce_limits(deadline)
                if reply.exception():
                    raise Death(f"{self._name} died ({_cause_of_death(process)})")
            except BaseException:
                self.close()
                raise
        succeeded, value = reply.result()
        if not succeeded:
            raise RunFailure(value)
        return value

    def _start(self) -> subprocess.Popen[bytes]:
        pipe = subprocess.PIPE
        variables = {**os.environ, **self._variables, **NO_TELEMETRY, "ONNXFIX_PARENT": str(os.getpid())}
        try:
            return subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=variables)
        except OSError as error:
            raise RunFailure(f"cannot start {self._command[0]}: {error.strerror}") from error

    def _enforce_limits(self, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise Hang(f"{self._name} did not finish within {self.timeout:g} s")
        if self.resident_memory > self._memory:
            raise Death(f"{self._name} needed more than {self._memory >> 20} MiB of memory")


class RuntimeProcess(Child):
    """A child whose script has a call `describe`, which returns a dict with the runtime's version."""

    @property
    def version(self) -> str:
        return str(self._description["version"])

    @cached_property
    def _description(self) -> dict[str, Any]:
        return dict(self.call("describe"))


def kill(process: subprocess.Popen[bytes]) -> None:
    """Kill a process and its descendants. The process is killed first, so that it cannot start more."""
    family = _descendants(process)
    with contextlib.suppress(OSError), process:
        process.kill()
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()


def _descendants(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    try:
        return psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    except psutil.Error:
        return []


def _cause_of_death(process: subprocess.Popen[bytes]) -> str:
    try:
        status = process.wait(timeout=5)
    except subprocess.TimeoutExpired:
        return "it sent an unreadable reply"
    if status < 0:
        return signal.Signals(-status).name
    return f"exit status {status:#x}" if status > 255 else f"exit status {status}"  # Windows names crashes in hex

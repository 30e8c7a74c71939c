"""A process that answers calls, and whose crashes, hangs and memory blow-ups become ordinary failures."""

import atexit
import contextlib
import os
import signal
import subprocess
import sys
import threading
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
_IDLE_SECONDS, _MOST_IDLE_BYTES = 5, 300 << 20

_Launch = tuple[object, ...]  # the parent, and all that the process was started with
_idle: dict[_Launch, tuple[subprocess.Popen[bytes], threading.Timer]] = {}
_idle_lock = threading.Lock()


class Death(RunFailure):
    """The process crashed, or outgrew its memory."""


class Child:
    """Runs a script that calls `channel.serve`. It starts on the first call, and again after it dies."""

    may_stay_warm = False  # whether its process can serve another `Child`, since it keeps no state

    def __init__(
        self, name: str, python: Path, script: Path, variables: Mapping[str, str], timeout: float, memory: int | None
    ) -> None:
        self.timeout = timeout
        self._memory = memory or int(0.8 * psutil.virtual_memory().available)
        self._name, self._command, self._variables = name, [str(python), "-c", _LAUNCH, str(script)], variables
        self._process: subprocess.Popen[bytes] | None = None
        self._launch: _Launch = ()
        self.is_second_hand = False  # whether its process has served another `Child`
        self._thread: ThreadPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """A script calls the API again and again, and starting a process takes longer than most of its work."""
        if self._process and self.may_stay_warm and self.resident_memory < _MOST_IDLE_BYTES:
            process, self._process = self._process, None
            _keep_warm(self._launch, process)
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
        if thread := self._thread:
            self._thread = None
            thread.shutdown(wait=False)

    def start(self) -> subprocess.Popen[bytes]:
        """Start the process unless it runs, without waiting for it."""
        self._process = self._process or self._spawn()
        return self._process

    def call(self, name: str, **arguments: object) -> Any:
        process = self.start()

        def exchange() -> Any:
            assert process.stdin and process.stdout
            channel.send(process.stdin, (name, arguments))
            return channel.receive(process.stdout)

        self._thread = self._thread or ThreadPoolExecutor(1)
        reply, deadline = self._thread.submit(exchange), time.monotonic() + self.timeout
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

    def _spawn(self) -> subprocess.Popen[bytes]:
        pipe = subprocess.PIPE
        variables = {**os.environ, **self._variables, **NO_TELEMETRY, "ONNXFIX_PARENT": str(os.getpid())}
        self._launch = os.getpid(), _folder(), *self._command, *sorted(variables.items())
        warm = _take_warm(self._launch)
        self.is_second_hand = warm is not None
        if warm:
            return warm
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


def _folder() -> Path | None:
    with contextlib.suppress(OSError):  # it may have been deleted
        return Path.cwd()
    return None


def _keep_warm(launch: _Launch, process: subprocess.Popen[bytes]) -> None:
    def expire() -> None:
        with _idle_lock:
            is_idle = _idle.get(launch) == (process, timer) and _idle.pop(launch)
        if is_idle:
            kill(process)

    timer = threading.Timer(_IDLE_SECONDS, expire)
    timer.daemon = True
    if _idle.setdefault(launch, (process, timer))[0] is process:
        timer.start()
    else:
        kill(process)


def _take_warm(launch: _Launch) -> subprocess.Popen[bytes] | None:
    with _idle_lock:
        process, timer = _idle.pop(launch, (None, None))
    if timer:
        timer.cancel()
    return process if process and process.poll() is None else None


@atexit.register
def _stop_idle() -> None:
    for process in filter(None, map(_take_warm, [launch for launch in _idle if launch[0] == os.getpid()])):
        kill(process)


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

"""Calls into a worker process, and turns its crashes, hangs and memory blow-ups into ordinary failures."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import psutil

from onnxfix.runtime import channel
from onnxfix.runtime.environments import Environment

DEFAULT_TIMEOUT = 300.0
_WORKER = Path(__file__).with_name("worker.py")
_POLL_SECONDS = 0.05

Feed = Mapping[str, Any]


class RunFailure(Exception):
    """ONNX Runtime refused a model, or its process crashed, hung or outgrew its memory."""

    def __init__(self, message: str, *, fatal: bool = False) -> None:
        super().__init__(" ".join(message.split()))
        self.fatal = fatal


@dataclass(frozen=True)
class Placement:
    """Where a session put the nodes: operators stranded on the CPU with their counts, and the copies it added."""

    stranded: dict[str, int]
    copies: int


class Runner:
    """One ONNX Runtime installation. The process starts on the first call, and again after it dies."""

    def __init__(
        self, environment: Environment | None = None, *, timeout: float = DEFAULT_TIMEOUT, memory: int | None = None
    ) -> None:
        self.environment = environment or Environment()
        self.timeout = timeout
        self.memory = memory or int(0.8 * psutil.virtual_memory().available)
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with contextlib.suppress(OSError), process:
                pass

    @cached_property
    def _description(self) -> dict[str, Any]:
        return dict(self._call("describe"))

    @property
    def version(self) -> str:
        return str(self._description["version"])

    @property
    def is_cuda_build(self) -> bool:
        return bool(self._description["cuda_build"])

    def registry(self) -> dict[str, Any]:
        return dict(self._call("registry"))

    def place(self, model: Path, provider: str, *, level: str = "all", save_as: Path | None = None) -> Placement:
        """Create a session without running it. `save_as` receives the model as the optimizer left it."""
        saved = str(save_as) if save_as else None
        return Placement(**self._call("place", model=str(model), provider=provider, level=level, save_as=saved))

    def run(
        self,
        model: Path,
        feeds: Sequence[Feed],
        provider: str = "cpu",
        *,
        level: str = "all",
        seed: int = 0,
        disabled: Sequence[str] = (),
    ) -> list[list[Any] | RunFailure]:
        """The outputs for each feed, or why that feed failed. Raises if the session cannot be created."""
        self._require_real_device(provider)
        arguments = {"provider": provider, "level": level, "seed": seed, "disabled": tuple(disabled)}
        results = self._call("run", model=str(model), feeds=[dict(feed) for feed in feeds], **arguments)
        return [RunFailure(result) if isinstance(result, str) else result for result in results]

    def latency(self, model: Path, feed: Feed, provider: str = "cpu") -> float:
        self._require_real_device(provider)
        return float(self._call("latency", model=str(model), feed=dict(feed), provider=provider))

    def _require_real_device(self, provider: str) -> None:
        if provider == "cuda" and self.environment.null_device:
            raise ValueError("the null device computes nothing")

    def _start(self) -> subprocess.Popen[bytes]:
        # The variable turns TF32 off in cuBLAS and cuDNN; the provider's own option is newer than 1.17.
        variables = {**os.environ, "NVIDIA_TF32_OVERRIDE": "0", **self.environment.variables}
        # run_path keeps the worker's folder off sys.path, where its neighbours could shadow other modules.
        script = f"import runpy, sys; del sys.path[0]; runpy.run_path({str(_WORKER)!r}, run_name='__main__')"
        command = [str(self.environment.python), "-c", script]
        try:
            return subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=variables
            )
        except OSError as error:
            raise RunFailure(f"cannot start {self.environment.python}: {error.strerror}", fatal=True) from error

    def _call(self, name: str, **arguments: object) -> Any:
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
                    self._enforce_limits(process, deadline)
                if reply.exception():
                    raise RunFailure(f"ONNX Runtime's process died ({_cause_of_death(process)})", fatal=True)
            except BaseException:
                self.close()
                raise
        succeeded, value = reply.result()
        if not succeeded:
            raise RunFailure(value)
        return value

    def _enforce_limits(self, process: subprocess.Popen[bytes], deadline: float) -> None:
        if time.monotonic() > deadline:
            raise RunFailure(f"ONNX Runtime did not finish within {self.timeout:g} s", fatal=True)
        with contextlib.suppress(psutil.Error):
            if psutil.Process(process.pid).memory_info().rss > self.memory:
                raise RunFailure(f"ONNX Runtime needed more than {self.memory >> 20} MiB of memory", fatal=True)


def _cause_of_death(process: subprocess.Popen[bytes]) -> str:
    try:
        status = process.wait(timeout=5)
    except subprocess.TimeoutExpired:
        return "it sent an unreadable reply"
    return signal.Signals(-status).name if status < 0 else f"exit status {status}"

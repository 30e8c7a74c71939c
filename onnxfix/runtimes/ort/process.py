"""One ONNX Runtime installation, behind a worker process."""

import contextlib
import itertools
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnxfix.errors import Hang, RunFailure
from onnxfix.runtimes.child import RuntimeProcess
from onnxfix.runtimes.install.environments import Environment
from onnxfix.runtimes.ort.placement_log import LoggedPlacement, read_placement
from onnxfix.runtimes.runner import Feed

# What ONNX Runtime puts before the cause: a status code, the file's name, and a place in its source with a signature.
_BOILERPLATE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|\S+\.(cc|cpp|h):\d+ [\w:<>,*& ]*::[\w~]+(<\w+>)?\([^()]*\)( const)?( \[with [^]]*\])? "
)
NULL_DEVICE_VARIABLE = "ONNXFIX_NULL_DEVICE"  # the worker finds the folder of its libraries there
Shapes = list[list[int]]
_MOST_HANGS = 2  # after this many timeouts, the remaining feeds are skipped


class Backend(NamedTuple):
    """An execution provider and its options. Methods that take a `Backend` also take just its name."""

    name: str  # "cuda", or in full: "DmlExecutionProvider"
    settings: tuple[tuple[str, str], ...] = ()
    plugin: str | None = None  # the Python module that brings the provider
    replays: bool = False  # whether a run is captured, then replayed
    anchor: bytes | None = None  # a model whose session stays open, so that the provider keeps its libraries loaded


HOST = Backend("cpu")


class OrtProcess(RuntimeProcess):
    def __init__(
        self,
        environment: Environment | None = None,
        *,
        timeout: float = 300,
        memory: int | None = None,
        tf32: bool = False,
    ) -> None:
        self.environment = environment or Environment()
        self.may_stay_warm = self.environment == Environment() and not tf32
        self._open: dict[str, Any] | None = None  # the setup of the session that the last call left open
        self.durations: list[float] = []  # of each feed in the last call that had any
        # This turns TF32 off in cuBLAS and cuDNN; the provider's own option is newer than 1.17.
        variables = ({} if tf32 else {"NVIDIA_TF32_OVERRIDE": "0"}) | self.environment.variables
        worker = Path(__file__).with_name("worker.py")
        super().__init__("ONNX Runtime", self.environment.python, worker, variables, timeout, memory)

    @property
    def is_on_null_device(self) -> bool:
        return NULL_DEVICE_VARIABLE in self.environment.variables

    def __exit__(self, *_: object) -> None:
        if self._open and self.is_running:  # the process may serve another model
            with contextlib.suppress(RunFailure):
                self.call("close_session")
        super().__exit__()

    def call(self, name: str, **arguments: object) -> Any:
        self._open = None
        try:
            return super().call(name, **arguments)
        except RunFailure as failure:
            raise type(failure)(_BOILERPLATE.sub("", str(failure))) from None

    @property
    def providers(self) -> list[str]:
        return list(self._description["providers"])

    def is_built_with(self, provider: str) -> bool:
        return f"{provider.upper()}ExecutionProvider" in self.providers

    def gpu_name(self) -> str:
        return str(self.call("gpu_name"))

    def registry(self) -> dict[str, Any]:
        return dict(self.call("registry"))

    def place(
        self,
        model: Path,
        backend: Backend | str,
        *,
        level: str = "all",
        disabled: Sequence[str] = (),
        save_as: Path | None = None,
        keeps: bool = False,
    ) -> LoggedPlacement:
        """Create a session without running it. `save_as` receives the model as the optimizer left it.

        With `keeps`, a run that follows at once uses the same session.
        """
        setup = _setup(model, backend, level, disabled)
        log = self.call("placement_log", setup=setup, save_as=save_as and str(save_as), keeps=keeps)
        self._open = setup if keeps else None
        return LoggedPlacement() if setup["name"] in (HOST.name, "CPUExecutionProvider") else read_placement(log)

    def run(
        self,
        model: Path,
        feeds: Sequence[Feed],
        backend: Backend | str = HOST,
        *,
        level: str = "all",
        disabled: Sequence[str] = (),
        keeps: bool = False,
    ) -> list[list[Any] | RunFailure]:
        """The outputs for each feed, or why that feed failed. Raises if the session cannot be created."""
        setup = self._on_real_device(_setup(model, backend, level, disabled))
        return self._on_each("replay" if setup["replays"] else "run", setup, feeds, keeps=keeps)

    def dry_run(
        self,
        model: Path,
        feeds: Sequence[Feed],
        backend: Backend | str = "cuda",
        *,
        level: str = "all",
        disabled: Sequence[str] = (),
    ) -> list[Shapes | RunFailure | None]:
        """Run the provider's host code for every node on the null device, where no GPU kernel executes.

        For each feed: the shapes of the outputs, the refusal, or None if a read-back made the run show nothing.
        """
        return self._on_each("dry_run", _setup(model, backend, level, disabled), feeds)

    def dry_capture(self, model: Path, feed: Feed, backend: Backend, *, level: str = "all") -> int:
        """Capture a run on the null device. Counts the waits, read-backs and uploads that a replay cannot repeat."""
        return int(self.call("dry_capture", setup=_setup(model, backend, level), feed=dict(feed)))

    def executed(self, model: Path, feeds: Sequence[Feed]) -> set[str]:
        """The names of the nodes that run for any of the feeds, at any depth."""
        return set(self.call("executed", setup=_setup(model, HOST, "none"), feeds=list(map(dict, feeds))))

    def latency(self, model: Path, feed: Feed, backend: Backend | str = HOST) -> float:
        """The time of one run, in seconds."""
        return float(self.call("latency", setup=self._on_real_device(_setup(model, backend, "all")), feed=dict(feed)))

    def _on_each(self, call: str, setup: dict[str, Any], feeds: Sequence[Feed], *, keeps: bool = False) -> list[Any]:
        """Make one call for each feed, so that a feed that crashes the process loses only its own result."""
        results: list[Any] = []
        hangs: list[RunFailure] = []
        if setup != self._open:
            self.call("open_session", setup=setup)
        starts = []
        for feed in feeds:
            starts.append(time.monotonic())
            if len(hangs) == _MOST_HANGS:
                results.append(hangs[-1])
                continue
            try:
                results.append(self.call(call, setup=setup, feed=dict(feed)))
            except RunFailure as failure:
                results.append(failure)
                hangs += [failure] * isinstance(failure, Hang)
        self.durations = [end - start for start, end in itertools.pairwise([*starts, time.monotonic()])]
        if keeps:
            self._open = setup
        elif self.is_running:
            self.call("close_session")
        return results

    def _on_real_device(self, setup: dict[str, Any]) -> dict[str, Any]:
        if setup["name"] != HOST.name and self.is_on_null_device:
            raise ValueError("the null device computes nothing")
        return setup


def _setup(model: Path, backend: Backend | str, level: str, disabled: Sequence[str] = ()) -> dict[str, Any]:
    chosen = Backend(backend) if isinstance(backend, str) else backend
    return chosen._asdict() | {"model": str(model), "level": level, "disabled": tuple(disabled)}

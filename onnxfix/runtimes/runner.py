"""The interface through which onnxfix runs a model. Each runtime implements it once."""

import abc
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from onnxfix.errors import RunFailure

if TYPE_CHECKING:
    import onnx_ir as ir

    from onnxfix.legality import Release
    from onnxfix.runtimes import Runtime

Feed = Mapping[str, Any]
Run = list[Any] | RunFailure | None  # the outputs, the failure, or None if the run showed nothing
Verb = Literal["matched", "dry-run", "built", "accepted"]
WHOLE_MODEL = "all nodes"  # in place of an operator, when the runtime does not say which nodes it left

_Result = TypeVar("_Result")


class Placement(NamedTuple):
    """What a runtime left to its fallback."""

    stranded: Sequence[tuple[str, str]] = ()  # the operator and the name of each node that should not be there
    copies: int = 0  # between host and device
    partitions: int = 0  # for a runtime that compiles the graph: into how many pieces
    read_backs: Collection[str] = ()  # the names of the tensors that are copied to the host

    @property
    def by_operator(self) -> dict[str, int]:
        return dict(Counter(op for op, _ in self.stranded))


class Runner(abc.ABC):
    """One installed version of a runtime, on one device. Only `run` has to be written."""

    verb: Verb = "matched"  # what a success shows. Unless it is "matched", only the outputs' shapes are real.
    rounds_float32 = False  # whether it computes float32 tensors in float16
    can_only_load = True  # whether `run` without feeds loads the model
    declines_lone_nodes = False  # whether it may leave a model of one node to its fallback, as not worth taking
    why_not_run: str | None = None  # for a runner that only dry-runs: why the real device is not used

    def __init__(self, runtime: "Runtime", version: str, device: str | None = None) -> None:
        self.runtime, self.version, self.device = runtime, version, device

    @abc.abstractmethod
    def run(self, model: Path, feeds: Sequence[Feed]) -> Sequence[Run]:
        """Load the model with default settings, and run it on each feed. Raises `RunFailure` if it does not load."""

    def place(self, model: Path, graph: "ir.Graph") -> Placement:
        """For a runtime with a fallback: where the nodes go. `graph` is the same model, with its types inferred."""
        return Placement()

    def unoptimized(self) -> "Runner":
        """The same runner with its graph optimizer off."""
        return self

    def keeping_sessions(self) -> "Runner":
        """The same runner, which may reuse the last call's session. That suits no model with random operators."""
        return self

    def workaround(self, works: Callable[["Runner"], bool]) -> str | None:
        """For a model that works only unoptimized: the smallest change of settings under which it `works`."""
        return None

    def executed(self, model: Path, feeds: Sequence[Feed]) -> set[str] | None:
        """The names of the nodes that run for any of the feeds, if the runtime can tell."""
        return None

    def durations(self) -> Sequence[float]:
        """How many seconds each feed of the last `run` took, if the runner knows."""
        return ()

    def latency(self, model: Path, feed: Feed) -> float | None:
        """Seconds per run, or None if this runner's timing says nothing about the user's deployment."""
        return None

    # For a runtime that is probed.

    def identity(self) -> tuple[object, object]:
        """Which runtime this is, and its state. What was learned about it holds until the latter's `repr` changes."""
        return (self.runtime.name, self.version, self.device), None

    def within(self, seconds: float) -> "Runner":
        """The same runner with a shorter time limit for each model, if it can have one."""
        return self

    def restart(self) -> None:  # noqa: B027, since few runners keep any state
        """Discard whatever state a failure may have left behind."""

    def traceback(self) -> str:
        """Where the last failure was raised."""
        return ""

    @property
    def product(self) -> str:
        return self.runtime.product

    @property
    def release(self) -> "Release":
        """The known release that stands for this version."""
        return self.runtime.at(self.version)

    @property
    def computes(self) -> bool:
        return self.verb == "matched"

    @property
    def is_fed(self) -> bool:
        """Whether it runs the model on inputs, and does not only compile it."""
        return self.verb in ("matched", "dry-run")

    def __str__(self) -> str:
        return ", ".join(filter(None, [f"{self.product} {self.version}".lstrip(), self.device]))


def outputs_of(run: _Result | RunFailure) -> _Result:
    if isinstance(run, RunFailure):
        raise run
    return run


def with_failures(results: Sequence[Any]) -> list[Any]:
    """A worker process sends a failed run as its message."""
    return [RunFailure(result) if isinstance(result, str) else result for result in results]

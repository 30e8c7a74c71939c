"""One ONNX Runtime installation, behind a worker process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from onnxfix.runtime.child import Child, RunFailure
from onnxfix.runtime.environments import Environment

Feed = Mapping[str, Any]


@dataclass(frozen=True)
class Placement:
    """Where a session put the nodes: operators stranded on the CPU with their counts, and the copies it added."""

    stranded: dict[str, int]
    copies: int


class Runner(Child):
    def __init__(
        self, environment: Environment | None = None, *, timeout: float = 300, memory: int | None = None
    ) -> None:
        self.environment = environment or Environment()
        # This turns TF32 off in cuBLAS and cuDNN; the provider's own option is newer than 1.17.
        variables = {"NVIDIA_TF32_OVERRIDE": "0", **self.environment.variables}
        worker = Path(__file__).with_name("worker.py")
        super().__init__("ONNX Runtime", self.environment.python, worker, variables, timeout, memory)

    @cached_property
    def _description(self) -> dict[str, Any]:
        return dict(self.call("describe"))

    @property
    def version(self) -> str:
        return str(self._description["version"])

    @property
    def is_cuda_build(self) -> bool:
        return bool(self._description["cuda_build"])

    def gpu_name(self) -> str:
        return str(self.call("gpu_name"))

    def registry(self) -> dict[str, Any]:
        return dict(self.call("registry"))

    def place(self, model: Path, provider: str, *, level: str = "all", save_as: Path | None = None) -> Placement:
        """Create a session without running it. `save_as` receives the model as the optimizer left it."""
        saved = str(save_as) if save_as else None
        return Placement(**self.call("place", model=str(model), provider=provider, level=level, save_as=saved))

    def run(
        self,
        model: Path,
        feeds: Sequence[Feed],
        provider: str = "cpu",
        *,
        level: str = "all",
        disabled: Sequence[str] = (),
        exact_integers: bool = False,
    ) -> list[list[Any] | RunFailure]:
        """The outputs for each feed, or why that feed failed. Raises if the session cannot be created."""
        self._require_real_device(provider)
        arguments = {
            "provider": provider,
            "level": level,
            "disabled": tuple(disabled),
            "exact_integers": exact_integers,
        }
        results = self.call("run", model=str(model), feeds=[dict(feed) for feed in feeds], **arguments)
        return [RunFailure(result) if isinstance(result, str) else result for result in results]

    def latency(self, model: Path, feed: Feed, provider: str = "cpu") -> float:
        """Seconds a run."""
        self._require_real_device(provider)
        return float(self.call("latency", model=str(model), feed=dict(feed), provider=provider))

    def _require_real_device(self, provider: str) -> None:
        if provider == "cuda" and self.environment.null_device:
            raise ValueError("the null device computes nothing")


def outputs_of(run: list[Any] | RunFailure) -> list[Any]:
    if isinstance(run, RunFailure):
        raise run
    return run

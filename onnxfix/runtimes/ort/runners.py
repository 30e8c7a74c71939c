"""Runs models in one of ONNX Runtime's providers."""

import copy
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import onnx
import onnx_ir as ir

from onnxfix.runtimes import Placement, Runner, outputs_of
from onnxfix.runtimes.ort import optimizers
from onnxfix.runtimes.ort.process import HOST, Backend, OrtProcess
from onnxfix.runtimes.runner import Feed, Run
from onnxfix.runtimes.runtime import Runtime


class OrtRunner(Runner):
    level = "all"
    disabled: Sequence[str] = ()  # the names of optimizers
    keeps = False  # whether a session stays open after its runs

    def __init__(
        self, runtime: Runtime, process: OrtProcess, backend: Backend = HOST, device: str | None = None
    ) -> None:
        super().__init__(runtime, process.version, device)
        self.process, self.backend = process, backend

    def run(self, model: Path, feeds: Sequence[Feed]) -> Sequence[Run]:
        return self.process.run(model, feeds, self.backend, level=self.level, disabled=self.disabled, keeps=self.keeps)

    def place(self, model: Path, graph: ir.Graph) -> Placement:
        logged = self.process.place(model, self.backend, level=self.level, keeps=True)
        return Placement(logged.refused, logged.copies, read_backs={name for _, name in logged.read_backs})

    def unoptimized(self) -> Self:
        return self._with("none", ())

    def keeping_sessions(self) -> Self:
        other = copy.copy(self)
        other.keeps = True
        return other

    def workaround(self, works: Callable[[Runner], bool]) -> str:
        return optimizers.way_around(lambda level, disabled: works(self._with(level, disabled)))

    def executed(self, model: Path, feeds: Sequence[Feed]) -> set[str]:
        return self.process.executed(model, feeds)

    def durations(self) -> Sequence[float]:
        return self.process.durations

    def _with(self, level: str, disabled: Sequence[str]) -> Self:
        other = copy.copy(self)
        other.level, other.disabled = level, disabled
        return other


class ProviderRunner(OrtRunner):
    """For a provider that has no table. It may leave arithmetic on sizes and integer inputs to the CPU."""

    declines_lone_nodes = True  # OpenVINO's provider does

    def place(self, model: Path, graph: ir.Graph) -> Placement:
        logged = self.process.place(model, self.backend, level=self.level, keeps=True)  # compiling is slow
        return Placement(tuple(logged.working_on_data(graph)), logged.copies)

    def identity(self) -> tuple[object, object]:
        return (self.process.environment, self.backend), (self.version, self.process.providers)

    def restart(self) -> None:
        self.process.close()


def probe(process: OrtProcess, text: str, backend: Backend) -> Any:
    """The output of a model without inputs, in ONNX's text format. Raises `RunFailure`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "probe.onnx"
        path.write_bytes(onnx.parser.parse_model(text).SerializeToString())
        return outputs_of(process.run(path, [{}], backend, level="none")[0])[0]

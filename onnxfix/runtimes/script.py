"""Runs models with a script that defines `run(model_path, inputs)`, in a child process."""

import contextlib
import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from onnxfix.errors import BrokenRunner, Hang, RunFailure, shortened
from onnxfix.runtimes.child import Child, Death
from onnxfix.runtimes.install.environments import Environment
from onnxfix.runtimes.mats import Mat
from onnxfix.runtimes.pool import Pool
from onnxfix.runtimes.runner import Feed, Run, Runner
from onnxfix.runtimes.runtime import Runtime

_MOST_GROWTH = 1 << 30  # bytes. A process that has leaked this much is replaced.
_FEW_RUNS = 2  # a process that dies this early was not worn out


class ScriptProcess(Child):
    def __init__(self, script: Path, environment: Environment, name: str, timeout: float) -> None:
        worker = Path(__file__).with_name("script_worker.py")
        variables = environment.variables | {"RUST_LIB_BACKTRACE": "0"}  # each refusal would take 0.1 s to trace
        super().__init__(name, environment.python, worker, variables, timeout, None)
        self.script, self.environment = script, environment
        self._runs = self._memory_at_start = 0
        try:
            self.version = self._load()
        except RunFailure as failure:
            details = self.traceback()
            self.close()
            raise BrokenRunner(f"{environment.python} cannot load {script}: {failure}", details) from failure

    def run(self, model: Path, feed: Feed, names: list[str], seconds: float | None) -> list[Any]:
        if self.resident_memory > self._memory_at_start + _MOST_GROWTH:
            self.close()
        if not self.is_running:
            self._load()
        self._runs += 1
        usual, self.timeout = self.timeout, min(self.timeout, seconds or self.timeout)
        try:
            return list(self.call("run", script=str(self.script), model=str(model), feed=feed, names=names))
        except Death:
            if self._runs <= _FEW_RUNS and not self.is_second_hand:
                raise
        finally:
            self.timeout = usual
        return self.run(model, feed, names, seconds)  # an earlier model may have left the process damaged

    def identity(self) -> object:
        if not self.is_running:
            self._load()
        return self.script.read_bytes(), self.call("identity")

    def traceback(self) -> str:
        with contextlib.suppress(RunFailure):
            return str(self.call("last_traceback")) if self.is_running else ""
        return ""

    def _load(self) -> str:
        version = self.call("describe", script=str(self.script))
        self._runs, self._memory_at_start = 0, self.resident_memory
        return str(version)


class ScriptRunner(Runner):
    can_only_load = False
    _seconds: float | None = None

    def __init__(self, runtime: Runtime, pool: Pool, script: Path, environment: Environment) -> None:
        def start() -> ScriptProcess:
            return ScriptProcess(script, environment, runtime.title, pool.options.timeout)

        self._process = pool.once((script, environment), start)
        self._process.may_stay_warm = not runtime.option  # a user may edit their script between two calls
        super().__init__(runtime, self._process.version)

    def run(self, model: Path, feeds: Sequence[Feed]) -> Sequence[Run]:
        """The script loads the model for each feed, so the feeds after one that fails are not tried."""
        from onnxfix import files
        from onnxfix.files.writing import disposable_copy

        source = files.read(model)
        graph, runs = source.outline.graph, list[Run]()
        names = [output.name for output in graph.output]
        for feed in feeds:
            taken = {given.name: feed[given.name] for given in graph.input if given.name in feed}
            with disposable_copy(source) if self.runtime.option else contextlib.nullcontext(model.absolute()) as path:
                try:
                    outputs = self._process.run(path, taken, names, self._seconds)
                except RunFailure as failure:
                    kind, error = Hang if isinstance(failure, Hang) else RunFailure, str(failure)
                    return [
                        *runs,
                        *[kind(shortened(error.replace(f"{path.parent}{os.sep}", "")))] * len(feeds[len(runs) :]),
                    ]
            pairs = zip(outputs, graph.output, strict=True)
            runs.append([self._tensor(got) if kind.type.HasField("tensor_type") else got for got, kind in pairs])
        return runs

    def identity(self) -> tuple[object, object]:
        return (self._process.script, self._process.environment), self._process.identity()

    def within(self, seconds: float) -> Self:
        other = copy.copy(self)
        other._seconds = seconds
        return other

    def restart(self) -> None:
        self._process.close()

    def traceback(self) -> str:
        return self._process.traceback()

    def _tensor(self, output: Any) -> Any:
        """A script may give a tensor as nested lists."""
        with contextlib.suppress(ValueError):
            return np.asarray(output).view(Mat if self.runtime.returns_mats else np.ndarray)
        return output

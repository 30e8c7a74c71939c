"""The ONNX Runtime installations that one verification uses, and what each can do here."""

import contextlib
import shutil
import tempfile
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from onnxfix.errors import OnnxfixError
from onnxfix.findings import Premise
from onnxfix.graph.values import Array
from onnxfix.options import PathLike, VerifyOptions
from onnxfix.runtime import Environment, RunFailure, Runner, install_release, on_null_device, outputs_of
from onnxfix.targets import RELEASES, Release, Runtime

_PLAIN_PROBE = '<ir_version: 8, opset_import: ["": 13]> g (float[1] x) => (float[1] y) { y = Neg(x) }'


class Machine:
    """One installation. Its process stays up between models."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    @property
    def version(self) -> str:
        return self.runner.version

    def runtime(self, provider: str) -> Runtime:
        """The known runtime nearest to this release."""
        release = Release.parse(self.version)
        return Runtime(provider, max((known for known in RELEASES if known <= release), default=RELEASES[0]))

    @cached_property
    def gpu(self) -> str | RunFailure:
        """The GPU's name, or why CUDA cannot compute here. Listing the provider proves nothing, so run a model."""
        if not self.runner.is_built_with("cuda"):
            return RunFailure("this is the CPU build of ONNX Runtime")
        try:
            name = self.runner.gpu_name()
        except RunFailure:
            return RunFailure("no GPU here")
        try:
            self._probe(_PLAIN_PROBE, np.ones(1, np.float32), "cuda")
        except RunFailure as failure:
            return RunFailure(f"ORT {self.version} cannot use the {name} ({failure})")
        return name

    def meets(self, premise: Premise) -> bool:
        try:
            return premise.probe is not None and bool(self._probe(premise.probe, np.ones(1), "cpu"))
        except RunFailure:
            return False

    def _probe(self, text: str, x: Array, provider: str) -> Array:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "probe.onnx"
            path.write_bytes(onnx.parser.parse_model(text).SerializeToString())
            y: Array = outputs_of(self.runner.run(path, [{"x": x}], provider)[0])[0]
        return y


class Machines(contextlib.ExitStack):
    """Starts each installation once, and stops them all on exit."""

    def __init__(self, memory: int | None = None) -> None:
        super().__init__()
        self._memory = memory
        self._started: dict[Environment, Machine] = {}

    def at_hand(self, options: VerifyOptions) -> Machine | None:
        """The user's `--python`, else the ONNX Runtime that is installed beside onnxfix, if any."""
        environment = Environment(_interpreter(options.python)) if options.python else Environment()
        machine = self._start(environment, options)
        try:
            return machine if machine.version else None
        except RunFailure as failure:
            if options.python:
                raise OnnxfixError(f"{options.python} cannot run ONNX Runtime: {failure}") from failure
            return None

    def require(self, options: VerifyOptions) -> None:
        """Raise if `--python` or `--device cuda` cannot be had."""
        machine = self.at_hand(options)
        if options.device == "cuda" and not options.prove and not (machine and isinstance(machine.gpu, str)):
            raise OnnxfixError(f"--device cuda: {machine.gpu if machine else 'ONNX Runtime is not installed'}")

    def release(self, version: str, options: VerifyOptions) -> Machine:
        return self._start(install_release(version, options.progress), options)

    def null_device(self, machine: Machine, options: VerifyOptions) -> Machine:
        return self._start(on_null_device(machine.runner.environment), options)

    def _start(self, environment: Environment, options: VerifyOptions) -> Machine:
        if environment not in self._started:
            self._started[environment] = Machine(self.enter_context(Runner(environment, memory=self._memory)))
            with contextlib.suppress(RunFailure):  # importing is not what the user's time limit is for
                _ = self._started[environment].version
        self._started[environment].runner.timeout = options.timeout
        return self._started[environment]


def _interpreter(given: PathLike) -> Path:
    """A Python, by path or by name, or the one in an environment's folder. Links stay, since a venv is made of one."""
    path = Path(given)
    candidates = [path / "bin" / "python", path / "Scripts" / "python.exe", path / "python.exe", path]
    found = next((str(candidate) for candidate in candidates if candidate.is_file()), None) or shutil.which(path)
    if found is None:
        raise OnnxfixError(f"--python {given}: there is no such interpreter or environment")
    return Path(found).absolute()

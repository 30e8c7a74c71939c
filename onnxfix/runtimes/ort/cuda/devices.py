"""Runners for the CUDA provider: on a real GPU if there is one, otherwise on the null device."""

import ctypes.util
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from onnxfix.runtimes import RunFailure, Runner, Runtime, Unavailable
from onnxfix.runtimes.ort import installations
from onnxfix.runtimes.ort.cuda import null_device
from onnxfix.runtimes.ort.process import Backend, OrtProcess
from onnxfix.runtimes.ort.runners import OrtRunner, probe
from onnxfix.runtimes.ort.wheels import on_null_device
from onnxfix.runtimes.pool import Pool
from onnxfix.runtimes.runner import Feed, Run

CUDA = Backend("cuda")
NULL_DEVICE = "null device"

# cuDNN is loaded only when a kernel first needs it.
_PROBE = """<ir_version: 8, opset_import: ["": 13]>
probe () => (float[1, 1, 1, 1] y) <float[1, 1, 1, 1] x = {2}> { y = Conv(x, x) }"""
_LIBRARY = re.compile(r"\b(?:lib(?:cu|nv)\w+\.so[.\d]*|(?:cu|nv)\w+\.dll)")


class GpuRunner(OrtRunner):
    timer: OrtProcess  # a separate process for timing, with TF32 on as it is by default

    def latency(self, model: Path, feed: Feed) -> float:
        return self.timer.latency(model, feed, self.backend)


class DryRunner(OrtRunner):
    """Runs the provider's host code for every node on the null device, where no GPU kernel executes."""

    verb = "dry-run"

    def run(self, model: Path, feeds: Sequence[Feed]) -> Sequence[Run]:
        plain = self.backend._replace(settings=())  # a capture would hide the host code of later runs
        runs = self.process.dry_run(model, feeds, plain, level=self.level, disabled=self.disabled)
        is_captured = self.backend.replays and runs and not isinstance(runs[0], RunFailure)
        if is_captured and (count := self.process.dry_capture(model, feeds[0], self.backend, level=self.level)):
            runs[0] = RunFailure(f"its capture cannot be replayed: {count} calls wait, read back or upload")
        return [[np.broadcast_to(False, shape) for shape in run] if isinstance(run, list) else run for run in runs]


def start(runtime: Runtime, pool: Pool, version: str | None, backend: Backend = CUDA) -> Runner:
    has_driver = pool.options.may_use_gpu and any(map(ctypes.util.find_library, ("cuda", "nvcuda")))
    if version and not has_driver and (obstacle := null_device.obstacle()):  # the download would be of no use
        raise Unavailable(f"there is no GPU, and {obstacle}")
    process = installations.find(pool, version, CUDA.name)
    try:
        if not pool.options.may_use_gpu:
            raise Unavailable("--device cpu")
        gpu = pool.once((process.environment, CUDA), partial(working_gpu, process))
    except Unavailable as no_gpu:
        if version is None:
            raise
        null_environment = pool.once((process.environment, NULL_DEVICE), partial(on_null_device, process.environment))
        dry = DryRunner(runtime, installations.started(pool, null_environment), backend, NULL_DEVICE)
        dry.why_not_run = str(no_gpu)
        return dry
    process.may_stay_warm = False  # it would hold on to the GPU's memory
    runner = GpuRunner(runtime, process, backend, gpu)
    runner.timer = installations.started(pool, process.environment, tf32=True)
    return runner


def working_gpu(process: OrtProcess) -> str:
    """The name of the GPU. This runs a model, since a listed provider may still fail to load."""
    if not process.is_built_with(CUDA.name):
        raise Unavailable("this is the CPU build of ONNX Runtime")
    try:
        name = process.gpu_name()
    except RunFailure as failure:
        raise Unavailable("no GPU here") from failure
    try:
        probe(process, _PROBE, CUDA)
    except RunFailure as failure:
        cause = str(failure)
        if missing := _LIBRARY.search(cause):
            cause = f'{missing[0]} does not load; `pip install "onnxruntime-gpu[cuda,cudnn]"` brings it'
        raise Unavailable(f"ORT {process.version} cannot use the {name}: {cause}") from failure
    return name

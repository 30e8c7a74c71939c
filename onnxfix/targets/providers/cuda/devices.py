"""Where CUDA can be tried: on a real GPU, else on the null device."""

import re
from functools import partial

from onnxfix.runtime import Backend, RunFailure, Runner, Unavailable, on_null_device
from onnxfix.runtime.machines import NO_RUNTIME, Lab, probe
from onnxfix.runtime.rigs import DryRig, Rig

CUDA = Backend("cuda")
NULL_DEVICE = "null device"

# cuDNN is loaded only when a kernel first needs it.
_PROBE = """<ir_version: 8, opset_import: ["": 13]>
probe () => (float[1, 1, 1, 1] y) <float[1, 1, 1, 1] x = {2}> { y = Conv(x, x) }"""
_LIBRARY = re.compile(r"\b(?:lib(?:cu|nv)\w+\.so[.\d]*|(?:cu|nv)\w+\.dll)")


def rig(lab: Lab, version: str | None, backend: Backend = CUDA) -> Rig:
    runner = lab.release(version, CUDA.name) if version else lab.users() or lab.own()
    if runner is None:
        raise Unavailable(NO_RUNTIME)
    try:
        if not lab.may_use_gpu:
            raise Unavailable("--device cpu")
        gpu = lab.machines.once((runner.environment, CUDA), partial(working_gpu, runner))
    except Unavailable as no_gpu:
        if version is None:
            raise
        stand_ins = lab.machines.once((runner.environment, NULL_DEVICE), partial(on_null_device, runner.environment))
        return DryRig(lab.runner(stand_ins), backend, NULL_DEVICE, why_not_run=str(no_gpu))
    return Rig(runner, backend, gpu, timer=lab.runner(runner.environment, tf32=True))


def working_gpu(runner: Runner) -> str:
    """Its name. Listing the provider proves nothing, so this runs a model."""
    if not runner.is_built_with(CUDA.name):
        raise Unavailable("this is the CPU build of ONNX Runtime")
    try:
        name = runner.gpu_name()
    except RunFailure as failure:
        raise Unavailable("no GPU here") from failure
    try:
        probe(runner, _PROBE, CUDA)
    except RunFailure as failure:
        cause = str(failure)
        if missing := _LIBRARY.search(cause):
            cause = f'{missing[0]} does not load; `pip install "onnxruntime-gpu[cuda,cudnn]"` brings it'
        raise Unavailable(f"ORT {runner.version} cannot use the {name}: {cause}") from failure
    return name

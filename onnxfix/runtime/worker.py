"""The child process that holds ONNX Runtime. It runs as a script, where only NumPy and onnxruntime may exist."""

import collections
import contextlib
import ctypes
import os
import re
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FUSED_FROM_GATHERS = ("Split", "Squeeze")  # after placement, so the log does not list them as chosen
PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
VERBOSE, ERRORS_ONLY = 0, 3
WARM_UP_RUNS, TIMED_RUNS = 5, 20

Feed = dict[str, Any]


def describe() -> dict[str, Any]:
    import onnxruntime as ort

    return {"version": ort.__version__, "cuda_build": PROVIDERS["cuda"] in ort.get_available_providers()}


def gpu_name() -> str:
    """The name of device 0, from the driver."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0) or driver.cuDeviceGetName(name, 256, device)
    )
    if failed or not name.value:
        raise RuntimeError("the CUDA driver reports no GPU")
    return name.value.decode(errors="replace")


def registry() -> dict[str, Any]:
    """Every kernel and operator schema of this build, as plain data."""
    from onnxruntime.capi import _pybind_state as state

    def parameters(formals: Any) -> list[tuple[str, str, str]]:
        return [(formal.name, formal.typeStr, formal.option.name) for formal in formals]

    kernels = [
        {"provider": k.provider, "domain": k.domain, "op": k.op_name, "versions": k.version_range,
         "types": k.type_constraints}
        for k in state.get_all_opkernel_def()
    ]  # fmt: skip
    schemas = [
        {
            "domain": s.domain,
            "op": s.name,
            "since": s.since_version,
            "deprecated": s.deprecated,
            "inputs": parameters(s.inputs),
            "outputs": parameters(s.outputs),
            "attributes": [
                (name, a.type.name, "Single" if a.required else "Optional") for name, a in s.attributes.items()
            ],
            "types": {c.type_param_str: list(c.allowed_type_strs) for c in s.type_constraints},
        }
        for s in state.get_all_operator_schema()
    ]
    return {"kernels": kernels, "schemas": schemas}


def _session(
    model: str,
    provider: str,
    level: str = "all",
    *,
    severity: int = ERRORS_ONLY,
    save_as: str | None = None,
    disabled: tuple[str, ...] = (),
    exact_integers: bool = False,
) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{LEVELS[level]}")
    options.log_severity_level = severity
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if exact_integers:  # else fused uint8 x int8 kernels saturate on x86 processors without VNNI
        options.add_session_config_entry("session.x64quantprecision", "1")
    ort.set_default_logger_severity(severity)
    if save_as:
        options.optimized_model_filepath = save_as
    if provider == "cuda" and hasattr(ort, "preload_dlls") and "ONNXFIX_NULL_DEVICE" not in os.environ:
        ort.preload_dlls()  # finds CUDA and cuDNN when pip installed them
    extra = {"disabled_optimizers": set(disabled)} if disabled else {}
    session = ort.InferenceSession(model, options, providers=[PROVIDERS[provider]], **extra)
    # The Python wrapper retries on the CPU after provider errors, with only a log line.
    if PROVIDERS[provider] not in session.get_providers():
        raise RuntimeError(f"the {provider.upper()} provider did not load, and the session fell back to the CPU")
    session.disable_fallback()
    return session


@contextlib.contextmanager
def _native_log() -> Iterator[list[str]]:
    """Collect what the C++ side writes to standard error."""
    lines: list[str] = []
    with tempfile.TemporaryFile() as file:
        saved = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            file.seek(0)
            lines += file.read().decode(errors="replace").replace("\0", "").splitlines()


def _stranded(log: list[str]) -> dict[str, int]:
    """Operators left on the CPU against ONNX Runtime's will. It keeps shape arithmetic there by choice."""
    text = "\n".join(log)
    chosen = set(re.findall(r"Force fallback to CPU execution for node: (.*?) because", text))
    no_kernel = set(re.findall(r"kernel not found in registries for Op type: (\w+) node name: ?([^\n\x1b]*)", text))
    on_cpu, provider = [], None
    for line in log:
        if "VerifyEachNodeIsAssignedToAnEp" not in line:
            continue
        if whole := re.search(rf"All nodes placed on \[{PROVIDERS['cpu']}\]\. Number of nodes: (\d+)", line):
            return dict(collections.Counter(op for op, _ in no_kernel)) or {"all nodes": int(whole[1])}
        if heading := re.search(r"Node\(s\) placed on \[(\w+)\]", line):
            provider = heading[1]
        elif provider == PROVIDERS["cpu"] and (node := re.search(r"\]\s+(\w+) \((.*)\)", line)):
            on_cpu.append((node[1], node[2]))
    unwilling = [op for op, name in on_cpu if name not in chosen and op not in FUSED_FROM_GATHERS]
    return dict(
        collections.Counter(unwilling) | collections.Counter(op for op, name in on_cpu if (op, name) in no_kernel)
    )


def place(model: str, provider: str, level: str, save_as: str | None) -> dict[str, Any]:
    """Create a session, and read from its log where the nodes went."""
    with _native_log() as log:
        _session(model, provider, level, severity=VERBOSE, save_as=save_as)
    return {
        "stranded": _stranded(log) if provider == "cuda" else {},
        "copies": sum("Add Memcpy" in line for line in log),
    }


def _accepted(session: Any, feed: Feed) -> Feed:
    """One feed serves an original and its repair, which may have dropped an input."""
    names = {item.name for item in (*session.get_inputs(), *session.get_overridable_initializers())}
    return {name: value for name, value in feed.items() if name in names}


def run(
    model: str, feeds: list[Feed], provider: str, level: str, disabled: tuple[str, ...], exact_integers: bool
) -> list[Any]:
    """For each feed, the outputs or the error message."""
    import onnxruntime as ort

    ort.set_seed(0)  # random kernels read it while the session is created
    session = _session(model, provider, level, disabled=disabled, exact_integers=exact_integers)
    results: list[Any] = []
    for feed in feeds:
        try:
            results.append(session.run(None, _accepted(session, feed)))
        except Exception as error:
            results.append(str(error))
    return results


def latency(model: str, feed: Feed, provider: str) -> float:
    """Median seconds a run, with inputs and outputs bound to the device so that their transfer is not timed."""
    import onnxruntime as ort

    session = _session(model, provider)
    binding = session.io_binding()
    on_device = {
        name: ort.OrtValue.ortvalue_from_numpy(array, provider, 0) for name, array in _accepted(session, feed).items()
    }
    for name, value in on_device.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, provider)
    seconds = []
    for _ in range(WARM_UP_RUNS + TIMED_RUNS):
        start = time.perf_counter()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP_RUNS:])


if __name__ == "__main__":
    channel = runpy.run_path(str(Path(__file__).with_name("channel.py")))
    channel["serve"](describe, gpu_name, registry, place, run, latency)

"""The child process that holds ONNX Runtime. It runs as a script, where only NumPy and onnxruntime may exist."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import json
import math
import os
import re
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
VERBOSE, ERRORS_ONLY = 0, 3
WARM_UP_RUNS, TIMED_RUNS = 5, 20
RUNS_BEFORE_REPLAY = 3  # a captured graph is recorded in the second or third run
MOST_SIZES = 128  # elements of an output that may be computed on the host
_NEED_CUDA = ("CUDAExecutionProvider", "TensorrtExecutionProvider")
NULL_DEVICE = os.environ.get("ONNXFIX_NULL_DEVICE")  # the folder of its libraries

if TYPE_CHECKING:  # a Jetson's Python may be 3.8, which cannot evaluate these
    Feed = dict[str, Any]
    Setup = dict[str, Any]  # the fields of a `Backend`, and those of one session: model, level and so on

_sessions: list[Any] = []  # the one that is open, if any
_anchors: list[Any] = []


def describe() -> dict[str, Any]:
    import onnxruntime as ort

    return {"version": ort.__version__, "providers": ort.get_available_providers()}


def gpu_name() -> str:
    """The name of device 0, from NVIDIA's driver."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0) or driver.cuDeviceGetName(name, 256, device)
    )
    if failed or not name.value:
        raise RuntimeError("the CUDA driver reports no GPU")
    return name.value.decode(errors="replace")


@functools.lru_cache(maxsize=None)
def _devices_of(plugin: str) -> list[Any]:
    import onnxruntime as ort

    module = importlib.import_module(plugin)
    ort.register_execution_provider_library(module.get_ep_name(), module.get_library_path())
    own = [device for device in ort.get_ep_devices() if device.ep_name == module.get_ep_name()]
    return sorted(own, key=lambda found: found.device.type.name != "NPU")


def ask_plugin(plugin: str, function: str) -> Any:
    return getattr(importlib.import_module(plugin), function)()


def describe_plugin(plugin: str) -> dict[str, Any]:
    """The plugin's version, and the device that it would use."""
    hardware = next((found.device for found in _devices_of(plugin)), None)
    device = hardware and {"type": hardware.type.name, "vendor": hardware.vendor, **hardware.metadata}
    return {"version": importlib.metadata.version(plugin), "device": device}


def plugin_kernels(plugin: str) -> Any:
    from onnxruntime.capi import _pybind_state as state

    return listing["described"](state.get_registered_ep_kernel_defs(_devices_of(plugin)[0].ep_name))


def _session(setup: Setup, severity: int = ERRORS_ONLY, **fields: Any) -> Any:
    import onnxruntime as ort

    if setup["anchor"] and not _anchors:
        _anchors.append(_session({**setup, "model": setup["anchor"], "anchor": None}))
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{LEVELS[setup['level']]}")
    options.log_severity_level = severity
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for name, content in fields.items():
        setattr(options, name, content)
    ort.set_default_logger_severity(severity)
    ort.set_seed(0)  # random kernels read it while the session is created
    extra: dict[str, Any] = {"disabled_optimizers": set(setup["disabled"])} if setup.get("disabled") else {}
    if setup["plugin"]:
        if not (devices := _devices_of(setup["plugin"])):
            raise RuntimeError(f"{setup['plugin']} finds no device")
        provider = devices[0].ep_name
        options.add_provider_for_devices(devices[:1], dict(setup["settings"]))
    else:
        provider = setup["name"] if setup["name"].endswith("Provider") else f"{setup['name'].upper()}ExecutionProvider"
        extra["providers"] = [(provider, dict(setup["settings"]))]
        if provider in _NEED_CUDA and hasattr(ort, "preload_dlls") and not NULL_DEVICE:
            ort.preload_dlls()  # finds CUDA and cuDNN when pip installed them
    # The Python wrapper would retry on the CPU after a provider's error, and only print that.
    with _native_log(when=severity != VERBOSE) as log, contextlib.redirect_stdout(sys.stderr):
        session = ort.InferenceSession(setup["model"], options, **extra)
        sys.stderr.flush()
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not load, and the session fell back to the CPU. {_error_lines(log)}")
    session.disable_fallback()
    return session


def _error_lines(log: list[str]) -> str:
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", line) for line in log if re.search("(?i)error|fail", line))[:1000]


@contextlib.contextmanager
def _native_log(when: bool = True) -> Iterator[list[str]]:
    """Collect what the C++ side writes to standard error."""
    lines: list[str] = []
    if not when:
        yield lines
        return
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


def placement_log(setup: Setup, save_as: str | None, keeps: bool) -> list[str]:
    """Create a session, and return what it logs about where the nodes went. With `keeps`, it stays open."""
    close_session()
    try:
        with _native_log() as log:
            _sessions[:] = [_session(setup, VERBOSE, optimized_model_filepath=save_as or "")][:keeps]
    except RuntimeError as error:
        raise RuntimeError(f"{error} {_error_lines([line for line in log if 'EP Error' in line])}") from error
    return [line for line in log if re.search("VerifyEachNode|fallback to CPU|kernel not found|Add Memcpy", line)]


def _accepted(session: Any, feed: Feed) -> Feed:
    """The part of the feed that the session takes, since a repair may have dropped an input of the original."""
    names = {item.name for item in (*session.get_inputs(), *session.get_overridable_initializers())}
    return {name: value for name, value in feed.items() if name in names}


def open_session(setup: Setup) -> None:
    close_session()  # or both would be in memory at once
    _sessions[:] = [_session(setup)]


def close_session() -> None:
    _sessions.clear()


def _opened(setup: Setup) -> Any:
    """The open session. It is created again if the previous feed crashed the process."""
    if not _sessions:
        open_session(setup)
    return _sessions[0]


def run(setup: Setup, feed: Feed) -> list[Any]:
    session = _opened(setup)
    return list(session.run(None, _accepted(session, feed)))


def _bound(session: Any, feed: Feed, device: str, on_host: Collection[str] = ()) -> tuple[Any, dict[str, Any]]:
    """A binding whose inputs and outputs lie on the device, and those inputs."""
    import onnxruntime as ort

    binding = session.io_binding()
    inputs = {name: ort.OrtValue.ortvalue_from_numpy(x, device, 0) for name, x in _accepted(session, feed).items()}
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, "cpu" if output.name in on_host else device)
    return binding, inputs


def replay(setup: Setup, feed: Feed) -> list[Any]:
    """Capture a run on other float values, then replay it on the feed, with the same shapes and addresses."""
    session = _session(setup)
    other = {name: x.copy() if x.dtype.kind != "f" else (x * 0.5).astype(x.dtype)[...] for name, x in feed.items()}
    binding, inputs = _bound(session, other, setup["name"])
    for _ in range(RUNS_BEFORE_REPLAY):
        session.run_with_iobinding(binding)
    for name, value in inputs.items():
        value.update_inplace(feed[name])
    session.run_with_iobinding(binding)
    return list(binding.copy_outputs_to_cpu())


@functools.lru_cache(maxsize=None)
def _null_device() -> ctypes.CDLL:
    return ctypes.CDLL(str(next(Path(NULL_DEVICE or "").glob("libcudart*"))))


def dry_run(setup: Setup, feed: Feed, on_host: Collection[str] = ()) -> list[list[int]] | None:
    """The shapes of the outputs, or None if the run ended at a read-back from the device."""
    session, device = _opened(setup), _null_device()
    binding, before = session.io_binding(), device.null_read_backs()
    try:
        for name, array in _accepted(session, feed).items():
            binding.bind_cpu_input(name, array)
        for output in session.get_outputs():
            binding.bind_output(output.name, "cpu" if output.name in on_host else setup["name"])
    except Exception:  # strings, sequences and maps cannot be bound
        return None
    device.null_end_runs_at_read_back(True)
    try:
        session.run_with_iobinding(binding)
    except Exception:
        if device.null_read_backs() == before:
            raise
    finally:
        device.null_end_runs_at_read_back(False)
    return [value.shape() for value in binding.get_outputs()] if device.null_read_backs() == before else None


def dry_capture(setup: Setup, feed: Feed) -> int:
    """How many calls in a captured run could not be replayed. Other failures show in a dry run, or at load."""
    device, plain = _null_device(), setup | {"settings": ()}
    # An output that is a shape stays on the host and must be bound there. It is recognized by needing no read-back.
    outputs = zip(_opened(plain).get_outputs(), dry_run(plain, feed) or (), strict=False)
    small = [output.name for output, shape in outputs if math.prod(shape) <= MOST_SIZES]
    on_host = [name for name in small if dry_run(plain, feed, [name]) is not None]
    close_session()
    before = device.null_unreplayable()
    with contextlib.suppress(Exception):
        session = _session(setup)
        binding, _inputs = _bound(session, feed, setup["name"], on_host)
        session.run_with_iobinding(binding)  # ONNX Runtime repeats the first run until it has captured one
    device.cudaStreamEndCapture(None, ctypes.byref(ctypes.c_void_p()))
    return int(device.null_unreplayable() - before)


def executed(setup: Setup, feeds: list[Feed]) -> set[str]:
    """The names of the nodes that ran for any feed, at any depth."""
    with tempfile.TemporaryDirectory() as folder:
        session = _session(setup, enable_profiling=True, profile_file_prefix=str(Path(folder, "profile")))
        for feed in feeds:
            with contextlib.suppress(Exception):  # it has run the nodes up to its failure
                session.run(None, _accepted(session, feed))
        events = json.loads(Path(session.end_profiling()).read_bytes())
    return {event["name"].removesuffix("_kernel_time") for event in events if event["cat"] == "Node"}


def latency(setup: Setup, feed: Feed) -> float:
    """Median seconds per run, with inputs and outputs bound to the device so that their transfer is not timed."""
    session = _session(setup)
    binding, _inputs = _bound(session, feed, setup["name"])
    seconds = []
    for _ in range(WARM_UP_RUNS + TIMED_RUNS):
        start = time.perf_counter()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP_RUNS:])


if __name__ == "__main__":
    here = Path(__file__).parent
    channel, listing = (runpy.run_path(str(path)) for path in (here.parent / "channel.py", here / "kernel_listing.py"))
    facts = describe, describe_plugin, ask_plugin, gpu_name, listing["registry"], plugin_kernels
    runs = run, replay, dry_run, dry_capture
    channel["serve"](*facts, placement_log, open_session, close_session, *runs, executed, latency)

"""The child process that holds a runner script. It runs in the user's Python, which may be 3.8 with only NumPy."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import inspect
import runpy
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

_last_traceback = [""]


@functools.lru_cache(maxsize=None)
def _module(script: str) -> Any:
    sys.argv[:] = [script]
    sys.path.append(str(Path(script).parent))  # it may import the files beside it
    specification = importlib.util.spec_from_file_location("onnxfix_runner", script)
    if specification is None or specification.loader is None:
        raise ImportError("it is not a .py file")
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    if not callable(getattr(module, "run", None)):
        raise ImportError("it defines no function run(model_path, inputs)")
    return module


def _guarded(call: Any) -> Any:
    """Turn any exception into an ordinary one. A Rust panic and `sys.exit` raise others."""

    @functools.wraps(call)
    def guarded(**arguments: Any) -> Any:
        _last_traceback[0] = ""
        try:
            return call(**arguments)
        except BaseException as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
            summary = traceback.format_exception_only(type(error), error)
            _last_traceback[0] = "".join([*traceback.format_list(frames), *summary])
            raise RuntimeError(str(error) if isinstance(error, Exception) and str(error) else repr(error)) from None

    return guarded


def _is_users(filename: str) -> bool:
    return filename != __file__ and not filename.startswith("<frozen")


@_guarded
def describe(script: str) -> str:
    return str(getattr(_module(script), "VERSION", ""))


@_guarded
def run(script: str, model: str, feed: dict[str, Any], names: list[str]) -> list[Any]:
    function = _module(script).run
    extra = {"output_names": names} if "output_names" in inspect.signature(function).parameters else {}
    outputs = function(model, feed, **extra)
    if isinstance(outputs, Mapping):
        if missing := [name for name in names if name not in outputs]:
            raise LookupError(f"run returned no output named {missing[0]}")
        outputs = [outputs[name] for name in names]
    if not isinstance(outputs, (list, tuple)):
        raise TypeError(f"run has to return a list or a dict of the outputs, not {type(outputs).__name__}")
    if len(outputs) != len(names):
        raise ValueError(f"run returned {len(outputs)} outputs, and the model has {len(names)}")
    return list(map(_plain, outputs))


def _plain(output: Any) -> Any:
    """Arrays in place of the runtime's own tensors, which onnxfix's process could not unpickle."""
    if isinstance(output, (list, tuple)):
        return list(map(_plain, output))
    return output if output is None or isinstance(output, dict) else np.asarray(output)


def last_traceback() -> str:
    return _last_traceback[0]


def identity() -> list[Any]:
    """What changes when the runtime does: the installed packages, and the modules that were loaded from elsewhere."""
    packages = {(str(found.metadata["Name"]), str(found.version)) for found in importlib.metadata.distributions()}
    installed = (sys.prefix, sys.base_prefix, str(Path(__file__).parent))
    files = {vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")}
    own = (Path(file) for file in files if isinstance(file, str) and not file.startswith(installed))
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in own if file.is_file()]
    return [sys.version, sorted(packages), sorted(stamps)]


if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).with_name("channel.py")))["serve"](describe, run, last_traceback, identity)

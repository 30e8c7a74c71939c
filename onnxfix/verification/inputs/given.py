"""Inputs and expected outputs that the user supplies: arrays, .npz files and ONNX `test_data_set` folders."""

import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxfix.errors import OnnxfixError
from onnxfix.graph.narrowing import Narrowing
from onnxfix.options import Inputs
from onnxfix.runtimes.runner import Feed
from onnxfix.verification.narrow_types import is_narrow


class Sample(NamedTuple):
    feed: Feed
    expected: list[Any] | None


class _Interface(NamedTuple):
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]


def samples(given: Inputs | None, graph: ir.Graph, narrowing: Narrowing) -> list[Sample]:
    """An array's key is an input's or output's name, or `in:NAME`, `out:NAME` or `out:POSITION`.

    The arrays belong to the model as it was before any `narrowing`, which `graph` is after.
    """
    whole = _Interface(narrowing.inputs or graph.inputs, narrowing.outputs or graph.outputs)
    found = _samples(given, whole) if given is not None else []
    return [_narrowed(sample, graph, narrowing) for sample in found] if narrowing.outputs else found


def _narrowed(sample: Sample, graph: ir.Graph, narrowing: Narrowing) -> Sample:
    for name in narrowing.frozen.keys() & sample.feed.keys():
        if sample.feed[name].dtype != object and not np.array_equal(sample.feed[name], narrowing.frozen[name]):
            raise OnnxfixError(f"--inputs gives {name} another value than --freeze-value does")
    kept, wanted = ([value.name for value in values] for values in (graph.inputs, graph.outputs))
    expected = dict(zip((value.name for value in narrowing.outputs), sample.expected or (), strict=False))
    feed = {name: item for name, item in sample.feed.items() if name in kept}
    return Sample(feed, [expected[name] for name in wanted] if expected.keys() >= set(wanted) else None)


def _samples(given: Inputs, graph: _Interface) -> list[Sample]:
    if isinstance(given, Mapping):
        return [_sample(given, graph)]
    if not isinstance(given, str | os.PathLike):
        return [sample for part in given for sample in _samples(part, graph)]
    path = Path(given)
    try:
        if not path.is_dir():
            return [_sample(_read_npz(path), graph)]
        folders = sorted(path.glob("test_data_set_*")) or [path]
        return [_sample(_read_data_set(folder, graph), graph) for folder in folders]
    except OSError as error:
        raise OnnxfixError(f"cannot read the inputs {path}: {error.strerror}") from error
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, DecodeError) as error:
        raise OnnxfixError(f"{path} is neither an .npz file of plain arrays nor a test_data_set folder") from error


def _read_npz(path: Path) -> dict[str, Any]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        return dict(arrays)


def _read_data_set(folder: Path, graph: _Interface) -> dict[str, Any]:
    required = [value.name for value in graph.inputs if not value.is_initializer()]
    arrays = {}
    for file in folder.iterdir():
        if match := re.fullmatch(r"(in|out)put_(\d+)\.pb", file.name):
            tensor, position = onnx.TensorProto.FromString(file.read_bytes()), int(match[2])
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                raise OnnxfixError(f"{file} keeps its data in another file, which onnxfix does not follow")
            by_position = match[1] == "in" and tensor.name not in required and position < len(required)
            key = position if match[1] == "out" else required[position] if by_position else tensor.name
            arrays[f"{match[1]}:{key}"] = onnx.numpy_helper.to_array(tensor)
    if not arrays:
        raise OnnxfixError(f"{folder} holds neither input_0.pb nor test_data_set_0")
    return arrays


def _sample(arrays: Mapping[str, Any], graph: _Interface) -> Sample:
    inputs = {key: value for value in graph.inputs for key in (value.name, f"in:{value.name}")}
    outputs = {key: i for i, value in enumerate(graph.outputs) for key in (f"out:{i}", f"out:{value.name}", value.name)}
    feed, expected = {}, {}
    for key, array in arrays.items():
        if key in inputs:
            feed[inputs[key].name or ""] = _as_declared(array, inputs[key])
        elif key in outputs:
            expected[outputs[key]] = _as_declared(array, graph.outputs[outputs[key]])
        else:
            names = ", ".join(value.name or "" for value in graph.inputs if not value.is_initializer())
            raise OnnxfixError(f"the inputs hold {key!r}, but the model's inputs are: {names}")
    if expected and len(expected) != len(graph.outputs):
        raise OnnxfixError(
            f"the inputs hold {len(expected)} of the model's {len(graph.outputs)} outputs; give all or none"
        )
    return Sample(feed, [expected[position] for position in sorted(expected)] or None)


def _as_declared(item: Any, value: ir.Value) -> Any:
    """Convert an array to the declared type of the same kind, since NumPy defaults to float64 and int64."""
    if not isinstance(value.type, ir.TensorType):
        return list(item) if isinstance(item, Sequence) else item
    array, dtype = np.asarray(item), value.type.dtype.numpy()
    if is_narrow(value.type):  # NumPy saves these types as plain bytes
        is_raw = array.dtype.kind == "V" and array.dtype.names is None and array.itemsize == dtype.itemsize
        return (array.view(dtype) if is_raw else array.astype(dtype)).astype(np.float32)
    if not np.can_cast(array.dtype, dtype, "same_kind") and not (array.dtype.kind in "iu" and dtype.kind in "iub"):
        raise OnnxfixError(f"the array for {value.name!r} is {array.dtype}, but the model declares {dtype}")
    return array.astype(dtype)

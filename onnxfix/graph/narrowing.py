"""Narrows a model's interface as the user asks: `--freeze-value` and `--outputs`."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.errors import OnnxfixError
from onnxfix.graph.editor import FIRST_IR_WITH_PLAIN_INITIALIZERS
from onnxfix.graph.extraction import extract
from onnxfix.graph.size_names import without_tags
from onnxfix.graph.values import Array, dims, spelled, type_name


@dataclass(frozen=True)
class Narrowing:
    """How a narrowed model differs from the file, to which the user's test data may still belong."""

    inputs: Sequence[ir.Value] = ()  # of the file
    outputs: Sequence[ir.Value] = ()
    frozen: Mapping[str, Array] = field(default_factory=dict)


def narrow(model: ir.Model, typed: ir.Graph, values: Mapping[str, Any], outputs: Sequence[str]) -> Narrowing:
    """Edit a model as it was read. `typed` is a copy of its graph, with types and shapes inferred."""
    graph = model.graph
    inputs, frozen = {value.name or "": value for value in graph.inputs}, {}
    for name, given in values.items():
        if name not in inputs:
            raise OnnxfixError(f"--freeze-value {name}: no input has that name; the model has {', '.join(inputs)}")
        value = inputs[name]
        frozen[name] = _as_input(given, value)
        value.const_value, value.shape = ir.Tensor(frozen[name], name=name), ir.Shape(frozen[name].shape)
        graph.inputs.remove(value)
        graph.initializers[name] = value
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_PLAIN_INITIALIZERS)
    if outputs:
        known = _results(graph)
        names = (name for text in outputs for name in ([text] if text in known else map(str.strip, text.split(","))))
        extract(model, [_as_output(name, graph, typed) for name in dict.fromkeys(names)])
    return Narrowing(tuple(typed.inputs), tuple(typed.outputs), frozen)


def _as_input(given: Any, value: ir.Value) -> Array:
    """One number fills a fixed shape, and a flat list is folded into it."""
    subject = f"--freeze-value {value.name}"
    if not isinstance(value.type, ir.TensorType):
        raise OnnxfixError(f"{subject}: only a tensor can be frozen")
    dtype, shape = value.type.dtype, dims(value)
    try:
        array = np.asarray(given, object if dtype == ir.DataType.STRING else None)
        with np.errstate(all="raise", under="ignore"):
            typed = np.char.encode(array.astype(str)) if dtype == ir.DataType.STRING else array.astype(dtype.numpy())
        is_exact = dtype == ir.DataType.STRING or dtype.is_floating_point() or np.array_equal(typed, array)
    except (ArithmeticError, TypeError, ValueError):
        is_exact = False
    if not is_exact:
        raise OnnxfixError(f"{subject}: the input is {type_name(value)}, which cannot hold {given!r}")
    if shape is None:
        return typed
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    if typed.ndim == len(sizes) and all(size in (-1, have) for size, have in zip(sizes, typed.shape, strict=True)):
        return typed
    if typed.size == 1:
        return np.full(np.abs(sizes).astype(int), typed.ravel()[0], typed.dtype)
    if typed.ndim == 1 and -1 not in sizes and typed.size == math.prod(sizes):
        return typed.reshape(sizes)
    raise OnnxfixError(f"{subject}: the input has the shape {spelled(shape)}, and the value {spelled(typed.shape)}")


def _as_output(name: str, graph: ir.Graph, typed: ir.Graph) -> ir.Value:
    results = _results(graph)
    if name not in results:
        close = difflib.get_close_matches(name, results) or [value.name or "" for value in graph.outputs]
        raise OnnxfixError(f"--outputs {name}: no node of the main graph computes that. Try {', '.join(close)}")
    value, inferred = results[name], _results(typed).get(name)
    if inferred and not value.is_graph_output():
        value.type, value.shape = inferred.type, without_tags(inferred.shape)
    if value.type is None and not value.is_graph_output():
        raise OnnxfixError(f"--outputs {name}: its type is unknown. Choose a tensor before any custom operator")
    return value


def _results(nodes: Iterable[ir.Node]) -> dict[str, ir.Value]:
    return {value.name: value for node in nodes for value in node.outputs if value.name}

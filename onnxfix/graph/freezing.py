"""Fixes the dynamic sizes of a model's inputs, as the user asks."""

import shlex
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxfix.errors import OnnxfixError
from onnxfix.graph.editor import Editor
from onnxfix.graph.inference import Declaration, declare, declared, infer_graph, inference_error
from onnxfix.graph.nodes import all_nodes, all_values, label, op_name
from onnxfix.graph.size_folding import fold_sizes
from onnxfix.graph.values import Dim, dims, spelled, untagged

Shapes = Mapping[str, int | Sequence[int]]  # by an input's name or a dimension's


def frozen_inputs(graph: ir.Graph, wanted: Shapes) -> dict[ir.Value, tuple[Dim, ...]]:
    """The inputs that change, with their new shapes. An input's shape also fixes its named dimensions elsewhere."""
    inputs = {value.name: value for value in graph.inputs if not value.is_initializer()}
    named = {size for value in inputs.values() for size in dims(value) or () if isinstance(size, str)}
    sizes: dict[Dim, Dim] = {}
    shapes: dict[ir.Value, tuple[Dim, ...]] = {}
    for name, given in wanted.items():
        numbers = (given,) if isinstance(given, int) else tuple(given)
        if name in named and len(numbers) == 1:
            sizes[name] = numbers[0]
        elif name in inputs:
            shapes[inputs[name]] = numbers
        else:
            known = ", ".join([*map(str, inputs), *sorted(named)])
            raise OnnxfixError(f"--freeze-shape {name}: no input or dimension has that name; the model has {known}")
    for value, shape in shapes.items():
        stated = shape if value.shape is None else [sizes.get(size, size) for size in dims(value) or ()]
        if len(stated) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(stated, shape, strict=True)):
            raise OnnxfixError(f"--freeze-shape {value.name}: {spelled(shape)} contradicts its {spelled(stated)}")
    for value, shape in shapes.items():
        for size, number in zip(dims(value) or (), shape, strict=False):
            if isinstance(size, str):
                sizes.setdefault(size, number)
    for value in inputs.values():
        shapes.setdefault(value, tuple(sizes.get(size, size) for size in dims(value) or ()))
    return {value: shape for value, shape in shapes.items() if shape != (dims(value) or ())}


def open_sizes(value: ir.Value) -> list[str]:
    """An input's dynamic sizes, as `--freeze-shape` takes them."""
    shape = dims(value)
    if shape is not None and None not in shape:
        return [f"{untagged(size)}=N" for size in shape if isinstance(size, str)]
    return [f"{value.name}=" + "x".join(str(size) if isinstance(size, int) else "N" for size in shape or [None])]


def freezing_flags(graph: ir.Graph) -> str:
    """The options that would fix every size of the model's inputs."""
    wanted = {shape for value in graph.inputs if not value.is_initializer() for shape in open_sizes(value)}
    return " ".join(f"--freeze-shape {shlex.quote(shape)}" for shape in sorted(wanted))


def freeze(editor: Editor, shapes: Mapping[ir.Value, tuple[Dim, ...]]) -> None:
    """Give inputs these shapes, fold what follows, and declare the outputs' sizes."""
    graph = editor.model.graph
    broken = {label(node) for node in all_nodes(graph) if inference_error(node)}
    for value, shape in shapes.items():
        value.shape = ir.Shape(shape)
        declare(value, Declaration(value.type, value.shape))
    editor.changed = True
    infer_graph(graph)
    fold_sizes(editor)
    for node in graph:  # a subgraph may never run at these sizes
        if (error := inference_error(node)) and label(node) not in broken:
            cause = error.rpartition("Error] ")[2].strip()
            raise OnnxfixError(f"--freeze-shape: {op_name(node)} {label(node)} cannot take these shapes: {cause}")
    for value in all_values(graph):
        if (stated := declared(value)) and stated.shape is not None and len(stated.shape) == len(dims(value) or ()):
            pairs = zip(stated.shape, dims(value) or (), strict=True)
            declare(
                value, stated._replace(shape=ir.Shape([new if isinstance(new, int) else old for old, new in pairs]))
            )

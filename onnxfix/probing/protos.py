"""Writes a few nodes of a model, or of a draft, as a model of their own."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from onnxfix.graph import dims, subgraphs
from onnxfix.graph.nodes import all_nodes

_files = itertools.count()


def model_of(
    nodes: Sequence[ir.Node],
    opset: int,
    ir_version: int,
    stored: Mapping[ir.Value, Any],
    fed: Mapping[ir.Value, Any],
    outputs: Mapping[ir.Value, Any],
    *,
    is_dynamic: bool = False,
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The model and its feed. Each mapping gives the values' tensors; an output's may be None.

    The tensors' sizes are declared as fixed. With `is_dynamic`, those that are not fixed in the whole model are not.
    """
    names: dict[ir.Value | None, str] = {None: ""}
    keeps_names = any(map(subgraphs, nodes))  # a subgraph reads outer values by name

    def name(value: ir.Value | None) -> str:
        if value is not None and value not in names:
            is_kept = value.name is not None and (keeps_names or not value.name)
            names[value] = (value.name or "") if is_kept else f"tensor_{len(names)}"
        return names[value]

    def declared(value: ir.Value, tensor: Any) -> onnx.ValueInfoProto:
        if not isinstance(tensor, np.ndarray):
            info = onnx.ValueInfoProto(name=name(value))
            if value.type is not None:
                ir.serde.serialize_type_into(info.type, value.type)
            return info
        known = dims(value) if len(dims(value) or ()) == tensor.ndim else None
        pairs = zip(tensor.shape, known or [None] * tensor.ndim, strict=True)
        shape = [f"size_{size}" if is_dynamic and not isinstance(fixed, int) else size for size, fixed in pairs]
        return helper.make_tensor_value_info(name(value), helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)

    graph = helper.make_graph([], "probe", list(itertools.starmap(declared, fed.items())), [])
    graph.initializer.extend(onnx.numpy_helper.from_array(array, name(value)) for value, array in stored.items())
    for index, node in enumerate(nodes):
        written = graph.node.add(op_type=node.op_type, domain=node.domain, name=f"node_{index}")
        written.input.extend(map(name, node.inputs))
        written.output.extend(map(name, node.outputs))
        written.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    graph.output.extend(itertools.starmap(declared, outputs.items()))
    versions = {node.domain: node.version or 1 for node in all_nodes(nodes)} | {"": opset}
    imports = list(itertools.starmap(helper.make_opsetid, versions.items()))
    return helper.make_model(graph, opset_imports=imports, ir_version=ir_version), {name(v): fed[v] for v in fed}


def _prefix(index: int) -> str:
    return f"probe_{index}_"


def owner(name: str) -> int | None:
    """The position of the model that a node of a merged one came from. A runtime may have added to its name."""
    found = re.search(r"probe_(\d+)_", name)
    return int(found[1]) if found else None


def merged(parts: Sequence[tuple[onnx.ModelProto, Mapping[str, Any]]]) -> tuple[onnx.ModelProto, Mapping[str, Any]]:
    """Models of one opset side by side, with their feeds. Their outputs follow each other in order."""
    if len(parts) == 1:
        return parts[0]
    graph, feed, imports = onnx.GraphProto(name="probes"), dict[str, Any](), dict[str, onnx.OperatorSetIdProto]()
    for index, (model, own_feed) in enumerate(parts):
        graph.MergeFrom(onnx.compose.add_prefix_graph(model.graph, _prefix(index)))
        feed |= {f"{_prefix(index)}{name}": tensor for name, tensor in own_feed.items()}
        imports |= {one.domain: one for one in model.opset_import}
    return helper.make_model(graph, opset_imports=list(imports.values()), ir_version=parts[0][0].ir_version), feed


@contextlib.contextmanager
def written(model: onnx.ModelProto, folder: Path) -> Iterator[Path]:
    """Each file has a name of its own, since a runtime may keep what it has compiled by the path."""
    path = folder / f"probe-{next(_files)}.onnx"
    path.write_bytes(model.SerializeToString())
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):  # Windows keeps a file that a process has mapped
            path.unlink()

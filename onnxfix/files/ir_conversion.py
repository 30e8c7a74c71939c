"""Converts between ModelProto and the IR, without reading weights or losing what onnx-ir cannot represent.

During the conversion, a large or sparse tensor is replaced by a stub: an external tensor whose offset is an index into
a list of the real tensors. Map types become opaque types, and training graphs are kept in `model.meta`.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir

from onnxfix.errors import OnnxfixError
from onnxfix.files import duplicate_names, proto_faults, protos
from onnxfix.files.tensors import SparseTensor
from onnxfix.graph import all_nodes, maps, meta_keys, subgraphs

STUB = "onnxfix.stub"  # the location of a stub
_TRAINING = "onnxfix.training_info"

Tensors = list[ir.TensorProtocol]


def make_stub(proto: onnx.TensorProto, tensor: ir.TensorProtocol, held: Tensors) -> None:
    """Turn `proto` into a reference to `tensor`."""
    proto.ClearField("raw_data")
    point_to(proto, location=STUB, offset=len(held))
    held.append(tensor)


def stub_index(proto: onnx.TensorProto) -> int | None:
    entries = {entry.key: entry.value for entry in proto.external_data}
    return int(entries["offset"]) if entries.get("location") == STUB else None


def point_to(proto: onnx.TensorProto, **entries: object) -> None:
    proto.data_location = onnx.TensorProto.EXTERNAL
    del proto.external_data[:]
    for key, value in entries.items():
        proto.external_data.add(key=key, value=str(value))


def to_ir(proto: onnx.ModelProto, held: Tensors) -> ir.Model:
    """Convert to the IR. This modifies `proto`, whose external tensors must all be stubs."""
    scopes = protos.scopes(proto)
    _stub_sparse_tensors(scopes, held)
    for kind in protos.types(scopes):
        if not kind.HasField("tensor_type") and "map_type" in str(kind):
            kind.CopyFrom(maps.wrapped(kind))
    for opset in (*proto.opset_import, *(opset for function in proto.functions for opset in function.opset_import)):
        if opset.domain == "ai.onnx":  # another name for the default domain; of two imports the last counts
            opset.domain = ""
    renamed = duplicate_names.separate_duplicates(scopes)
    try:
        with quiet():
            model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, KeyError, ValueError) as error:
        raise OnnxfixError(f"it is damaged: {_root_cause(error)}") from error

    def unstub(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if (real := _resolve_stub(tensor, held)) is tensor:
            return tensor
        real.name, real.doc_string = tensor.name, tensor.doc_string
        real.metadata_props.update(tensor.metadata_props)
        return real

    if held:
        _map_tensors(model, unstub)
    model.meta[meta_keys.RENAMED] = renamed
    model.meta[meta_keys.MISSPELLINGS] = list(proto_faults.misspellings(proto, scopes))
    model.meta[meta_keys.REPETITIONS] = list(proto_faults.repetitions(proto, scopes))
    model.meta[meta_keys.OUTER_TYPES] = list(proto_faults.outer_types(proto, scopes))
    if proto.training_info:
        model.meta[_TRAINING] = [info.SerializeToString() for info in proto.training_info]
        model.meta[meta_keys.PINNED_NAMES] = _names_in_training(proto)
    if model.ir_version < 4:
        for value in model.graph.initializers.values():
            value.meta[meta_keys.FROZEN_INPUT] = True
    return model


def to_proto(model: ir.Model, keep_out: Callable[[ir.TensorProtocol], bool]) -> tuple[onnx.ModelProto, Tensors]:
    """The model with a stub for each tensor that `keep_out` chooses, and those tensors."""
    held: Tensors = []

    def stub(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING or not (isinstance(tensor, SparseTensor) or keep_out(tensor)):
            return tensor
        held.append(tensor)
        shape, name = ir.Shape(tensor.shape.numpy()), tensor.name or ""
        reference = ir.ExternalTensor(STUB, len(held) - 1, None, tensor.dtype, shape=shape, name=name)
        reference.doc_string = tensor.doc_string
        reference.metadata_props.update(tensor.metadata_props)
        return reference

    _map_tensors(model, stub)
    try:
        with quiet():
            proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise OnnxfixError(f"the model cannot be serialized: {_root_cause(error)}") from error
    finally:
        if held:
            _map_tensors(model, lambda tensor: _resolve_stub(tensor, held))

    scopes = protos.scopes(proto)
    if any(isinstance(tensor, SparseTensor) for tensor in held):
        _restore_sparse_tensors(scopes, held)
    for kind in protos.types(scopes):
        if kind.opaque_type.domain == maps.DOMAIN:
            kind.CopyFrom(maps.unwrapped(kind.opaque_type.name))
    for tensor in protos.tensors(scopes):
        if tensor.metadata_props:  # onnx-ir writes them twice
            entries = {entry.key: entry.value for entry in tensor.metadata_props}
            del tensor.metadata_props[:]
            tensor.metadata_props.extend(onnx.StringStringEntryProto(key=k, value=v) for k, v in entries.items())
    proto.training_info.extend(map(onnx.TrainingInfoProto.FromString, model.meta.get(_TRAINING, ())))
    return proto, held


def _resolve_stub(tensor: ir.TensorProtocol, held: Tensors) -> ir.TensorProtocol:
    return held[tensor.offset or 0] if isinstance(tensor, ir.ExternalTensor) and tensor.location == STUB else tensor


def _map_tensors(model: ir.Model, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    roots = [model.graph, *(function.graph for function in model.functions.values())]
    nodes = [node for root in roots for node in all_nodes(root) if node.attributes.data]
    for graph in (*roots, *(graph for node in nodes for graph in subgraphs(node))):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = change(value.const_value)
    holders = [function.attributes for function in model.functions.values()] + [node.attributes for node in nodes]
    for attributes in holders:
        for name, found in list(attributes.items()):
            if found.type == ir.AttributeType.TENSOR and found.value is not None:
                if (changed := change(found.value)) is not found.value:
                    attributes[name] = ir.AttrTensor(name, changed, found.doc_string)
            elif found.type == ir.AttributeType.TENSORS and found.value is not None:
                attributes[name] = ir.AttrTensors(name, [change(tensor) for tensor in found.value], found.doc_string)


def _stub_sparse_tensors(scopes: list[protos.Scope], held: Tensors) -> None:
    def stub(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        dense = onnx.TensorProto(name=sparse.values.name, data_type=sparse.values.data_type, dims=sparse.dims)
        make_stub(dense, SparseTensor(sparse), held)
        return dense

    for graph in scopes:
        if isinstance(graph, onnx.GraphProto):
            graph.initializer.extend(map(stub, graph.sparse_initializer))
    for attribute in protos.attributes(scopes):
        if attribute.type == onnx.AttributeProto.SPARSE_TENSOR and not attribute.ref_attr_name:
            name = "value" if attribute.name == "sparse_value" else attribute.name
            attribute.CopyFrom(onnx.helper.make_attribute(name, stub(attribute.sparse_tensor)))


def _restore_sparse_tensors(scopes: list[protos.Scope], held: Tensors) -> None:
    def sparse(stub: onnx.TensorProto) -> onnx.SparseTensorProto | None:
        index = stub_index(stub)
        if index is None or not isinstance(tensor := held[index], SparseTensor):
            return None
        tensor.proto.values.name = stub.name
        return tensor.proto

    for graph in scopes:
        if isinstance(graph, onnx.GraphProto):
            for position in reversed(range(len(graph.initializer))):
                if found := sparse(graph.initializer[position]):
                    graph.sparse_initializer.insert(0, found)
                    del graph.initializer[position]
    for attribute in protos.attributes(scopes):
        if attribute.HasField("t") and (found := sparse(attribute.t)):
            name = "sparse_value" if attribute.name == "value" else attribute.name
            attribute.CopyFrom(onnx.helper.make_attribute(name, found))


def _names_in_training(proto: onnx.ModelProto) -> set[str]:
    names = set()
    for info in proto.training_info:
        names |= {binding.key for binding in (*info.initialization_binding, *info.update_binding)}
        for scope in protos.scopes(onnx.ModelProto(graph=info.algorithm)):
            names |= {name for node in scope.node for name in node.input}
    return names


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence onnx-ir's warnings about an invalid model, since the passes report those faults."""
    logger = logging.getLogger("onnx_ir")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error)[:200]

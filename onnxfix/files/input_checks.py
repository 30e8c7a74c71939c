"""Early checks that refuse a damaged or oversized model with a clear message."""

import graphlib
import math
from functools import cache

import onnx
import onnx_ir as ir
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from onnxfix.errors import OnnxfixError
from onnxfix.files import protos

MOST_NODES = 5_000_000  # with functions inlined
DEEPEST_CALLS = 64
_TYPES = frozenset(ir.DataType)


def has_valid_text(serialized: bytes) -> bool:
    """Whether every name is UTF-8. onnx.proto is proto2, which hands out bytes for a name that is not."""
    try:
        _strict_model_class().FromString(serialized)
    except DecodeError:
        return False
    return True


@cache
def _strict_model_class() -> type[Message]:
    file = descriptor_pb2.FileDescriptorProto.FromString(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)
    file.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("onnx.ModelProto"))


def check_tensor(tensor: onnx.TensorProto, raw_bytes: int | None = None) -> None:
    """`raw_bytes` is the length of raw data that is not in the proto."""
    if not tensor.data_type or tensor.data_type not in _TYPES or min(tensor.dims, default=0) < 0:
        raise OnnxfixError(f"the tensor {tensor.name!r} has an unknown type or a negative size: the file is damaged")
    if raw_bytes is None and tensor.data_location == onnx.TensorProto.EXTERNAL:
        return
    dtype, count = ir.DataType(tensor.data_type), math.prod(tensor.dims)
    if raw_bytes is None and not tensor.HasField("raw_data"):
        held = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(dtype)))
        packed = dtype != ir.DataType.STRING and dtype.bitwidth in (2, 4)
        expected = -(-count * dtype.bitwidth // 8) if packed else count * (2 if "COMPLEX" in dtype.name else 1)
    else:
        held = len(tensor.raw_data) if raw_bytes is None else raw_bytes
        expected = -1 if dtype == ir.DataType.STRING else -(-count * dtype.bitwidth // 8)
    if held != expected:
        raise OnnxfixError(
            f"the tensor {tensor.name!r} does not hold the data for its shape {list(tensor.dims)}: "
            "the file is damaged. Export or download it again"
        )


def check_attributes(scopes: list[protos.Scope]) -> None:
    for attribute in protos.attributes(scopes):
        if not (attribute.type or attribute.ref_attr_name):
            raise OnnxfixError(f"the attribute {attribute.name!r} has no type: the file is damaged. Export it again")


def check_size(model: onnx.ModelProto) -> None:
    """Refuse a model whose functions are recursive, or would inline to more nodes than fit in memory."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    def callees(scope: protos.Scope) -> list[tuple[str, str, str]]:
        inner = [call for node in scope.node for graph in protos.subgraphs(node) for call in callees(graph)]
        return [(node.domain, node.op_type, node.overload) for node in scope.node] + inner

    calls = {identifier: callees(function) for identifier, function in functions.items()}
    sizes: dict[tuple[str, str, str], int] = {}
    depths: dict[tuple[str, str, str], int] = {}
    try:
        for identifier in graphlib.TopologicalSorter(calls).static_order():
            if identifier in calls:
                sizes[identifier] = 1 + sum(sizes.get(callee, 1) for callee in calls[identifier])
                depths[identifier] = 1 + max((depths.get(callee, 0) for callee in calls[identifier]), default=0)
    except graphlib.CycleError as error:
        names = " -> ".join(name for _, name, _ in error.args[1])
        raise OnnxfixError(f"its functions call themselves ({names}), which ONNX forbids") from error
    if max(depths.values(), default=0) > DEEPEST_CALLS:
        raise OnnxfixError(f"its functions are nested more than {DEEPEST_CALLS} deep, which is onnxfix's limit")
    total = sum(sizes.get(callee, 1) for callee in callees(model.graph)) if functions else len(model.graph.node)
    if total > MOST_NODES:
        raise OnnxfixError(
            f"it has more than {MOST_NODES:,} nodes with its functions inlined, which is onnxfix's limit"
        )

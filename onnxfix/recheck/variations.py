"""Variations of an example, which the optimizer may fold back into the same pattern."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix.graph import Builder, all_nodes, consumers, rank, type_name
from onnxfix.graph.chains import barrier
from onnxfix.graph.inference import infer_graph, set_declarations_aside
from onnxfix.runtimes.runner import Feed

Spelling = Callable[[Builder, ir.Value], ir.Value | None]  # None where it does not apply

_NUMBERS = ("float", "double", "float16", "int32", "int64")
_CASTABLE = (*_NUMBERS, "int8", "uint8", "bool")


class Variation(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: Feed


def _behind_a_cast(op: Builder, weight: ir.Value) -> ir.Value | None:
    if weight.const_value is None or type_name(weight) not in _CASTABLE:
        return None
    elements = weight.const_value.numpy()
    other = elements.astype(np.float32 if elements.dtype != np.float32 else np.float64)
    with np.errstate(all="ignore"):
        is_exact = np.array_equal(other.astype(elements.dtype), elements)
    return op.Cast(op.const(other), to=weight.dtype) if is_exact else None


def _on(types: tuple[str, ...], spelling: Spelling) -> Spelling:
    return lambda op, x: spelling(op, x) if type_name(x) in types else None


_AT_RUN_TIME = "computed at run time"
_OF_CONSTANTS: dict[str, Spelling] = {
    "behind a Cast": _behind_a_cast,
    "behind an Identity": lambda op, x: op.Identity(x),
    "computed from constants": _on(_NUMBERS, lambda op, x: op.Neg(op.Neg(x))),
    _AT_RUN_TIME: _on(_CASTABLE, barrier),
}
_OF_RESULTS: dict[str, Spelling] = {
    "behind an Identity": lambda op, x: op.Identity(x),
    "cast to its own type": _on(_CASTABLE, lambda op, x: op.Cast(x, to=x.dtype)),
    "times 1": _on(_NUMBERS, lambda op, x: op.Mul(x, 1)),
    "plus 0": _on(_NUMBERS, lambda op, x: op.Add(x, 0)),
    "times 2": _on(_NUMBERS[:3], lambda op, x: op.Mul(x, 2)),
    "expanded to its own shape": _on(_NUMBERS, lambda op, x: op.Expand(x, [1]) if rank(x) else None),
}


def variations(model: onnx.ModelProto, feeds: Feed) -> Iterator[Variation]:
    """Vary one value at a time: each constant, and each value between two nodes, in each way that applies."""
    read = {name for node in model.graph.node for name in node.input}
    places = [(weight.name, _OF_CONSTANTS) for weight in model.graph.initializer]
    places += [(name, _OF_RESULTS) for node in model.graph.node for name in node.output if name and name in read]
    for name, spellings in places:
        for title, spelling in spellings.items():
            varied, given = typed(copy.deepcopy(model)), dict[str, Any](feeds)
            value = ir.convenience.create_value_mapping(varied.graph)[name]
            if title == _AT_RUN_TIME and value.const_value is not None:
                given[name], value.const_value = value.const_value.numpy(), None
                del varied.graph.initializers[name]
                varied.graph.inputs.append(value)
            if _respell(varied, value, spelling):
                yield Variation(f"{name} {title}", _written(varied, model), given)


def typed(model: onnx.ModelProto) -> ir.Model:
    result = ir.from_proto(model)
    for node in all_nodes(result.graph):
        node.version = result.opset_imports[node.domain]
    set_declarations_aside(result.graph)
    infer_graph(result.graph)
    return result


def _respell(model: ir.Model, value: ir.Value, spelling: Spelling) -> bool:
    op, uses = Builder(model.opset_imports[""]), list(value.uses())
    if (new := spelling(op, value)) is None:
        return False
    nodes = op.take()
    for number, each in enumerate(dict.fromkeys(v for node in nodes for v in (*node.inputs, *node.outputs) if v)):
        if each.name is None:
            each.name = f"varied_{number}"
            if each.const_value is not None:
                model.graph.register_initializer(each)
    for reader, position in uses:
        reader.replace_input_with(position, new)
    if before := value.producer():
        model.graph.insert_after(before, nodes)
    else:
        model.graph.insert_before(model.graph[0], nodes)
    if value.is_initializer() and not consumers(value):
        model.graph.initializers.pop(value.name or "")
    return True


def _written(varied: ir.Model, original: onnx.ModelProto) -> onnx.ModelProto:
    """Serialize the model without its inferred shapes, since the runtime would trust them."""
    proto = ir.to_proto(varied)
    del proto.graph.value_info[:], proto.graph.output[:]
    proto.graph.value_info.extend(original.graph.value_info)
    proto.graph.output.extend(original.graph.output)
    return proto

"""Builds new nodes outside the model: `op.Add(op.Conv(x, w, pads=[1, 1, 1, 1]), 1.0)`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np
import onnx_ir as ir

from onnxfix.errors import Unsupported
from onnxfix.graph.inference import infer_node
from onnxfix.graph.limits import Limit
from onnxfix.graph.meta_keys import REPLACES
from onnxfix.graph.nodes import all_nodes, attributes, detach, op_name, wants
from onnxfix.graph.values import Array, constant, contents, shared_shape, stored_tensor
from onnxfix.graph.vendor_schemas import any_schema
from onnxfix.signatures import Schema, parameter_at


@dataclass(frozen=True, eq=False)
class Bound:
    """A value together with the builder that emits operations on it. The subclass `Term` adds Python's operators."""

    op: "Builder"
    value: ir.Value


Operand = ir.Value | Bound | Array | np.generic | float | Sequence[float | ir.Value | Bound] | None
Outputs = ir.Value | Sequence[ir.Value | None]


@dataclass(frozen=True)
class Draft:
    """Nodes that could replace one node. `outputs` lines up with that node's outputs."""

    nodes: list[ir.Node]
    outputs: list[ir.Value | None]
    loss: str | None = None
    caveat: str | None = None


class _Emit(Protocol):
    def __call__(self, *operands: Operand, **attributes: Any) -> ir.Value: ...


class Builder:
    """Emits nodes written for one opset, with their types and shapes inferred.

    A Python number or list becomes a constant of the type that the operator expects there. A NumPy array keeps its
    own type. A list may mix integers with int64 scalars that are known only at run time. An attribute that is
    None is left out.
    """

    def __init__(self, opset: int, limits: Mapping[Limit, int] | None = None) -> None:
        self.opset, self._limits = opset, limits or {}
        self._nodes: list[ir.Node] = []
        self._shapes: dict[ir.Value, ir.Value] = {}
        self._loss: str | None = None
        self._caveat: str | None = None

    def __getattr__(self, op_type: str) -> _Emit:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *operands, **attributes: self.emit(op_type, operands, attributes)[0]

    def emit(
        self,
        op: str,
        operands: Sequence[Operand],
        attributes: Mapping[str, Any] | None = None,
        *,
        outputs: int = 1,
        version: int | None = None,
    ) -> Sequence[ir.Value]:
        """The general form: any domain (`com.microsoft::GridSample`), any number of outputs."""
        domain, _, op_type = op.rpartition("::")
        version = version or (1 if domain else self.opset)
        values = self._values(any_schema(op, version), operands)
        while values and values[-1] is None:
            values.pop()
        converted = [_attribute(name, value) for name, value in (attributes or {}).items() if value is not None]
        node = ir.Node(domain, op_type, values, converted, num_outputs=outputs, version=version)
        self.adopt([node])
        return node.outputs

    def like(self, node: ir.Node, operands: Sequence[Operand] | None = None, **changes: Any) -> Sequence[ir.Value]:
        """The same operator again, with other inputs or attributes. A change to None drops the attribute."""
        values = self.emit(
            op_name(node),
            node.inputs if operands is None else operands,
            attributes(node) | changes,
            outputs=len(node.outputs),
            version=node.version if node.domain else None,
        )
        for old, new in zip(node.outputs, values, strict=True):
            if old.name == "":
                new.name = ""
            elif new.type is None and operands is None:
                new.type = old.type
        return values

    def const(self, elements: Any, dtype: ir.DataType | None = None) -> ir.Value:
        array = np.asarray(elements)
        if dtype is not None:
            array = array.astype(dtype.numpy())
        elif not isinstance(elements, np.ndarray | np.generic) and array.dtype in (np.float64, np.int32):
            # NumPy 1 on Windows gives Python's integers 32 bits.
            array = array.astype(np.float32 if array.size and array.dtype == np.float64 else np.int64)
        return self.tensor(ir.Tensor(array if array.flags.c_contiguous else array.copy()))

    def tensor(self, tensor: ir.TensorProtocol) -> ir.Value:
        return ir.Value(
            const_value=tensor, type=ir.TensorType(tensor.dtype), shape=shared_shape(tuple(tensor.shape.numpy()))
        )

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """A Cast, unless the value has that type already or is a small constant."""
        if value.dtype == dtype:
            return value
        known = contents(value) if stored_tensor(value) is not None else None
        if known is not None and _casts_as_numpy_does(known, dtype):
            with np.errstate(over="ignore"):
                return self.const(known, dtype)
        return self.Cast(value, to=dtype)

    def shape(self, value: ir.Value) -> ir.Value:
        """A Shape, emitted once for each value in a draft."""
        if value not in self._shapes:
            self._shapes[value] = self.Shape(value)
        return self._shapes[value]

    def limit(self, what: Limit) -> int:
        """The target's value for a limit, taken from the problem of the node that is being rewritten."""
        return self._limits.get(what, what.value)

    def lossy(self, why: str) -> None:
        """Mark this rewrite as changing the numbers beyond rounding, so that it needs `--allow-lossy`."""
        self._loss = why

    def caveat(self, text: str) -> None:
        """Have the report say for which unusual inputs, such as NaN, this rewrite differs from what it replaces."""
        self._caveat = text

    def adopt(self, nodes: Sequence[ir.Node]) -> None:
        """Add nodes that were not made by this builder, and infer their types and shapes."""
        for node in all_nodes(nodes):
            node.version = node.version or (1 if node.domain else self.opset)
        for node in nodes:
            infer_node(node)
        self._nodes += nodes

    def take(self) -> list[ir.Node]:
        """The nodes emitted since the last call."""
        nodes, self._nodes, self._loss, self._caveat = self._nodes, [], None, None
        self._shapes.clear()
        return nodes

    def draft(self, replaced: ir.Node, results: Outputs) -> Draft:
        """Finish a replacement. Each output gets a distinct new value, so that it can take over the old name."""
        given = [results] if isinstance(results, ir.Value) else list(results)
        emitted = set(self._nodes)
        outputs: list[ir.Value | None] = []
        for position, old in enumerate(replaced.outputs):
            new = given[position] if position < len(given) and old.name != "" else None
            if new is None and wants(replaced, position):
                raise Unsupported(f"onnxfix cannot compute its output {position}")
            if new is not None and (new.producer() not in emitted or new in outputs):
                new = self.Identity(new)
            if new is not None:
                new.meta[REPLACES] = old
            outputs.append(new)
        loss, caveat = self._loss, self._caveat
        return Draft(_needed(self.take(), outputs), outputs, loss, caveat)

    def _values(self, schema: Schema | None, operands: Sequence[Operand]) -> list[ir.Value | None]:
        operands = [self._joined(operand) for operand in operands]
        if all(isinstance(operand, ir.Value) for operand in operands):
            return cast("list[ir.Value | None]", operands)
        formals = schema.inputs if schema else ()
        parameters = [parameter_at(formals, position) if formals else None for position in range(len(operands))]
        bound = {p.type: v.dtype for p, v in zip(parameters, operands, strict=True) if p and isinstance(v, ir.Value)}
        values = []
        for parameter, operand in zip(parameters, operands, strict=True):
            dtype = None
            if schema and parameter and isinstance(operand, int | float | Sequence):
                allowed = schema.allowed(parameter)
                only = ir.DataType.__members__.get(next(iter(allowed)).upper()) if len(allowed) == 1 else None
                dtype = bound.get(parameter.type) or only
            values.append(operand if operand is None or isinstance(operand, ir.Value) else self.const(operand, dtype))
        return values

    def _joined(self, operand: Operand) -> Any:
        """Unwrap a `Term`, and concatenate a list that mixes integers and values into one vector."""
        if isinstance(operand, Bound):
            return operand.value
        if not isinstance(operand, list) or not any(isinstance(item, ir.Value | Bound) for item in operand):
            return operand
        items = [_as_number(self._joined(item)) for item in operand]
        vectors = {item: self.Reshape(item, [1]) for item in dict.fromkeys(items) if isinstance(item, ir.Value)}
        pieces: list[ir.Value] = []
        for is_computed, group in itertools.groupby(items, vectors.__contains__):
            run: list[Any] = list(group)
            pieces += [vectors[item] for item in run] if is_computed else [self.const(run, ir.DataType.INT64)]
        return self.Concat(*pieces, axis=0) if len(pieces) > 1 else pieces[0]


def _as_number(item: ir.Value | int) -> ir.Value | int:
    known = constant(item) if isinstance(item, ir.Value) else None
    return item if known is None else int(known.item())


def _casts_as_numpy_does(array: Array, dtype: ir.DataType) -> bool:
    """Whether NumPy's cast equals ONNX's. It may not from floats to integers, or to the saturating 8-bit floats."""
    source = ir.DataType.from_numpy(array.dtype)
    if dtype.is_floating_point():
        return dtype.bitwidth >= 16 and array.dtype.kind != "c"
    return dtype.is_integer() and dtype.bitwidth >= 8 and (source.is_integer() or source == ir.DataType.BOOL)


def _attribute(name: str, value: Any) -> ir.Attr:
    if isinstance(value, ir.Attr):
        return ir.Attr(name, value.type, value.value, doc_string=value.doc_string)
    if isinstance(value, np.ndarray):
        value = ir.Tensor(value)
    elif isinstance(value, bool | np.integer | ir.DataType):
        value = int(value)
    elif isinstance(value, list | tuple | range) and all(isinstance(item, int | np.integer) for item in value):
        return ir.AttrInt64s(name, [int(item) for item in value])
    return ir.convenience.convert_attribute(name, value)


def _needed(nodes: list[ir.Node], outputs: list[ir.Value | None]) -> list[ir.Node]:
    """Drop the nodes that no output depends on, so that a pass may compute optional outputs unconditionally."""
    needed = set(outputs)
    kept = []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            kept.append(node)
            needed.update(value for inner in all_nodes([node]) for value in inner.inputs)
        else:
            detach([node])
    return kept[::-1]

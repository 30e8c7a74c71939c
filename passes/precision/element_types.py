"""Rewrites that run a node in another element type, between Casts."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import Builder, Outputs, attribute, inputs, may_be_empty, op_name, origin, subgraphs
from onnxfix.graph.vendor_schemas import newest_schema
from onnxfix.legality.kinds import OBSERVED
from onnxfix.passes.precision.type_ranges import (
    FLOAT8,
    FLOATS,
    HALVES,
    INTEGERS,
    KEEPS_EVERY_VALUE,
    display_name,
    fits,
    holds,
)
from onnxfix.rewrite import Unsupported, rewrites
from onnxfix.rewrite.pass_forms import ANY_OP
from onnxfix.signatures import Schema, parameter_at

_T = ir.DataType

# These operators only move elements or test them for equality, so any type that keeps the values distinct will do.
_MOVING = frozenset(
    """CenterCropPad Compress Concat ConstantOfShape DepthToSpace Equal Expand EyeLike Flatten Gather GatherElements
    GatherND Identity NonZero OneHot Pad Reshape ReverseSequence ScatterElements ScatterND Shape Size Slice SpaceToDepth
    Split Squeeze TensorScatter Tile Transpose Trilu Unsqueeze Where""".split()
)
# These operators compare elements by size, so the new type has to hold their values.
_EXTREMES = frozenset("Clip Max MaxPool Min ReduceMax ReduceMin Relu".split())
_ORDERING = _EXTREMES | frozenset("ArgMax ArgMin Greater GreaterOrEqual Less LessOrEqual Sign TopK Unique".split())
# The low bits of these results depend only on the low bits of the operands, and the Cast back keeps just those.
_BITWISE = frozenset("BitwiseAnd BitwiseNot BitwiseOr BitwiseXor".split())
_MODULAR = frozenset("Add CumProd CumSum Einsum MatMul Mul Neg ReduceProd ReduceSum ReduceSumSquare Sub".split())
# These need the operands' true values, and round or wrap as only an integer type does.
_INTEGRAL = frozenset("Abs BitShift Div Mod PRelu Pow Range ReduceL1 ReduceMean".split())
# What these operators do depends on the exact type. The quantizing operators have passes of their own.
_TYPE_SPECIFIC = frozenset("BitCast Cast CastLike Constant DequantizePacked Pack QuantizeLinear Unpack".split())

_INDEX_TYPES = frozenset(["int32", "int64"])
_TYPE_ATTRIBUTES = ("dtype", "output_dtype", "output_datatype")
_SUBSTITUTE_TYPES = (_T.UINT8, _T.INT32, _T.INT64, _T.UINT32, _T.UINT64, _T.FLOAT, _T.DOUBLE)  # the cheapest first
_MOST_ALTERNATIVES = 16
_LONGEST_REWRITE = 16


@dataclass
class _TypeGroup:
    """The values that one type constraint ties together."""

    dtype: ir.DataType
    allowed: frozenset[str]
    operands: list[ir.Value] = field(default_factory=list)
    original_type: ir.DataType | None = None  # the type in the model before any rewrite


class _Choice(NamedTuple):
    dtype: ir.DataType
    loss: str | None = None


@rewrites("GridSample")
def round_sampling_grid(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Cast a float64 grid to float32, since the image and the result have no more precision than that.

    PyTorch exports Mask2Former with such a grid, and no release has a kernel for it. Interpolation is continuous, so
    this is only rounding. `mode="nearest"` is left alone, since a point between two pixels could change sides.
    """
    x, grid = inputs(node, 2)
    if grid.dtype == _T.DOUBLE and x.dtype in (_T.FLOAT, *HALVES) and attribute(node, "mode") != "nearest":
        yield op.like(node, [x, op.cast(grid, _T.FLOAT)])


@rewrites(ANY_OP)
def change_element_type(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Run the node in an element type that the target has, between Casts.

    Widening is exact and automatic: bool and small integers run as wider integers, or as floats where the operator only
    moves and compares elements; float16 and bfloat16 run as float32. Integer results wrap as they did before.

    Narrowing needs `--allow-lossy`: float64 as float32, int64 as int32, and integer arithmetic in float64.
    """
    name = op_name(node)
    schema = schemas.standard_schema(name, op.opset) or newest_schema(name, node.version or 1)
    if schema is None or name in _TYPE_SPECIFIC or subgraphs(node):
        raise Unsupported("its element types cannot change")
    groups = _groups(node, schema)
    has_double = any(group.dtype == _T.DOUBLE for group in groups.values())
    choices = [
        [_Choice(group.dtype), *_substitute_types(node, key, group, has_double)] for key, group in groups.items()
    ]
    ranked = sorted(
        itertools.product(*map(enumerate, choices)),
        key=lambda picks: (any(choice.loss for _, choice in picks), sum(position for position, _ in picks)),
    )
    for picks in ranked[1 : _MOST_ALTERNATIVES + 1]:
        if loss := next((choice.loss for _, choice in picks if choice.loss), None):
            op.lossy(loss)
        yield _retyped(op, node, schema, {key: choice.dtype for key, (_, choice) in zip(groups, picks, strict=True)})


@rewrites(ANY_OP, only_for=OBSERVED)
def compute_in_float64(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Run the node in float64, between Casts.

    It fires on a float32 node that has failed in a trial. The float64 kernel is often separate code, and suffers less
    from overflow and cancellation. Most GPUs run it far more slowly.
    """
    name = op_name(node)
    schema = schemas.standard_schema(name, op.opset) or newest_schema(name, node.version or 1)
    if schema and name not in _TYPE_SPECIFIC and not subgraphs(node):
        groups = _groups(node, schema)
        wider = {
            key: _T.DOUBLE for key, group in groups.items() if group.dtype == _T.FLOAT and "double" in group.allowed
        }
        if wider:
            yield _retyped(op, node, schema, {key: group.dtype for key, group in groups.items()} | wider)


def _groups(node: ir.Node, schema: Schema) -> dict[str, _TypeGroup]:
    groups: dict[str, _TypeGroup] = {}
    if any(value.name != "" and not isinstance(value.type, ir.TensorType) for value in node.outputs):
        raise Unsupported("an output is no tensor of a known type")
    for position, value in enumerate(node.inputs):
        if value is None:
            continue
        if not isinstance(value.type, ir.TensorType):
            raise Unsupported("an input is no tensor of a known type")
        key = parameter_at(schema.inputs, position).type
        group = groups.setdefault(key, _TypeGroup(value.type.dtype, schema.constraints.get(key, frozenset())))
        if group.dtype != value.type.dtype:
            raise Unsupported("its operands have different types")
        group.operands.append(value)
        group.original_type = group.original_type or _original_type(node, value)
    if _type_attribute(node, schema) and (dtype := node.outputs[0].dtype):
        key = parameter_at(schema.outputs, 0).type
        groups.setdefault(key, _TypeGroup(dtype, schema.constraints.get(key, frozenset())))
    return groups


def _original_type(reader: ir.Node, value: ir.Value) -> ir.DataType | None:
    """The type that an operand had before an earlier rewrite cast it, or its present type if none did."""
    for _ in range(_LONGEST_REWRITE):
        source = value.producer()
        if source is None or not (_is_rewritten(reader) and _is_rewritten(source)):
            break
        before = source.inputs[0] if source.inputs else None
        if before is None or (before.dtype != value.dtype and source.op_type != "Cast"):
            break
        value = before
    return value.dtype


def _is_rewritten(node: ir.Node) -> bool:
    return node.graph is None or origin(node) is not None


def _type_attribute(node: ir.Node, schema: Schema) -> str | None:
    """The attribute that sets the type of the first output."""
    if op_name(node) == "ConstantOfShape":
        return "value" if "value" in node.attributes else None
    return None if node.domain else next((name for name in _TYPE_ATTRIBUTES if name in schema.attributes), None)


def _substitute_types(node: ir.Node, key: str, group: _TypeGroup, has_double: bool) -> list[_Choice]:
    # OneHot casts its indices and depth to int64 itself.
    if group.allowed <= _INDEX_TYPES or (op_name(node) == "OneHot" and key != "T3"):
        found = [_Choice(_T.INT64)]
    elif group.dtype in FLOATS:
        found = _for_floats(node, group, has_double)
    elif _only_selects(node) or (op_name(node), key) == ("Pow", "T1"):
        found = _for_selection(node, group)
    elif group.dtype in INTEGERS:
        found = _for_integer_arithmetic(op_name(node), group)
    else:
        found = []
    return [choice for choice in found if choice.dtype != group.dtype and choice.dtype.name.lower() in group.allowed]


def _only_selects(node: ir.Node) -> bool:
    """Whether the node only moves, compares or selects elements, and does no arithmetic on them."""
    if op_name(node) in ("Resize", "Upsample"):
        return attribute(node, "mode", "nearest") == "nearest" and not attribute(node, "extrapolation_value")
    if op_name(node) == "Pad" and attribute(node, "value"):
        return False
    return op_name(node) in _MOVING | _ORDERING and attribute(node, "reduction", "none") in ("none", "min", "max")


def _for_floats(node: ir.Node, group: _TypeGroup, has_double: bool) -> list[_Choice]:
    if group.dtype != _T.DOUBLE:
        # Kernels need one floating-point type for all operands, even where the schema lets the types differ.
        return [_Choice(_T.FLOAT), *[_Choice(_T.DOUBLE)] * has_double]
    is_exact = _only_selects(node) and _all_fit(group, _T.FLOAT)
    return [_Choice(_T.FLOAT) if is_exact else _narrowed(group, _T.FLOAT)]


def _for_selection(node: ir.Node, group: _TypeGroup) -> list[_Choice]:
    # An integer power must not pass through floats on account of its exponent.
    substitutes = list(_SUBSTITUTE_TYPES) if _only_selects(node) else [_T.INT32, _T.INT64]
    if op_name(node) in _EXTREMES and group.dtype in (_T.UINT32, _T.UINT64):
        # The CPU's vectorized int64 maximum can misorder values of 2^31 and more.
        substitutes.remove(_T.INT64)
    exact = [_Choice(dtype) for dtype in substitutes if _all_fit(group, dtype)]
    if group.dtype == _T.UINT64 and op_name(node) in _MOVING and attribute(node, "reduction", "none") == "none":
        exact.append(_Choice(_T.INT64))  # the Casts there and back keep every bit
    if group.dtype not in (_T.INT64, _T.UINT64):
        return exact
    narrowed = [dtype for dtype in (_T.INT64, _T.DOUBLE, _T.INT32, _T.FLOAT) if dtype in substitutes]
    return exact + [_narrowed(group, dtype) for dtype in narrowed if _Choice(dtype) not in exact]


def _for_integer_arithmetic(name: str, group: _TypeGroup) -> list[_Choice]:
    if name in _MODULAR or name in _BITWISE:
        exact = [dtype for dtype in _SUBSTITUTE_TYPES if dtype in INTEGERS and dtype.bitwidth >= group.dtype.bitwidth]
    elif name in _INTEGRAL:
        exact = [dtype for dtype in _SUBSTITUTE_TYPES if dtype in INTEGERS and holds(dtype, group.dtype)]
    else:
        return []
    narrowed = [_T.INT64, _T.INT32] if group.dtype.bitwidth == 64 and name != "BitShift" else []
    if name in _MODULAR:  # a float quotient or mean would be rounded differently
        narrowed.insert(0, _T.DOUBLE)
    return [*map(_Choice, exact), *(_narrowed(group, dtype) for dtype in narrowed if dtype not in exact)]


def _all_fit(group: _TypeGroup, dtype: ir.DataType) -> bool:
    return holds(dtype, group.dtype) or (bool(group.operands) and all(fits(value, dtype) for value in group.operands))


def _narrowed(group: _TypeGroup, dtype: ir.DataType) -> _Choice:
    """A lossy choice. Its message names the model's original type, which an earlier rewrite may have widened."""
    source = group.original_type or group.dtype
    if source == _T.DOUBLE:
        return _Choice(dtype, "it computes in float32 instead of float64")
    if source in FLOATS and dtype in FLOATS:
        return _Choice(dtype, f"it rounds intermediate results to {display_name(dtype)}")
    source = source if source in INTEGERS and source != dtype else group.dtype
    bits = {_T.FLOAT: 24, _T.DOUBLE: 53}.get(dtype, dtype.bitwidth - 1)
    names = display_name(dtype), display_name(source)
    return _Choice(dtype, f"it computes in {names[0]} instead of {names[1]}, which is right only below 2^{bits}")


def _retyped(op: Builder, node: ir.Node, schema: Schema, chosen: Mapping[str, ir.DataType]) -> Outputs:
    casts: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
    operands: list[ir.Value | None] = []
    for position, value in enumerate(node.inputs):
        if value is not None:
            dtype = chosen[parameter_at(schema.inputs, position).type]
            value = casts[value, dtype] = casts.get((value, dtype)) or op.cast(value, dtype)
        operands.append(value)
    changes: dict[str, Any] = {}
    if name := _type_attribute(node, schema):
        dtype = chosen[parameter_at(schema.outputs, 0).type]
        changes[name] = attribute(node, name).numpy().astype(dtype.numpy()) if name == "value" else dtype
    results = zip(node.outputs, op.like(node, operands, **changes), strict=True)
    return [_cast_back(op, node, new, old.dtype) if old.dtype else new for old, new in results]


def _cast_back(op: Builder, node: ir.Node, result: ir.Value, dtype: ir.DataType) -> ir.Value:
    if result.name == "" or result.dtype == dtype:
        return result
    if dtype not in FLOATS and op_name(node) in ("ReduceMax", "ReduceMin"):
        result = _with_empty_result_of(op, node, result, dtype)
    # Saturation would turn an infinity into the largest number.
    narrow = op.Cast(result, to=dtype, saturate=0 if dtype in FLOAT8 else None)
    if (cast := narrow.producer()) and _only_selects(node) and dtype not in (*HALVES, _T.UINT64):
        cast.meta[KEEPS_EVERY_VALUE] = True
    return narrow


def _with_empty_result_of(op: Builder, node: ir.Node, result: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Clamp the result, so that reducing no elements gives the extreme of `dtype` and not that of the wider type."""
    if not may_be_empty(node.inputs[0]) or result.dtype is None or not holds(result.dtype, dtype):
        return result
    lowest, highest = (0, 1) if dtype == _T.BOOL else (dtype.min, dtype.max)
    return op.Max(result, lowest) if op_name(node) == "ReduceMax" else op.Min(result, highest)

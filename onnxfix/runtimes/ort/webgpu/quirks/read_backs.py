"""Nodes that have a WebGPU kernel, and still make the session copy a tensor back to the CPU."""

import onnx_ir as ir

from onnxfix.graph import attribute, op_name, rank, type_name
from onnxfix.graph.chains import is_returned, producers, reachable, readers
from onnxfix.legality.data_flow import is_data
from onnxfix.legality.example import Example
from onnxfix.legality.folding import is_known_at_load
from onnxfix.legality.kinds import READ_BACK
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.legality.validity import signature_of
from onnxfix.runtimes.ort.releases import releases
from onnxfix.runtimes.ort.tables import table
from onnxfix.runtimes.ort.webgpu import RUNTIME
from onnxfix.signatures import Signature

_MOVING = ("Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_COMPARISONS = "Equal Greater GreaterOrEqual Less LessOrEqual"
# The optimizer moves a Transpose past these operators (onnx_transpose_optimization.cc).
_TRANSPOSE_MOVES_PAST = frozenset(
    f"""{_COMPARISONS} Abs Add Cast Ceil Clip Concat Div Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu
    Log LogSoftmax Max Min Mul Neg Pad Pow PRelu Reciprocal ReduceMax ReduceMean ReduceMin ReduceSum Relu Sigmoid Slice
    Softmax Softplus Split Sqrt Squeeze Sub Tanh Tile Unsqueeze Where""".split()
)
_OLDEST_WITH_LAYOUTS = 7  # ONNX Runtime changes the layout of no model of an older opset
_TABLE = table(RUNTIME.versions[-1])
_WITH_HOST_INPUTS = """Clip CumSum DFT Expand If Pad Range ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceSum ReduceSumSquare Reshape Resize Slice Split Squeeze Tile TopK Trilu Unsqueeze
    com.microsoft::GroupQueryAttention com.microsoft::PagedAttention"""
_CHANNELS_LAST = """AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalMaxPool
    InstanceNormalization MaxPool com.microsoft::FusedConv"""


def _is_computed_data(value: ir.Value | None) -> bool:
    return value is not None and value.producer() is not None and is_data(value) and not is_known_at_load(value)


def _needs_data_on_host(node: ir.Node) -> bool:
    kernel = _TABLE.kernel(RUNTIME.name, signature_of(node, node.version or 1))
    pinned = kernel.pinned_inputs if kernel else ()
    return any(position in pinned and _is_computed_data(value) for position, value in enumerate(node.inputs))


def _is_quantized_again(node: ir.Node) -> bool:
    """Any activation counts: the optimizer moves WebGPU's layout Transposes far, and no kernel writes int8 anyway."""
    moves = not {*_MOVING, *_CHANNELS_LAST.split()}.isdisjoint(map(op_name, readers(node)))
    return _is_computed_data(node.inputs[0]) or (moves and not is_known_at_load(node.inputs[0]))


def _strands_a_transpose(node: ir.Node) -> bool:
    """Whether the optimizer may move a Transpose behind the node, onto a type that Transpose has no kernel for."""
    result = node.outputs[0]
    if type_name(result) not in ("bool", "int64", "uint8") or (rank(result) or 0) < 2 or not is_data(result):
        return False
    moves_on = not is_returned(node) and {*map(op_name, readers(node))} <= {"Cast", "DequantizeLinear", "Where"}
    if moves_on and result.dtype != ir.DataType.INT64:
        return False
    drops_channels = node.op_type.startswith("Arg") and (attribute(node, "axis"), attribute(node, "keepdims")) == (1, 0)
    sources = {"Transpose", *(() if drops_channels else _CHANNELS_LAST.split())}
    return not sources.isdisjoint(
        map(op_name, reachable(node, producers, lambda step: op_name(step) in _TRANSPOSE_MOVES_PAST))
    )


def _first_opset_without_transpose() -> int:
    transpose = Signature("Transpose", 0, ("float",), ("float",), ())
    return next(n for n in range(1, 100) if not _TABLE.has_kernel(RUNTIME.name, transpose._replace(opset=n)))


QUIRKS = [
    Quirk(
        _WITH_HOST_INPUTS,
        "a size, a bound or a condition that the GPU computes has to be read back",
        Effect.STRANDED,
        releases("webgpu"),
        _needs_data_on_host,
        kind=READ_BACK,
        example=Example(13, "(float[4] x) => (y) { low = ReduceMean<keepdims = 0>(x) y = Clip(x, low) }"),
    ),
    Quirk(
        "DequantizeLinear",
        "the optimizer repeats the quantization behind a node that moves elements, and WebGPU has no QuantizeLinear",
        Effect.STRANDED,
        releases("webgpu"),
        _is_quantized_again,
        kind=READ_BACK,
        example=Example(13, "(uint8[2, 4] x) => (y) { d = DequantizeLinear(x, s) y = Transpose(d) }", s=0.5),
    ),
    Quirk(
        f"ArgMax ArgMin Cast {_COMPARISONS}",
        "the optimizer moves a Transpose behind it, and WebGPU transposes no bool, uint8 or int64",
        Effect.STRANDED,
        releases("webgpu"),
        _strands_a_transpose,
        kind=READ_BACK,
        example=Example(
            13, "(float[1, 2, 3, 3] x) => (y) <float[4, 2, 1, 1] w> { c = Conv(x, w) y = ArgMax<axis = 1>(c) }"
        ),
    ),
    Quirk(
        _CHANNELS_LAST,
        "WebGPU puts Transposes around it, which it cannot do at this opset",
        Effect.STRANDED,
        releases("webgpu"),
        kind=READ_BACK,
        spared_opsets=range(_OLDEST_WITH_LAYOUTS, _first_opset_without_transpose()),
        example=Example(25, "(float[1, 2, 3, 3] x) => (y) <float[2, 2, 2, 2] w> { y = Conv(x, w) }"),
    ),
]

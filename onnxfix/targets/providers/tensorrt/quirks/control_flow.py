"""TensorRT knows every tensor's rank while it builds, and a loop's state keeps its shape."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import all_nodes, attribute, constant, dims, is_used, label, op_name, rank
from onnxfix.targets.example import Example
from onnxfix.targets.problems import Effect, Problem
from onnxfix.targets.providers.tensorrt.quirks.common import TENSORRT, operand, refused, weight

UNEVEN_BRANCHES = "uneven-branches"
SHARED_LAYER_NAME = Problem(
    "names",
    "TensorRT needs the names of quantizers, Ifs and Loops to be unique across branches",
    Effect.FAILS,
    TENSORRT,
)
_KEEP_THEIR_NAME = ("DequantizeLinear", "QuantizeLinear", "If", "Loop")
_LOOP = """(int64 n, bool c, float[2] x) => (float[m] y) {{
    y = Loop<body = g (int64 i, bool go, float[k] a) => (bool on, float[m] b) {{ on = Identity(go) b = {} }}>({}, x)
}}"""


def namesakes(graph: ir.Graph) -> Iterator[ir.Node]:
    """The parser makes most layers' names unique, but not these. A node without a name is called after its output."""
    seen = set()
    for node in all_nodes(graph):
        if op_name(node) in _KEEP_THEIR_NAME and label(node) in seen:
            yield node
        seen.add(label(node))


def _has_uneven_branches(node: ir.Node) -> bool:
    """Of a stored condition, the parser reads only the branch that is taken."""
    pairs = zip(*(attribute(node, name).outputs for name in ("then_branch", "else_branch")), strict=False)
    return weight(node.inputs[0]) is None and any(len({rank(a), rank(b)} - {None}) > 1 for a, b in pairs)


def is_endless(count: ir.Value | None) -> bool:
    """The parser takes the largest trip counts for none."""
    known = constant(count) if weight(count) else None
    return count is None or (known is not None and int(known.max(initial=0)) >= 2**31 - 1)


def _reads_what_is_left_out(node: ir.Node) -> bool:
    counter, condition, *_ = attribute(node, "body").inputs
    return (is_endless(operand(node, 0)) and is_used(counter)) or (operand(node, 1) is None and is_used(condition))


def _state_changes_shape(node: ir.Node) -> bool:
    body = attribute(node, "body")
    for first, before, after in zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False):
        source = after.producer()
        if source and source.op_type == "Concat" and len(source.inputs) > 1 and before in source.inputs:
            return True
        old, new = dims(first), dims(after)
        if old is not None and new is not None:
            fixed = [pair for pair in zip(old, new, strict=False) if all(isinstance(size, int) for size in pair)]
            if len(old) != len(new) or any(a != b for a, b in fixed):
                return True
    return False


QUIRKS = [
    refused(
        "If",
        "needs results of the same rank from both branches of an If",
        _has_uneven_branches,
        Example(
            11,
            """(float[2, 1] x, bool c) => (float[] y) {
                y = If<then_branch = a () => (float[2] t) { t = Squeeze<axes = [1]>(x) },
                       else_branch = b () => (float[2, 1] e) { e = Abs(x) }>(c)
            }""",
        ),
        kind=UNEVEN_BRANCHES,
        is_regional=True,
    ),
    refused(
        "Loop",
        "gives a Loop's body no counter without a trip count, and no condition without a first one",
        _reads_what_is_left_out,
        Example(13, _LOOP.format("Abs(a)", "n, ")),
    ),
    refused(
        "Loop",
        "needs a Loop's state to keep its shape",
        _state_changes_shape,
        Example(13, _LOOP.format("Concat<axis = 0>(a, a)", "n, c")),
    ),
]

"""TensorRT's quirks in If, Loop and Scan. It needs every rank at build time, and a loop's state to keep its shape."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, constant, dims, is_used, rank
from onnxfix.legality.conditions.control_flow import runs_to_the_end
from onnxfix.legality.conditions.operands import operand
from onnxfix.legality.example import Example
from onnxfix.legality.folding import is_known_at_load
from onnxfix.legality.kinds import LOOP_FORM, UNEVEN_BRANCHES, UNSTATED_CONDITION
from onnxfix.runtimes.tensorrt.quirks import refused, stored_weight

_LOOP = """(int64 n, bool c, float[2] x) => (float[m] y) {{
    y = Loop<body = g (int64 i, bool go, float[k] a) => (bool on, float[m] b) {{ on = Identity(go) {} }}>({}, x)
}}"""


def _has_uneven_branches(node: ir.Node) -> bool:
    """The ranks of the branches' results may differ only if the builder can evaluate the condition."""
    pairs = zip(*(attribute(node, name).outputs for name in ("then_branch", "else_branch")), strict=False)
    is_settled = is_known_at_load(node.inputs[0]) or constant(node.inputs[0]) is not None
    return not is_settled and any(len({rank(a), rank(b)} - {None}) > 1 for a, b in pairs)


def _is_endless(count: ir.Value | None) -> bool:
    """Whether there is no trip count. The parser treats one of 2^31 - 1 or more as absent."""
    known = constant(count) if stored_weight(count) else None
    return count is None or (known is not None and int(known.max(initial=0)) >= 2**31 - 1)


def _stacks_until_a_condition(node: ir.Node) -> bool:
    """The builder crashes on some such Loops. In others, a scan output is as long as the trip count, or else 1024."""
    body = attribute(node, "body")
    only_counts = (operand(node, 1) is None or runs_to_the_end(body)) and not _is_endless(operand(node, 0))
    return len(body.outputs) > len(body.inputs) - 1 and not only_counts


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
        "needs results of the same rank from both branches of an If, unless --freeze-shape settles its condition",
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
        "gives a Loop's body no condition unless the Loop has a first one",
        lambda node: operand(node, 1) is None and is_used(attribute(node, "body").inputs[1]),
        Example(13, _LOOP.format("b = Abs(a)", "n, ")),
        kind=UNSTATED_CONDITION,
        is_regional=True,
    ),
    refused(
        "Loop",
        "gives a Loop's body no counter unless the Loop has a trip count below 2^31",
        lambda node: _is_endless(operand(node, 0)) and is_used(attribute(node, "body").inputs[0]),
        Example(13, _LOOP.format("e = Gather(a, i) b = Add(a, e)", ", c")),
        kind=LOOP_FORM,
    ),
    refused(
        "Loop",
        "cannot stack the results of a Loop that its condition ends",
        _stacks_until_a_condition,
        Example(
            13,
            """(float[2] x) => (float[m, 2] y) {
                y = Loop<body = g (int64 i, bool go) => (bool on, float[2] b) { on = Not(go) b = Abs(x) }>(n, c)
            }""",
            n=3,
            c=np.True_,
        ),
        kind=LOOP_FORM,
    ),
    refused(
        "Loop",
        "needs a Loop's state to keep its shape",
        _state_changes_shape,
        Example(13, _LOOP.format("b = Concat<axis = 0>(a, a)", "n, c")),
        kind=LOOP_FORM,
    ),
    refused(
        "Scan",
        "takes no Scan without a state",
        lambda node: len(node.inputs) == attribute(node, "num_scan_inputs"),
        Example(
            13,
            """(float[3, 2] x) => (float[3, 2] y) {
                y = Scan<num_scan_inputs = 1, body = g (float[2] a) => (float[2] b) { b = Abs(a) }>(x)
            }""",
        ),
    ),
]

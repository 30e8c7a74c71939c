"""The CPU provider's quirks in Resize."""

import onnx_ir as ir

from onnxfix.graph import attribute, rank, type_name
from onnxfix.graph.chains import producers, reachable, readers
from onnxfix.graph.folded import idle_input
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.quirks.resize import is_channels_last
from onnxfix.runtimes.ort.releases import releases


def _lets_transpose_pass(node: ir.Node) -> bool:
    return node.op_type in ("Add", "Cast", "Clip", "Div", "Mul", "Relu", "Sub") or bool(idle_input(node))


def _is_cubic_behind_channels_last(node: ir.Node) -> bool:
    if attribute(node, "mode") != "cubic":
        return False
    before, after = (reachable(node, side, _lets_transpose_pass) for side in (producers, readers))
    is_moved = any(other.op_type == "Transpose" and attribute(other, "perm") == [0, 3, 1, 2] for other in before)
    is_draft = node.graph is None  # a node that a pass proposes may have no readers yet
    return is_moved and (is_draft or any(other.op_type == "Transpose" for other in after))


QUIRKS = [
    Quirk(
        "Resize",
        "cubic Resize with antialias crashes the process on a matrix",
        Effect.FAILS,
        releases("cpu", last="1.17"),
        lambda node: attribute(node, "antialias") and attribute(node, "mode") == "cubic" and rank(node.inputs[0]) == 2,
        example=Example(
            18, '(float[4, 4] x) => (y) { y = Resize<antialias = 1, mode = "cubic">(x, "", "", sizes) }', sizes=[2, 6]
        ),
    ),
    Quirk(
        "Resize",
        "cubic Resize takes integers only with antialias",
        Effect.FAILS,
        releases("cpu"),
        lambda node: (
            attribute(node, "mode") == "cubic"
            and not attribute(node, "antialias")
            and "int" in (type_name(node.inputs[0]) or "")
        ),
        "Tensor type mismatch",
        example=Example(
            13, '(uint8[1, 1, 5, 5] x) => (y) { y = Resize<mode = "cubic">(x, "", by) }', by=[1.0, 1.0, 2.0, 2.0]
        ),
    ),
    Quirk(
        "Resize",
        "cubic Resize takes no channels-last image",
        Effect.FAILS,
        releases("cpu"),  # from 1.22 on it takes one that only grows
        lambda node: attribute(node, "mode") == "cubic" and is_channels_last(node),
        "with the corresponding outermost 2 scale values being 1 in the Resize operator",
        example=Example(
            13, '(float[1, 8, 8, 3] x) => (y) { y = Resize<mode = "cubic">(x, "", scales) }', scales=[1, 0.5, 0.5, 1]
        ),
    ),
    Quirk(
        "Resize",
        "the optimizer cancels the Transposes around a cubic Resize, which takes no channels-last image",
        Effect.FAILS,
        releases("cpu", first="1.17"),  # from 1.22 on it takes one that only grows
        _is_cubic_behind_channels_last,
        "with the corresponding outermost 2 scale values being 1 in the Resize operator",
        example=Example(
            13,
            "(float[1, 8, 8, 3] x) => (y)"
            ' { t = Transpose<perm = [0, 3, 1, 2]>(x) r = Resize<mode = "cubic">(t, "", scales)'
            " y = Transpose<perm = [0, 2, 3, 1]>(r) }",
            scales=[1, 1, 0.5, 0.5],
        ),
    ),
]

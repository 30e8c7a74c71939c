"""What is assumed, for TensorRT's sake, about the sizes of a model's inputs."""

import pytest

from tests.helpers import ops, parse, refusal, repaired

SQUEEZE = """g (float[n, m, 2] x, float[n, k, 2] other, bool flag) => (float[n, 2] y)
<int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64[1] start = {{1}}, int64[1] end = {{2}}> {{
  sizes = Shape (x) others = Shape (other) {}
  y = If (c) <
    then_branch = squeezed () => (float[] t) {{ t = Squeeze (x, start) }},
    else_branch = kept () => (float[] e) {{ e = Identity ({}) }}
  >
}}"""
IS_ONE = "s = Gather (sizes, one) c = Equal (s, one)"


@pytest.mark.parametrize(
    "condition",
    [
        IS_ONE,
        "s = Gather (sizes, start) same = Equal (start, s) c = Cast <to = 9> (same)",
        "p = Slice (sizes, start, end) s = Squeeze (p) c = Equal (s, one)",
        "s = Shape <start = -2, end = -1> (x) c = Equal (s, one)",
    ],
)
def test_an_if_on_the_size_of_the_squeezed_axis_goes(condition):
    assert "If" not in ops(repaired(parse(SQUEEZE.format(condition, "x")), "tensorrt", allow_lossy=True))


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("c = Identity (flag)", "x"),
        ("s = Gather (sizes, zero) c = Equal (s, one)", "x"),
        ("s = Gather (others, one) c = Equal (s, one)", "x"),
        ("s = Gather (sizes, one) c = Equal (s, two)", "x"),
        ("s = Gather (sizes, one) c = Greater (s, one)", "x"),
        (IS_ONE, "other"),
    ],
)
def test_any_other_if_stays(condition, kept):
    model = parse(SQUEEZE.format(condition, kept))
    assert "rank" in refusal(model, "tensorrt", allow_lossy=True)
    assert "--allow-lossy" not in refusal(model, "tensorrt")


@pytest.mark.parametrize(
    ("first", "second", "distinct"),
    [("?,?", "?,?", 4), ("b,unk", "b,unk", 3), ("b,None", "b,None", 3), ("side,side", "b,side", 4), ("b,t", "b,t", 2)],
)
def test_placeholders_are_named_apart(first, second, distinct):
    model = parse("g (float[a, b] x, float[c, d] z) => (float[?, ?] y, float[?, ?] v) { y = Relu (x) v = Relu (z) }")

    def axes(model):
        return [axis for info in model.graph.input for axis in info.type.tensor_type.shape.dim]

    for axis, name in zip(axes(model), f"{first},{second}".split(","), strict=True):
        axis.dim_param = name
    assert len({axis.dim_param for axis in axes(repaired(model, "tensorrt"))}) == distinct
    assert axes(repaired(model, "portable")) == axes(model)

"""Random chains of operators on dynamic shapes, nested in If, Loop and functions, mean the same at any opset."""

import itertools

import numpy as np
import onnx
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import assert_same, opset, parse, repaired, run

WRITTEN_AT = 23
# Each maps `$x`, a float tensor of rank 3 and any sizes, to another such tensor `$y`. `$a` and `$b` are distinct axes,
# `$axes` is an input that lists one axis, and every other `$name` is local.
LINKS = [
    "$y = Softmax <axis = $a> ($x)",
    "$y = LogSoftmax <axis = $a> ($x)",
    '$y = Gelu <approximate = "tanh"> ($x)',
    "$y = Gelu ($x)",
    "$y = HardSwish ($x)",
    "$y = Mish ($x)",
    "$t = Constant <value_ints = [$a, $b]> ()  $m = ReduceMean ($x, $t)  $y = Sub ($x, $m)",
    "$m = ReduceMax ($x, $axes)  $y = Add ($x, $m)",
    "$m = ReduceSum <keepdims = 0> ($x, $axes)  $u = Unsqueeze ($m, $axes)  $y = Sub ($x, $u)",
    "$t = Constant <value_ints = [$a]> ()  $m = ReduceL2 <keepdims = 0> ($x, $t)  $y = Unsqueeze ($m, $t)",
    "$y = ReduceL1 <noop_with_empty_axes = 1> ($x)",
    "$d = Concat <axis = $a> ($x, $x, $x)  $p, $q = Split <axis = $a, num_outputs = 2> ($d)  $y = Neg ($q)",
    "$p = Constant <value_ints = [1, 2]> ()  $y = Pad ($x, $p, , $axes)",
    "$p = Constant <value_ints = [1, 0, 0, 1]> ()  $t = Constant <value_ints = [$a, $b]> ()"
    '  $y = Pad <mode = "wrap"> ($x, $p, , $t)',
    '$s = Constant <value_floats = [2.0]> ()  $y = Resize <axes = [$a], mode = "nearest"> ($x, , $s)',
    "$f = Shape <end = 1> ($x)  $r = Shape <start = -2> ($x)  $s = Concat <axis = 0> ($r, $f)"
    "  $y = Reshape <allowzero = 1> ($x, $s)",
    "$s = Shape <start = -1> ($x)  $w = ConstantOfShape <value = float[1] {0.5}> ($s)"
    "  $y = LayerNormalization <epsilon = 0.5> ($x, $w, $w)",
    "$s = Shape <start = 1> ($x)  $w = ConstantOfShape <value = float[1] {2}> ($s)"
    "  $y = RMSNormalization <axis = 1, epsilon = 0.5> ($x, $w)",
    "$z = Constant <value_float = 0.0> ()  $m = Mul ($x, $z)  $i = ArgMax <axis = $a, select_last_index = 1> ($m)"
    "  $c = CastLike ($i, $x)  $y = Add ($x, $c)",
    "$z = Constant <value_int = 0> ()  $c = CastLike ($z, $x)  $k = GreaterOrEqual ($x, $c)  $y = Where ($k, $x, $c)",
    "$y = MaxPool <kernel_shape = [1], strides = [2], ceil_mode = 1> ($x)",
]


class Writer:
    """Spells a drawn program in ONNX's text format."""

    def __init__(self):
        self.numbers, self.functions = itertools.count(), []

    def chain(self, program, x):
        text = ""
        for kind, *details in program:
            stem = f"v{next(self.numbers)}_"
            text += getattr(self, kind)(*details, x=x, stem=stem) + "\n"
            x = f"{stem}y"
        return text, x

    def link(self, template, axes, negative, x, stem):
        a, b = (axis - 3 * negative for axis in axes[:2])
        for name, value in (("$axes", "axes"), ("$x", x), ("$a", a), ("$b", b), ("$", stem)):
            template = template.replace(name, str(value))
        return template

    def branch(self, then, otherwise, x, stem):
        (first, a), (second, b) = self.chain(then, x), self.chain(otherwise, x)
        return f"""{stem}y = If (flag) <then_branch = {stem}then () => (float[?, ?, ?] {a}) {{ {first} }},
            else_branch = {stem}else () => (float[?, ?, ?] {b}) {{ {second} }}>"""

    def loop(self, program, x, stem):
        body, y = self.chain(program, f"{stem}x")
        inputs = f"int64 {stem}i, bool {stem}go, float[?, ?, ?] {stem}x"
        return f"""{stem}y = Loop (trips, , {x}) <body = {stem}body ({inputs}) => (bool {stem}on, float[?, ?, ?] {y})
            {{ {stem}on = Identity ({stem}go)  {body} }}>"""

    def call(self, program, x, stem):
        body, y = self.chain(program, "x")
        header = f'<domain: "local", opset_import: ["": {WRITTEN_AT}, "local": 1]>'
        self.functions.append(f"{header} {stem}f (x, axes, flag, trips) => ({y}) {{ {body} }}")
        return f"{stem}y = local.{stem}f ({x}, axes, flag, trips)"


def model_of(program):
    writer = Writer()
    body, y = writer.chain(program, "x")
    graph = f"g (float[n, c, w] x, int64[1] axes, bool flag, int64 trips) => (float[?, ?, ?] {y}) {{ {body} }}"
    return parse("\n".join([graph, *writer.functions]), opset=WRITTEN_AT, ir_version=10, local=1)


def chains(steps):
    return st.lists(steps, min_size=1, max_size=3)


links = st.tuples(st.just("link"), st.sampled_from(LINKS), st.permutations(range(3)), st.booleans())
nested = st.recursive(
    links,
    lambda inner: (
        st.tuples(st.just("branch"), chains(inner), chains(inner))
        | st.tuples(st.sampled_from(["loop", "call"]), chains(inner))
    ),
    max_leaves=4,
)
runs = st.fixed_dictionaries(
    {
        "x": st.tuples(*[st.integers(1, 4)] * 3).map(lambda s: np.random.default_rng(0).standard_normal(s, np.float32)),
        "axes": st.integers(-3, 2).map(lambda axis: np.array([axis])),
        "flag": st.booleans().map(np.array),
        "trips": st.integers(0, 2).map(np.array),
    }
)


@settings(max_examples=120)
@given(chains(nested), st.sampled_from([11, 12, 13, 15, 17, 18, 20]), st.lists(runs, min_size=2, max_size=2))
def test_a_lowered_model_gives_the_same_answers(program, highest, all_feeds):
    model = model_of(program)
    lowered = repaired(model, f"onnx@{highest}")
    assert opset(lowered) <= highest
    onnx.checker.check_model(lowered, full_check=True)
    for feeds in all_feeds:
        assert_same(run(lowered, feeds), run(model, feeds), tolerance=1e-3)

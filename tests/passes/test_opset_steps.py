"""Each step that is more than a relabel, judged by ONNX Runtime before and after."""

# ruff: noqa: E501  (the tables hold one model a line)

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from onnxfix import schemas
from onnxfix.passes import built_in
from onnxfix.runtimes.ort.tables import VERSIONS, table
from tests.helpers import assert_same, ops, opset, parse, random_feeds, run
from tests.passes.opsets import moved, obstacle

STANDARD_OPS = sorted({schema.name for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain})
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()


def model_of(text, at):
    return parse(f"g {text}", opset=at, ir_version=10)


def assert_survives(text, start, end, oracle=run, **given):
    model = model_of(text, start)
    feeds = random_feeds(model, **given)
    result = moved(model, end)
    assert opset(result) == end
    assert_same(run(result, feeds), oracle(model, feeds))
    return result


def by_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def test_every_operator_version_has_a_step():
    """The table of a new release fails this until someone has read what the versions of its opsets mean."""
    steps, newest = built_in().steps, table(VERSIONS[-1]).newest_opsets[""]
    versions = [(op, version) for op in STANDARD_OPS for version in schemas.versions(op)[1:] if version <= newest]
    assert [pair for pair in versions if not steps.covers(*pair)] == []


def test_every_step_is_for_a_version_that_exists():
    assert [(op, version) for op, version in built_in().steps if version not in schemas.versions(op)[1:]] == []


X4 = "(float[n, 4, 5, 6] x) => (float[?, ?, ?, ?] y)"
DOWN = {
    "softmax-default-axis": (13, 11, X4 + "{ y = Softmax (x) }"),
    "softmax-inner-axis": (13, 11, X4 + "{ y = LogSoftmax <axis = 1> (x) }"),
    "hardmax": (13, 9, X4 + "{ y = Hardmax <axis = -3> (x) }"),
    "argmax-last": (13, 11, "(int32[n, 9] x) => (int64[n] y) { y = ArgMax <axis = 1, keepdims = 0, select_last_index = 1> (x) }"),
    "split-uneven": (18, 11, "(float[7] x) => (float[?] a, float[?] b, float[?] c) { a, b, c = Split <num_outputs = 3> (x) }"),
    "split-dynamic": (18, 11, "(float[m, n] x) => (float[m, ?] a, float[m, ?] b) { a, b = Split <axis = -1, num_outputs = 2> (x) }"),
    "shape-range": (15, 9, "(float[n, 4, 5] x) => (int64[?] y) { y = Shape <start = -7, end = -1> (x) }"),
    "pad-axes": (18, 7, X4 + "<int64[4] p = {1, 2, 0, -1}, int64[2] a = {-1, 1}, float v = {3}> { y = Pad (x, p, v, a) }"),
    "pad-wrap": (19, 11, X4 + '<int64[4] p = {2, 3, 1, 2}, int64[2] a = {-1, 1}> { y = Pad <mode = "wrap"> (x, p, , a) }'),
    "resize-axes": (18, 11, X4 + '<int64[2] s = {9, 7}> { y = Resize <axes = [3, 2], mode = "linear"> (x, , , s) }'),
    "resize-scales-axes": (18, 11, X4 + "<float[1] s = {1.5}> { y = Resize <axes = [-1]> (x, , s) }"),
    "resize-keep-ratio": (18, 13, X4 + '<int64[2] s = {11, 14}> { y = Resize <axes = [2, 3], mode = "linear", keep_aspect_ratio_policy = "not_larger"> (x, , , s) }'),
    "resize-symmetric": (19, 13, X4 + '<float[4] s = {1, 1, 2, 1.5}> { y = Resize <mode = "linear", coordinate_transformation_mode = "half_pixel_symmetric"> (x, , s) }'),
    "grid-sample": (20, 16, '(float[n, 2, 4, 4] x, float[n, 3, 3, 2] g) => (float[n, 2, 3, 3] y) { y = GridSample <mode = "cubic"> (x, g) }'),
    "dft-default-axis": (20, 17, "(float[2, 3, 4, 1] x) => (float[2, 3, 4, 2] y) { y = DFT (x) }"),
    "gather-batches": (13, 11, "(float[n, 2, 4, 3] x, int64[n, 2, 5, 1] i) => (float[n, 2, 5, 3] y) { y = GatherND <batch_dims = 2> (x, i) }"),
    "power-of-integers": (15, 11, "(float[n] x, int64[n] e) => (float[n] y) { y = Pow (x, e) }"),
    "constant-list": (13, 11, "(float[2] x) => (float[2] y) { c = Constant <value_floats = [1.0, 2.0]> ()  y = Add (x, c) }"),
    "dropout-mask": (13, 11, "(float[n] x) => (float[n] y, bool[n] m) { y, m = Dropout (x) }"),
    "quantize-type": (21, 13, "(float[n, 2] x) => (int8[n, 2] y) <float[2] s = {0.1, 0.2}> { y = QuantizeLinear <output_dtype = 3> (x, s) }"),
    "dequantize-tiny-scale": (23, 21, "(int16[n] x) => (float[n] y) <float s = {2e-7}, float k = {1e7}, int16 z = {-30000}> { h = DequantizeLinear <output_dtype = 10> (x, s, z)  f = Cast <to = 1> (h)  y = Mul (f, k) }"),
    "unit-dilations": (19, 11, X4 + "{ y = AveragePool <kernel_shape = [2, 2], dilations = [1, 1]> (x) }"),
    "clip": (13, 7, X4 + "<float high = {0.5}> { y = Clip (x, , high) }"),
    "slice": (13, 7, X4 + "<int64[1] s = {1}, int64[1] e = {-1}, int64[1] a = {-2}> { y = Slice (x, s, e, a) }"),
    "top-k": (11, 7, "(float[n, 5] x) => (float[n, 2] y, int64[n, 2] i) <int64[1] k = {2}> { y, i = TopK (x, k) }"),
    "gemm-without-bias": (13, 7, "(float[n, 3] a, float[3, 2] b) => (float[n, 2] y) { y = Gemm (a, b) }"),
    "unsqueeze-from-the-back": (13, 7, "(float[n] x) => (float[1, n, 1] y) <int64[2] a = {-1, -3}> { y = Unsqueeze (x, a) }"),
}  # fmt: skip

UP = {
    "softmax-flattens": (11, X4 + "{ y = Softmax (x) }"),
    "softmax-default-axis": (7, "(float[n, 3] x) => (float[n, 3] y) { y = Hardmax (x) }"),
    "reduce-axes": (11, X4 + "{ s = ReduceSum <axes = [1]> (x)  y = ReduceL2 <axes = [-1]> (s) }"),
    "split-evenly": (11, "(float[6] x) => (float[3] a, float[3] b) { a, b = Split (x) }"),
    "upsample": (7, X4 + "{ y = Upsample <scales = [1.0, 1.0, 1.5, 2.7]> (x) }"),
    "upsample-linear": (9, X4 + '<float[4] s = {1, 1, 2, 1.7}> { y = Upsample <mode = "linear"> (x, s) }'),
    "resize-shrinks": (10, X4 + "<float[4] s = {1, 1, 0.6, 0.7}> { y = Resize (x, s) }"),
    "resize-both-ways": (10, X4 + "<float[4] s = {1, 1, 0.6, 1.7}> { y = Resize (x, s) }"),
    "resize-linear": (10, X4 + '<float[4] s = {1, 1, 0.6, 1.7}> { y = Resize <mode = "linear"> (x, s) }'),
    "scatter": (9, "(float[2, 4] x, int64[2, 1] i, float[2, 1] u) => (float[2, 4] y) { y = Scatter <axis = 1> (x, i, u) }"),
    "clip": (7, "(double[n] d, float[n] x) => (float[n] y) { y = Clip <min = -0.1> (x) }"),
    "pad": (7, X4 + "{ y = Pad <pads = [0, 0, 1, 0, 0, 0, 2, 1], value = 1.5> (x) }"),
    "slice": (7, X4 + "{ y = Slice <starts = [1], ends = [-1], axes = [2]> (x) }"),
    "top-k": (7, "(float[n, 5] x) => (float[n, 2] y, int64[n, 2] i) { y, i = TopK <k = 2> (x) }"),
    "dropout": (7, X4 + "{ y, mask = Dropout <ratio = 0.3> (x) }"),
    "batch-norm": (7, X4 + "<float[4] c = {1, 2, 3, 4}> { y = BatchNormalization <spatial = 1> (x, c, c, c, c) }"),
    "roi-align": (10, "(float[1, 1, 6, 6] x) => (float[1, 1, 2, 2] y) <float[1, 4] r = {0.5, 1, 4, 5}, int64[1] b = {0}> { y = RoiAlign <output_height = 2, output_width = 2> (x, r, b) }"),
    "grid-sample": (16, '(float[n, 2, 4, 4] x, float[n, 3, 3, 2] g) => (float[n, 2, 3, 3] y) { y = GridSample <mode = "bicubic"> (x, g) }'),
    "dft-default-axis": (17, "(float[2, 3, 4, 1] x) => (float[2, 3, 4, 2] y) { y = DFT (x) }"),
}  # fmt: skip


@pytest.mark.parametrize("name", DOWN)
def test_down(name):
    start, end, text = DOWN[name]
    assert_survives(text, start, end)


@pytest.mark.parametrize("name", UP)
def test_up(name):
    start, text = UP[name]
    assert_survives(text, start, 21)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("axes", "keep"), [([1], 1), ([-1, 0], 0), ([3, 1, 2], 1)])
def test_reduction_over_run_time_axes(reduction, axes, keep):
    text = f"""(float[n, 3, m, 2] x, int64[{len(axes)}] axes) => (float[{", ".join("?" * (4 if keep else 2))}] y)
        {{ p = Abs (x)  y = Reduce{reduction} <keepdims = {keep}> (p, axes) }}"""
    assert_survives(text, 18, 11, axes=axes)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_reduction_over_no_axis(reduction):
    text = f"(float[2, 2] x) => (float[2, 2] y) {{ y = Reduce{reduction} <noop_with_empty_axes = 1> (x) }}"
    x = np.array([[1, 2], [3, 4]]) * (1 if reduction == "LogSum" else np.array([1, -1]))
    assert_survives(text, 18, 11, by_reference, x=x)


@pytest.mark.parametrize(
    ("text", "given"),
    [
        ("(float[1, n, 1] x, int64[1] a) => (float[?, ?] y) { y = Squeeze (x, a) }", {"a": [-1]}),
        ("(float[n, 3] x, int64[2] a) => (float[?, ?, ?, ?] y) { y = Unsqueeze (x, a) }", {"a": [-1, 1]}),
        ("(float[2, 5] x, int64[2] s) => (float[2, ?] a, float[2, ?] b) { a, b = Split <axis = 1> (x, s) }", {"s": [0, 5]}),
        ("(float[n, 3] x, int64[2] p, int64[1] a) => (float[?, ?] y) { y = Pad (x, p, , a) }", {"p": [1, 2], "a": [-1]}),
        ('(float[3, 4] x, int64[4] p) => (float[?, ?] y) { y = Pad <mode = "wrap"> (x, p) }', {"p": [1, 2, 0, 3]}),
        ("(float[n, 4] x, int64[1] s) => (float[?, ?] y) { y = Resize <axes = [1]> (x, , , s) }", {"s": [7]}),
    ],
)  # fmt: skip
def test_operands_known_only_at_run_time(text, given):
    assert_survives(text, 19, 11, **given)


@pytest.mark.parametrize(
    ("given", "asked"), [((2, 6), [3, 2, 2]), ((0, 6), [3, 0, 2]), ((4, 0), [0, 5, 0]), ((2, 3), [1, -1, 2])]
)
def test_reshape_to_literal_zeros(given, asked):
    text = "(float[n, m] x, int64[3] s) => (float[?, ?, ?] y) { y = Reshape <allowzero = 1> (x, s) }"
    assert_survives(text, 14, 11, x=np.random.default_rng(0).standard_normal(given), s=asked)


@pytest.mark.parametrize(("start", "end"), [(0, 2), (1, 2)], ids=["sizes-stay-in-place", "one-size-moves"])
def test_reshape_of_an_exported_transformer_stays_one_node(start, end):
    text = f"""(float[{"1" if start else "b"}, s, 6] x) => (float[{"" if start else "?, "}?, 2, 3] y) <int64[2] heads = {{2, 3}}> {{
        front = Shape <start = {start}, end = {end}> (x)
        shape = Concat <axis = 0> (front, heads)
        y = Reshape <allowzero = 1> (x, shape) }}"""
    counts = ops(assert_survives(text, 18, 13))
    assert (counts["Reshape"], counts["Expand"]) == (1, 0)


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("size", ["2", "n"])
def test_pooling_drops_a_window_in_the_padding(pool, size):
    text = f"""(float[1, 1, {size}] x) => (float[1, 1, ?] y)
        {{ y = {pool} <kernel_shape = [3], strides = [3], pads = [1, 1], ceil_mode = 1> (x) }}"""
    assert "Slice" in ops(assert_survives(text, 22, 19))


NEWER_THAN_THE_RUNTIME = {
    "floored-remainder": ("(float[6] a, float[6] b) => (float[6] y) { y = Mod (a, b) }", {"a": [5, -5, 5, -5, 4, 1], "b": [3, 3, -3, -3, -2, -np.inf]}),
    "signed-shift": ('(int8[5] a, int8[5] b) => (int8[5] y) { y = BitShift <direction = "RIGHT"> (a, b) }', {"a": [-7, 7, -128, -3, 9], "b": [1, 1, 7, 8, -1]}),
    "shift-out-of-range": ('(uint32[3] a, uint32[3] b) => (uint32[3] y) { y = BitShift <direction = "LEFT"> (a, b) }', {"a": [3, 3, 3], "b": [31, 32, 1]}),
    "gemm-of-any-rank": ("(float[2, 4, 3] a, float[5, 4] b, float[5] c) => (float[2, 3, 5] y) { y = Gemm <transA = 1, transB = 1, alpha = 0.5, beta = 2.0> (a, b, c) }", {}),
    "gemm-ignores-bias": ("(float[2, 3] a, float[3, 1] b, float[1] c) => (float[2, 1] y) { y = Gemm <beta = 0.0> (a, b, c) }", {"c": [np.nan]}),
    "gather-by-int32": ("(float[4, 3] x, int32[2, 1] i) => (float[2, 3] y) { y = GatherND (x, i) }", {}),
    "scatter-mean": ('(int32[4] x, int64[3] i, int32[3] u) => (int32[4] y) { y = ScatterElements <reduction = "mean"> (x, i, u) }', {"i": [1, 1, 2], "u": [-5, -9, 2]}),
    "scatter-everywhere": ('(float[3] x, int64[2, 0] i, float[2, 3] u) => (float[3] y) { y = ScatterND <reduction = "add"> (x, i, u) }', {}),
}  # fmt: skip


@pytest.mark.parametrize("name", NEWER_THAN_THE_RUNTIME)
def test_down_from_the_newest_opset(name):
    text, given = NEWER_THAN_THE_RUNTIME[name]
    assert_survives(text, 29, 18, by_reference, **given)


@pytest.mark.parametrize("mask", ["float", "bool"])
def test_attention_pads_a_short_mask(mask):
    text = f"""(float[1, 2, 3, 4] q, float[1, 2, 5, 4] k, {mask}[3, 4] m) => (float[1, 2, 3, 4] y)
        {{ y = Attention (q, k, k, m) }}"""
    assert_survives(text, 24, 23, by_reference, m=np.tri(3, 4))


def test_group_norm_gets_a_scale_for_each_channel():
    text = """(float[n, 6, 2] x, float[2] s, float[2] b) => (float[n, 6, 2] y)
        { y = GroupNormalization <num_groups = 2> (x, s, b) }"""
    model = model_of(text, 18)
    x, s, b = (feeds := random_feeds(model)).values()
    groups = x.reshape(-1, 2, 6)
    y = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5) * s[:, None] + b[
        :, None
    ]
    assert_same(run(moved(model, 21), feeds), [y.reshape(x.shape)])


def test_infinity_saturates_before_opset_24():
    text = f"(float[3] x) => (float[3] y) {{ q = Cast <to = {ir.DataType.FLOAT8E4M3FNUZ.value}> (x)  y = Cast <to = 1> (q) }}"
    (y,) = run(moved(model_of(text, 24), 21), {"x": np.array([np.inf, -np.inf, 2], np.float32)})
    assert y.tolist() == [240, -240, 2]


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("Add <broadcast = 1, axis = 1> (x, c)", lambda x, c: x + c[:, None]),
        ("PRelu (x, c)", lambda x, c: np.where(x < 0, x * c[:, None], x)),
        ("Concat (x, x)", lambda x, c: np.concatenate([x, x], 1)),
        ("Reshape <shape = [0, -1, 1], consumed_inputs = [0]> (x)", lambda x, c: x.reshape(2, 9, 1)),
        ("Dropout <is_test = 1> (x)", lambda x, c: x),
        ('Cast <to = "FLOAT"> (x)', lambda x, c: x),
        ("Pad <paddings = [0, 0, 1, 0, 0, 2]> (x)", lambda x, c: np.pad(x, [(0, 0), (0, 0), (1, 2)])),
    ],
)
def test_up_from_opset_1(node, expected):
    model = model_of(f"(float[2, 3, 3] x, float[3] c) => (float[?, ?, ?] y) {{ y = {node} }}", 1)
    feeds = random_feeds(model)
    assert_same(run(moved(model, 13), feeds), [expected(**feeds)])


@pytest.mark.parametrize(
    ("start", "end", "text", "words"),
    [
        (16, 15, "(float[1, 1, 6, 6] x, float[1, 4] r, int64[1] b) => (float[1, 1, 1, 1] y) { y = RoiAlign (x, r, b) }", "half_pixel"),
        (18, 17, X4 + '<float[4] s = {1, 1, 0.5, 0.5}> { y = Resize <antialias = 1, mode = "linear"> (x, , s) }', "antialias"),
        (18, 17, X4 + '<int64[2] s = {8, 20}> { y = Resize <axes = [2, 3], keep_aspect_ratio_policy = "not_larger"> (x, , , s) }', "aspect ratio"),
        (19, 18, X4 + '<float[4] s = {1, 1, 1.5, 1}> { y = Resize <coordinate_transformation_mode = "half_pixel_symmetric"> (x, , s) }', "half_pixel_symmetric"),
        (18, 17, "(float[n, 2] x, int64[k] a) => (float[?, ?] y) { y = ReduceMax (x, a) }", "no fixed size"),
        (13, 11, "(float[n] x, bool t) => (float[n] y) { y = Dropout (x, , t) }", "training"),
    ],
)  # fmt: skip
def test_refusal(start, end, text, words):
    assert words in obstacle(model_of(text, start), end)

"""The decompositions into the core. Each case is repaired for a runtime that refuses its node and some operators."""

from dataclasses import dataclass, replace

import numpy as np
import onnx
import pytest

from onnxfix.driver.job import Job
from onnxfix.files.writing import in_memory
from onnxfix.graph import op_name
from onnxfix.graph.functions import has_body
from onnxfix.legality import Problem, Target
from onnxfix.legality.example import Example
from onnxfix.options import RepairOptions
from onnxfix.passes import built_in
from onnxfix.passes.operators.core import CORE_OPERATORS
from onnxfix.passes.operators.no_rewrite import OUTSIDE_THE_CORE
from tests.helpers import NEWEST, assert_same, run

INF = np.inf
EXTREMES = [0, -0.0, 1e-20, 0.3, -2.5, 30, -200, 1e30, INF, -INF, np.nan]
X, FIXED, IMAGE = "float[n, 4, 5] x", "float[2, 4, 5] x", "float[n, 4, 5, 6] x"


def case(inputs, node, lacks="", outputs="y", weights="", **given):
    return Example(19, f"({inputs}) => ({outputs}) {weights and f'<{weights}>'} {{ {node} }}", **given), lacks.split()


def formula(op, lacks="", count=1, kind="float", values=EXTREMES):
    inputs = f"{kind}[{len(values)}] x" + f", {kind}[{len(values)}, 1] z" * (count - 1)
    return case(inputs, f"y = {op}(x{', z' * (count - 1)})", lacks, x=values, z=values)


def recurrent(op, gates, settings, sides, more="", **given):
    weights = f"float[{sides}, {gates * 2}, 5] w, float[{sides}, {gates * 2}, 2] r, float[{sides}, {gates * 4}] b"
    node = f"y, h = {op}<hidden_size = 2, {settings}>(x, w, r, b{more})"
    return case(FIXED, node, outputs="y, h", weights=weights, **given)


def resize(settings, lacks="", inputs="x, , scales", **given):
    return case(IMAGE, f"y = Resize<{settings}>({inputs})", lacks, **{"scales": [1, 1, 1.7, 0.6], **given})


UNARY = "Neg Abs Relu Reciprocal Ceil Floor Erf Tanh Sigmoid Softplus Elu Selu LeakyRelu<alpha=0.3> HardSigmoid"
CROP = 'coordinate_transformation_mode = "tf_crop_and_resize", extrapolation_value = 7.0, axes = [3, 2]'
SCAN = """y, z = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
    body = b (float[2, 5] s, float[2, 5] e) => (float[2, 5] t, float[2, 5] u) { t = Add(s, e)  u = Mul(t, a) }>(a, x)"""
LOOP = """y, z = Loop<body = b (int64 i, bool c, float[2, 4, 5] s) => (bool d, float[2, 4, 5] t, float[2, 4, 5] u)
    <int64 two = {2}> { d = Less(i, two)  f = Cast<to = 1>(i)  t = Add(s, f)  u = Mul(t, x) }>(trips, go, x)"""
IF = """y = If<then_branch = t () => (float[2, 4, 5] a) { a = Log(x) },
    else_branch = e () => (float[2, 4, 5] b) { b = Neg(x) }>(c)"""
IF_WITH_LAYERS = IF.replace("a = Log(x)", "h = Div(x, x)  a = Pow(h, x)").replace("Neg(x)", "LogSoftmax(x)")
CASES = {
    "use-other-formula": [
        *map(formula, UNARY.split()),
        *(formula(op, count=2) for op in ("Sub", "Greater", "Less", "Equal", "LessOrEqual", "Min", "Max")),
        *(formula(op, "", 2, "bool", [0, 1]) for op in ("And", "Or", "Xor", "Equal")),
        *(formula(*one) for one in [("Neg", "Mul"), ("Abs", "Max"), ("Sigmoid", "Exp"), ("Softplus", "Where")]),
        *(formula(op, values=[0, 0.3, 2, 30, np.nan]) for op in ("Sqrt", "Cos")),
        formula("Div", "", 2, values=[0, 0.3, -2, INF]),
        formula("Floor", "Ceil"),
        formula("Not", kind="bool", values=[0, 1]),
        formula("Sub", "", 2, "uint32", [0, 7, 2**32 - 1]),
        case(f"{X}, float[4, 1] a", "y = PRelu(x, a)"),
        case(X, "y = Clip(x, , high)", high=0.5),
    ],
    "bound-by-relu": [
        case(X, f"y = {call}", x=[0, 0.3, -2, 7, -30, 1e9, -1e9], c=c)
        for call in ("Max(x, c)", "Min(c, x)")
        for c in (
            0.0,
            6.0,
            [-0.4],
            np.finfo("f4").max * (1 if "Min" in call else -1),
            -1000.0 if "Min" in call else 1000.0,
        )
    ],
    "power-by-products": [case(X, "y = Pow(x, p)", p=p) for p in (3, [[[[-2.0]]]], 1.5)],
    "divide-integers-as-floats": [formula("Div", "", 2, "int32", [7, -7, 2, -2, 2**31 - 1])],
    "remainder-in-any-type": [
        formula("Mod", "", 2, "int64", [7, -7, 2, -2, 2**62 + 1]),
        formula("Mod<fmod = 1>", "", 2, values=[0.3, -7.1, 12345.678, INF]),
    ],
    "select-without-where": [
        case(f"bool[n, 1] c, {kind}[11] a, {kind}[2, 1, 1] b", "y = Where(c, a, b)", c=[1, 0], **given)
        for kind, given in (("float", {"a": EXTREMES}), ("int64", {}))
    ],
    "reshape-to-stated-sizes": [
        case(X, "y = Unsqueeze(x, axes)", axes=[-1, 1]),
        case("float[n, 1, m] x", "y = Squeeze(x, axes)", axes=[-2], m=0),
        case(X, "y = Flatten<axis = -1>(x)", n=0),
        case(FIXED, "y = Reshape(x, to)", to=[0, -1]),
    ],
    "reduce-to-scalar": [
        *(case("float[1, 1] x", "y = Squeeze(x)", x=[value]) for value in (0.3, -INF, np.nan)),
        case("float[1, 1] x", "y = Squeeze(x, axes)", axes=[0, 1]),
        case("float[1] x", "y = Reshape(x, to)", to=np.int64([])),
    ],
    "split-by-slices": [
        case(X, "y, z = Split<axis = -1, num_outputs = 2>(x)", outputs="y, z"),
        case(f"{X}, int64[2] parts", "y, z = Split(x, parts)", outputs="y, z", parts=[1, 2]),
    ],
    "slice-plainly": [
        case(x, "y = Slice(x, a, b, axes, steps)", lacks, a=[-9, -3], b=[-99, 99], axes=[-1, 1], steps=[-2, 1])
        for x, lacks in ((FIXED, ""), (FIXED, "Slice"), (X, ""))
    ],
    "tile-by-copies": [case(X, "y = Tile(x, times)", lacks, times=[2, 1, 3]) for lacks in ("", "Concat")],
    "expand-by-broadcasting": [case(f"float[{n}, 1] x", "y = Expand(x, to)", to=[2, 1, 4]) for n in (3, "n")],
    "pad-by-slices": [
        *(case(X, f'y = Pad<mode = "{m}">(x, p)', p=[0, 2, -1, 0, 3, 2]) for m in ("edge", "reflect", "wrap")),
        case(X, "y = Pad(x, p, fill)", p=[1, 2, -1, 0, -1, 2], fill=-INF),
    ],
    "move-blocks-in-four-axes": [
        *(case("float[n, 8, 2, 3] x", f'y = DepthToSpace<blocksize = 2, mode = "{m}">(x)') for m in ("DCR", "CRD")),
        case("float[n, 2, 4, 6] x", "y = SpaceToDepth<blocksize = 2>(x)"),
    ],
    "use-other-reduction": [
        *(case(X, f"y = Reduce{op}<keepdims = 0>(x, a)", a=[0, -1]) for op in ("Mean", "L2", "Min", "Max", "Sum")),
        case("int32[3] x", "y = ReduceMin(x)", x=[-(2**31), 0, 5]),
    ],
    "reduce-by-halving": [case(X, "y = ReduceProd<keepdims = 0>(x, a)", a=[1, 2])],
    "global-pool-by-reduction": [case(IMAGE, f"y = Global{op}Pool(x)") for op in ("Average", "Max")],
    "accumulate-by-doubling": [
        case(X, f"y = CumSum<exclusive = {e}, reverse = {r}>(x, a)", a=a)
        for e in (0, 1)
        for r in (0, 1)
        for a in (0, -1)
    ],
    "find-extreme-by-reduction": [
        case(X, f"y = ArgMin<axis = {axis}, select_last_index = {last}, keepdims = 0>(x)", lacks, x=[1, 0, 0, 2])
        for axis, last, lacks in ((1, 1, ""), (0, 1, "ArgMax"), (-1, 0, "ArgMax"))
    ],
    "top-k-of-mirrored": [case(X, "y, z = TopK<largest = 0>(x, k)", outputs="y, z", k=[2], x=[1, 0, 0, 2])],
    "instance-norm-by-means": [case(f"{IMAGE}, float[4] a, float[4] b", "y = InstanceNormalization(x, a, b)")],
    "resize-by-tables": [
        resize('nearest_mode = "ceil"'),
        resize('mode = "cubic", exclude_outside = 1'),
        resize('mode = "linear", coordinate_transformation_mode = "align_corners"', "Gather"),
        resize('mode = "cubic", antialias = 1'),
        resize(f'mode = "linear", {CROP}', inputs="x, roi, , to", roi=[0.2, 0.1, 1.3, 0.8], to=[4, 7]),
    ],
    "affine-grid-by-matmul": [
        (Example(20, f"(float[2, {d}, {d + 1}] x) => (y) {{ y = AffineGrid<align_corners = {a}>(x, to) }}", to=to), [])
        for d, a, to in ((2, 0, [2, 1, 3, 4]), (3, 1, [2, 1, 2, 3, 4]))
    ],
    "max-pool-by-slices": [case(IMAGE, "y = MaxPool<kernel_shape = [2, 3], strides = [2, 1], dilations = [1, 2]>(x)")],
    "average-pool-by-conv": [
        case(IMAGE, "y = AveragePool<kernel_shape = [2, 3], strides = [2, 1]>(x)", lacks) for lacks in ("", "Conv")
    ],
    "simplify-conv": [
        case(f"{IMAGE}, float[6, 2, 2, 3] w, float[6] b", f"y = Conv<group = 2, {settings}>(x, w, b)", lacks)
        for settings, lacks in (('auto_pad = "SAME_LOWER"', ""), ("pads = [1, 0, 2, 1], strides = [2, 1]", "Conv"))
    ],
    "conv-transpose-by-spacing": [
        case(f"{IMAGE}, float[4, 3, 2, 3] w", f"y = ConvTranspose<group = 2, strides = [2, 3], {settings}>(x, w)")
        for settings in (
            "output_padding = [1, 1], pads = [2, 0, 0, 1], dilations = [1, 2]",
            'auto_pad = "SAME_LOWER"',
            "output_shape = [9, 19]",
        )
    ],
    "use-plain-indices": [
        case(X, "y = Gather<axis = 1>(x, at)", at=[-1, 2]),
        case(f"{X}, int32[2] at", "y = Gather(x, at)", at=[-1, 2]),
        case(FIXED, "y = GatherND(x, at)", at=[[-1, -2], [0, 1]]),
        case(f"{FIXED}, int64[1, 2] at, float[1, 5] u", "y = ScatterND(x, at, u)", at=[[-1, -2]]),
    ],
    "gather-plainly": [
        case(X, "y = Gather<axis = 1>(x, at)", "Gather", at=-1),
        case(f"{IMAGE}, int64[2, n] at", "y = Gather<axis = -2>(x, at)"),
    ],
    "gather-elements-by-gather": [
        case(f"{X}, int64[2, 3, 4] at", "y = GatherElements<axis = 1>(x, at)", at=[-1, 2, 0])
    ],
    "range-by-counting": [
        *(case("int64 x", "y = Range(x, end, step)", x=x, end=-3, step=-2) for x in (4, -9)),
        case("float x", "a = Range(start, end, step)  y = Add(a, x)", start=1.0, end=2.2, step=0.5),
    ],
    "unique-by-sorting": [
        case("float[5, 2] x", f"y, a, b, c = Unique<{s}>(x)", outputs="y, a, b, c", x=[3, 1, 0, 2, 3, 1, 0, 1, 0, 2])
        for s in ("sorted = 0", "axis = 0")
    ],
    "multiply-plain-matrices": [
        case(f"float[{a}] a, float[{b}] b", "y = MatMul(a, b)")
        for a, b in (("n, 2, 4", "4"), ("4", "2, 4, 3"), ("2, 1, 3, 4", "5, 4, 2"), ("n, 4", "4, 2"))
    ],
    "determinant-by-elimination": [
        case("float[n, 4, 4] x", "y = Det(x)"),
        case("float[2, 3, 3] x", "y = Det(x)", x=[0, 1, 2, 0, 3, 4, 0, 5, 6, 0, 1, 0, 0, 0, 1, 1, 0, 0]),
    ],
    "recur-forward": [
        recurrent("GRU", 3, 'direction = "reverse"', 1),
        recurrent("LSTM", 4, 'direction = "bidirectional"', 2, ", lengths", lengths=np.int32([2, 1, 2, 1])),
    ],
    "unroll-forward-layer": [recurrent("RNN", 1, 'direction = "forward"', 1)],
    "unroll-scan": [case(f"{FIXED}, float[2, 5] a", SCAN, outputs="y, z")],
    "unroll-loop": [case(FIXED, LOOP, outputs="float[2, 4, 5] y, float[?, 2, 4, 5] z", trips=5, go=np.True_)],
    "flatten-branches": [
        *(case(f"{FIXED}, bool c", text, c=c) for c in (0, 1) for text in (IF, IF_WITH_LAYERS)),
        case(f"{FIXED}, bool[1, 1] c", IF, "Reshape", c=1),
        case(f"{FIXED}, bool[1, 1, 1, 1] c", IF, c=0),
    ],
    "prepare-features-by-arithmetic": [
        case("float[n, 2] x", f"y = ai.onnx.ml.{call}", x=x, at=[1, 1, 0])
        for call, x in (
            ("ArrayFeatureExtractor(x, at)", [1, 2, 3]),
            ("Binarizer<threshold = 2.0>(x)", [1, 2, 3]),
            ("Imputer<imputed_value_floats = [7.0, 8.0], replaced_value_float = 2.0>(x)", [1, 2, 3]),
            ("Scaler<offset = [1.0, 2.0], scale = [3.0, 4.0]>(x)", [1, 2, 3]),
            *((f'Normalizer<norm = "{norm}">(x)', [0, 0, -3, 2, -1, -4]) for norm in ("MAX", "L1", "L2")),
        )
    ],
    "linear-model-by-matmul": [
        case("float[n, 2] x", f"{y} = ai.onnx.ml.Linear{call}, coefficients = [1.0, 2.0, -3.0, 1.0]>(x)", outputs=y)
        for y, call in (
            ("y", "Regressor<targets = 2, intercepts = [1.0, 2.0]"),
            ("y, z", 'Classifier<classlabels_ints = [4, 9], intercepts = [1.0, 2.0], post_transform = "LOGISTIC"'),
        )
    ],
}


@dataclass(frozen=True)
class Refusing:
    """An observed fault of some operators, and of the model's own node, known by its operands and attributes."""

    own: onnx.NodeProto
    lacks: list[str]
    problem = Problem("quirk", "the runtime refuses it", is_observed=True)

    def holds(self, node, opset):
        is_own = node.op_type == self.own.op_type and node.attributes.keys() == {a.name for a in self.own.attribute}
        names = [value.name if value else "" for value in node.inputs]
        return (is_own and names == list(self.own.input)) or op_name(node) in self.lacks


def repair(example, lacks, keep):
    model = example.model()
    skip = [found.name for found in built_in().node_passes if keep and found.name != keep]
    is_lossy = keep == "remainder-in-any-type"  # for huge quotients of floats
    options = RepairOptions(target=f"cpu@{NEWEST}", debug=True, skip=skip, allow_lossy=is_lossy)
    fault = Refusing(model.graph.node[0], lacks)
    return Job.run(model, options, replace(Target.parse(options.target), observed=(fault,)))


@pytest.mark.parametrize(
    ("name", "example", "lacks"),
    [pytest.param(name, *one, id=f"{name}-{at}") for name, some in CASES.items() for at, one in enumerate(some)],
)
def test_the_decomposition_computes_the_same(name, example, lacks):
    job = repair(example, lacks, name)
    assert not job.log.remaining and any(name in fixed.fix.passes for fixed in job.log.fixed)
    got, want = (run(model, example.feeds()) for model in (in_memory(job.repaired), example.model()))
    assert_same(got, want)
    for actual, expected in zip(got, want, strict=True):  # a huge element must not hide the errors of the others
        np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("bound", [255.0, 1e35])
def test_a_far_bound_is_not_written_with_relu_unless_loss_is_allowed(bound):
    example, _ = case(X, "y = Min(x, c)", c=bound)
    assert repair(example, [], "bound-by-relu").log.remaining


def test_a_loop_that_cannot_be_unrolled_is_left_whole():
    example, _ = case(f"{FIXED}, int64 trips", LOOP, outputs="float[2, 4, 5] y, float[?, 2, 4, 5] z", go=np.True_)
    job = repair(example, ["Loop", "Less"], None)
    assert job.log.remaining
    assert_same(run(in_memory(job.repaired), example.feeds()), run(example.model(), example.feeds()))


def test_every_standard_operator_is_in_the_core_or_has_a_rewrite_or_is_listed():
    listed = set(" ".join(OUTSIDE_THE_CORE).split())
    passes = [one for one in built_in().node_passes if one.only_for in (None, "observed")]
    rewritten = {op for one in passes if one.name not in ("no-sensible-rewrite", "narrow-int64") for op in one.ops}
    standard = {
        f"{schema.domain}::{schema.name}".lstrip(":"): schema.since_version
        for schema in onnx.defs.get_all_schemas()
        if schema.domain in ("", "ai.onnx.ml") and not schema.deprecated
    }
    covered = {op for op, opset in standard.items() if op in rewritten or has_body(op, opset)}
    assert not standard.keys() - CORE_OPERATORS - covered - listed
    assert not listed & (CORE_OPERATORS | {op for one in passes if one.goes_first for op in one.ops})

"""The passes that only a failure in a trial calls for. Each case's node is declared to have failed."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from onnxfix.driver.job import Job
from onnxfix.files.writing import in_memory
from onnxfix.graph import op_name
from onnxfix.legality import Problem, Target
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import OBSERVED
from onnxfix.legality.observed import Observed
from onnxfix.options import RepairOptions
from onnxfix.passes import built_in
from onnxfix.verification.model_under_test import ModelUnderTest
from tests.helpers import NEWEST, assert_same, parse, run
from tests.passes.test_core import CASES as CORE_CASES


def einsum(equation, *shapes, **sizes):
    given = ", ".join(f"float[{shape}] x{at}" for at, shape in enumerate(shapes))
    names = ", ".join(f"x{at}" for at in range(len(shapes)))
    return Example(18, f'({given}) => (y) {{ y = Einsum<equation = "{equation}">({names}) }}', **sizes)


def one(inputs, node, outputs="y", **given):
    return Example(18, f"({inputs}) => ({outputs}) {{ {node} }}", **given)


X = "float[n, 4, 5] x"
CASES = {
    "use-positive-axis": [one(X, "y = Softmax<axis = -2>(x)")],
    "join-in-pairs": [
        one(f"{X}, float[5] a, float[4, 1] b", "y = Max(x, a, b)"),
        one(f"{X}, float[n, 1, 5] a", "y = Concat<axis = 1>(x, a, a, x, a)"),
    ],
    "broadcast-beforehand": [
        one("float[n, 1] x, float[m] a", "y = Sub(x, a)", m=5),
        one("bool[n, 1, 1] c, float[4, 1] a, float[5] b", "y = Where(c, a, b)"),
    ],
    "work-along-another-axis": [
        one(X, "y = LogSoftmax(x)"),
        one(X, "y = ArgMin<axis = 1, keepdims = 0>(x)"),
        one(X, "y = CumSum<reverse = 1>(x, axis)", axis=1),
        one(X, "y, z = TopK<axis = 1>(x, k)", "y, z", k=[2]),
        one(X, "y, z = Split(x, parts)", "y, z", parts=[1, 2]),
        one(f"{X}, int64[2, 3, 5] at", "y = GatherElements<axis = 1>(x, at)"),
    ],
    "add-spatial-axis": [
        one(f"{X}, float[6, 2, 3] w, float[6] b", "y = Conv<group = 2, pads = [2, 1], strides = [2]>(x, w, b)"),
        one(f"{X}, float[4, 2, 3] w", "y = ConvTranspose<strides = [2], output_padding = [1]>(x, w)"),
        one("float[n, 2, 5, 6] x", "y = AveragePool<kernel_shape = [2, 3], pads = [1, 0, 0, 2]>(x)"),
    ],
    "fill-empty-batch": [
        one(f"{X}, float[6, 4, 3] w", "y = Conv(x, w)"),
        one("float[n, 3] x", "y, z = TopK<axis = 1>(x, k)", "y, z", k=[2]),
        one("float[?, 3, n] x", "y = Softmax<axis = 1>(x)"),
        one("float[n, 4] x, float[4, m] w", "y = MatMul(x, w)"),
    ],
    "fill-empty-sum": [
        one("float[4, n] x", "y = ReduceMax(x, axes)", axes=[-1], x=[-1, -2, -3]),
        one("float[4, n] x", "y = ReduceProd(x)"),
        one("float[4, n] x, float[n] w", "y = MatMul(x, w)"),
    ],
    "einsum-by-matmul": [
        einsum("bhid,bhjd->bhij", "n, 2, 4, 5", "n, 2, 6, 5"),
        einsum("...ij,...jk", "n, 1, 2, 3", "1, 4, 3, 5"),
        einsum("iji->j", "n, 2, n"),
        einsum("i...jk->k...j", "n, 2, 4, 5"),
        einsum("ij,jk,kl->li", "2, 1", "3, 4", "4, n"),
        einsum("i,j->ji", "n", "4"),
        einsum("ij,ij", "n, 4", "n, 4"),
    ],
    "work-on-rows": [
        one("float[2] x, float[3] z, float[0] none", "y = Concat<axis = -1>(x, z, none, x)"),
        one("float[3] x, float z", "y = Sub(z, x)"),
    ],
    "stack-weight-matrix": [one(f"{X}, float[5, 3] w", "y = MatMul(x, w)")],
    "compute-in-float64": [one(X, "y = ReduceLogSumExp(x, axes)", axes=[1])],
    # Those for too many axes serve with few too.
    "transpose-in-steps": [one(X, "y = Transpose<perm = [2, 1, 0]>(x)")],
    "merge-broadcast-axes": [one(f"{X}, float[4, 5] a", "y = Div(x, a)")],
    "resize-axis-by-axis": [one(X, "y = Tile(x, times)", times=[2, 1, 3])],
    "reduce-merged-axes": [one(X, "y = ReduceMean(x, axes)", axes=[0, 2])],
}


def after_a_failure(model, name, folder):
    """The repair by this pass alone, once the model's node has failed at every opset."""
    options = RepairOptions(
        target=f"cpu@{NEWEST}", debug=True, skip=[p.name for p in built_in().node_passes if p.name != name]
    )
    source = Job.run(model, options).source
    (node,) = ModelUnderTest(source, folder).model.graph
    seen = Observed.of(Problem("quirk", f"{op_name(node)} fails", is_observed=True), (node,))
    job = Job.run(source, options, replace(Target.parse(options.target), observed=(seen.widened(seen),)))
    assert not job.log.remaining and [fixed.fix.passes for fixed in job.log.fixed] == [(name,)]
    return in_memory(job.repaired)


def test_every_such_pass_has_cases():
    covered = {*CASES, *CORE_CASES, "use-built-in-locale"}
    assert {found.name for found in built_in().node_passes if found.only_for == OBSERVED} <= covered


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may lack the locale C.UTF-8")
def test_the_built_in_locale_changes_case_beyond_ascii(tmp_path):
    model = parse('g (string[2] x) => (string[2] y) { y = StringNormalizer<case_change_action = "LOWER">(x) }')
    result = after_a_failure(model, "use-built-in-locale", tmp_path)
    assert run(result, {"x": np.array(["ÉCOLE", "Monday"], object)})[0].tolist() == ["école", "monday"]


@pytest.mark.parametrize(("name", "case"), [(name, case) for name, cases in CASES.items() for case in cases])
def test_the_other_form_computes_the_same(name, case, tmp_path):
    model, feeds = case.model(), case.feeds()
    result = after_a_failure(model, name, tmp_path)
    assert_same(run(result, feeds, optimize=True), run(model, feeds))
    if name.startswith("fill-"):
        empty = Example(case.opset, case.text, **case.given, n=0).feeds()
        assert_same(run(result, empty, optimize=True), run(model, empty))

"""`--allow-lossy` is advised only where it helps, and with the loss in terms of the user's model."""

import onnxfix
from tests.helpers import parse, refusal


def product(dtype):
    return parse(f'g ({dtype}[3, 3] x) => ({dtype}[3, 3] y) {{ y = Einsum <equation = "ij,jk->ik"> (x, x) }}')


def test_the_loss_names_the_type_that_the_model_has():
    assert "in float64 instead of int16" in refusal(product("int16"), "cuda@1.17")


def test_the_loss_includes_what_the_target_makes_of_float64():
    assert "builds the engine in float32" in refusal(product("int32"), "tensorrt")


def test_no_advice_for_a_problem_that_would_stay():
    model = parse("g (int16[3, 3] x) => (int16[3, 3] y) { y = MatMul (x, x) }")
    left = {
        finding.message
        for finding in onnxfix.repair(model, target="tensorrt", verify=False, allow_lossy=True).remaining
    }
    reasons = [f.reason for f in onnxfix.repair(model, target="tensorrt", verify=False).remaining if f.message in left]
    assert reasons and not any("--allow-lossy" in (reason or "") for reason in reasons)

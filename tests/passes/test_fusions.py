"""Each decomposition against ONNX Runtime's own CPU kernel, or against ONNX's reference for standard operators."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import onnxfix
from onnxfix.graph import dims
from onnxfix.graph.inference import infer_graph
from onnxfix.runtimes import RunFailure
from tests.helpers import NEWEST, OLD, assert_same, ops, refusal, repaired, run
from tests.passes.fused_cases import STANDARD, WITH_CPU_KERNELS, Case, decomposed, floats, grouped, ints, weight

CASES = [*WITH_CPU_KERNELS, *STANDARD]
_ONLY_IN_FLOAT32 = ("FusedGemm", "Range")
ONE_OF_EACH = {(case.domain, case.op): case for case in CASES[::-1] if case.op not in _ONLY_IN_FLOAT32}.values()


def expected(case):
    if case in STANDARD:
        return ReferenceEvaluator(case.model()).run(None, case.feeds)
    return run(case.model(), case.feeds)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_decomposition(case):
    want = expected(case)
    assert_same(decomposed(case), want)
    if case.op in (
        "Attention",
        "MultiHeadAttention",
        "GroupQueryAttention",
        "RotaryEmbedding",
    ):  # these read the most sizes
        assert_same(decomposed(case, dynamic=True), want)


@pytest.mark.parametrize("case", ONE_OF_EACH, ids=str)
def test_decomposition_in_float16(case):
    want = [y.astype(np.float16) if y.dtype == np.float32 else y for y in expected(case)]
    assert_same(decomposed(case.in_float16()), want)


def test_shape_rules_agree_with_the_kernels():
    for case in WITH_CPU_KERNELS:
        model = ir.from_proto(case.model())
        infer_graph(model.graph)
        for value, array in zip(model.graph.outputs, expected(case), strict=True):
            assert (value.dtype.numpy(), len(dims(value))) == (array.dtype, array.ndim), str(case)
            assert all(size in (None, actual) for size, actual in zip(dims(value), array.shape, strict=True)), str(case)


@pytest.mark.parametrize("version", [OLD, NEWEST])
def test_what_check_accepts_is_right_in_the_release(version, release, tmp_path):
    path = tmp_path / "case.onnx"
    for case in CASES:
        path.write_bytes(case.model().SerializeToString())
        if onnxfix.check(path, target=f"cpu@{version}").ok:
            (outputs,) = release(version).run(path, [case.feeds])
            assert not isinstance(outputs, RunFailure), f"{case}: {outputs}"
            assert_same(outputs, expected(case))


def test_a_float16_product_is_scaled_before_it_overflows():
    case = Case("FusedMatMul", [np.full((2, 64), 40, np.float16), np.full((64, 2), 40, np.float16)], {"alpha": 0.125})
    (y,) = ReferenceEvaluator(repaired(case.model(), "onnx")).run(None, case.feeds)  # which stays in float16
    assert (y == 12800).all()


@pytest.mark.parametrize("shape", [(2, 1, 1, 5), (5,), (3, 1)])
def test_a_mask_is_broadcast_beside_the_causal_mask(shape):
    """ONNX's reference takes the sequence lengths from the mask, so it gets one of full size."""
    *tokens, mask = floats(2, 2, 3, 4), floats(2, 2, 5, 4), floats(2, 2, 5, 4), floats(*shape)
    case = Case("Attention", [*tokens, mask], {"is_causal": 1}, domain="", opset=23)
    full = replace(case, inputs=[*tokens, np.broadcast_to(mask, (2, 2, 3, 5))])
    assert_same(decomposed(case), ReferenceEvaluator(full.model()).run(None, full.feeds))


def test_a_layer_without_new_keys_reads_the_cache():
    case = grouped(2, 5, [5], weight(12, 8), weight(12, 8), keys=0, do_rotary=1)
    assert_same(decomposed(case), expected(case))


def test_a_fusion_that_the_target_runs_stays():
    model = Case("SkipLayerNormalization", [floats(2, 3, 8), floats(2, 3, 8), weight(8)]).model()
    assert ops(repaired(model, "portable")) == {"SkipLayerNormalization": 1}


_PROJECTED, _TOKENS = [floats(2, 3, 8), weight(8, 24), weight(24)], [floats(2, 3, 8)] * 3


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("FusedGemm", [floats(2, 2)] * 2, {"activation": "Snake"}), "'Snake' is unknown"),
        (Case("Attention", _PROJECTED, {"num_heads": 2, "past_present_share_buffer": 1}), "in place"),
        (Case("Attention", [*_PROJECTED, np.ones((2, 1, 3, 3), np.int32)], {"num_heads": 2}), "4-D form"),
        (Case("MultiHeadAttention", [*_TOKENS, *[None] * 5, ints(1)], {"num_heads": 2}), "in place"),
        (Case("MultiHeadAttention", _TOKENS, {"num_heads": 3}), "does not divide into 3 heads"),
        (grouped(1, 4, [3], k_quant_type="PER_TENSOR"), "quantized"),
        (grouped(1, 4, [3], sliding_window_cache=1, local_window_size=2), "sliding_window_cache"),
        (Case("SkipSimplifiedLayerNormalization", [*_TOKENS[:2], weight(8)], outputs="xxx"), "statistics"),
    ],
    ids=str,
)
def test_refusal(case, reason):
    assert reason in refusal(case.model(), "onnx@18")

"""uint8 by int8 on x86 without VNNI. Valgrind's processor has AVX2 and no VNNI, so the fault shows under it."""

import pickle
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxfix
from tests.helpers import assert_same, ops, parse, repaired, run, with_weights

ROWS, IMAGE = "(uint8[4, 16] x)", "(uint8[1, 4, 3, 3] x)"
OPERANDS = "a = DequantizeLinear(x, s, z) b = DequantizeLinear(w, s, u)"
AGAIN = "q = QuantizeLinear(p, big, z) y = DequantizeLinear(q, big, z)"
PAIR = "c = QuantizeLinear(x, s, u) a = DequantizeLinear(c, s, u)"
BRANCH = "{0} () => (int32[4, 8] {0}_y) {{ {0}_y = MatMulInteger(x, w) }}"
SATURATING = {
    "MatMulInteger": f"{ROWS} => (int32[4, 8] y) {{ y = MatMulInteger(x, w) }}",
    "computed": "(uint8[4, 16] x, int8[16, 8] v) => (int32[4, 8] y) { y = MatMulInteger(x, v) }",
    "ConvInteger": "(int8[1, 4, 3, 3] x) => (int32[1, 8, 2, 2] y) { y = ConvInteger(x, unsigned) }",
    "QLinearMatMul": f"{ROWS} => (uint8[4, 8] y) {{ y = QLinearMatMul(x, s, z, w, each, zeros, big, z) }}",
    "QLinearConv": f"{IMAGE} => (uint8[1, 8, 2, 2] y) {{ y = QLinearConv(x, s, z, k, each, zeros, big, z) }}",
    "QGemm": f"{ROWS} => (float[4, 8] y) {{ y = com.microsoft.QGemm(x, s, z, w, s, u) }}",
    "ToFloat": f"{ROWS} => (float[4, 8] y) {{ y = com.microsoft.MatMulIntegerToFloat(x, w, s, each) }}",
    "Dynamic": "(float[4, 16] x) => (float[4, 8] y) { y = com.microsoft.DynamicQuantizeMatMul(x, w, each) }",
    "QAttention": "(uint8[1, 4, 16] x) => (float[1, 4, 8] y)"
    "{ y = com.microsoft.QAttention<num_heads = 2>(x, qkv, bias, s, tiny) }",
    "LSTM": "(float[2, 1, 16] x) => (float[2, 1, 1, 2] y) { y = com.microsoft.DynamicQuantizeLSTM<hidden_size = 2>"
    '(x, gates, state, "", "", "", "", "", tiny, one_zero, tiny, one_zero) }',
    "MatMul": f"{ROWS} => (float[4, 8] y) {{ {OPERANDS} p = MatMul(a, b) {AGAIN} }}",
    "Gemm": f"{ROWS} => (float[4, 8] y) {{ {OPERANDS} y = Gemm(a, b) }}",
    "Conv": f"{IMAGE} => (float[1, 8, 2, 2] y) {{ a = DequantizeLinear(x, s, z)"
    f" b = DequantizeLinear<axis = 0>(k, each, zeros) p = Conv(a, b) {AGAIN} }}",
    "no-zero-point": f"{ROWS} => (float[4, 8] y)"
    "{ a = DequantizeLinear(x, s, z) b = DequantizeLinear(w, each) y = MatMul(a, b) }",
    "int8-activations": f"(float[4, 16] x) => (float[4, 8] y) {{ {PAIR}"
    " b = DequantizeLinear(w, s, u) y = MatMul(a, b) }",
    "quantized-at-load": f"(float[4, 16] x) => (float[4, 8] y) {{ {PAIR}"
    " codes = QuantizeLinear(floats, s, u) b = DequantizeLinear(codes, s, u) y = MatMul(a, b) }",
    "transposed": f"(uint8[4, 8] x) => (float[4, 16] y) {{ {OPERANDS} t = Transpose(b) y = MatMul(a, t) }}",
    "branches": "(uint8[4, 16] x, bool flag) => (int32[4, 8] y)"
    f"{{ y = If(flag) <then_branch = {BRANCH.format('a')}, else_branch = {BRANCH.format('b')}> }}",
}
EXACT = {
    "int8-by-int8": "(int8[4, 16] x) => (int32[4, 8] y) { y = MatMulInteger(x, w) }",
    "int8-filters": f"{IMAGE} => (int32[1, 8, 2, 2] y) {{ y = ConvInteger(x, k) }}",
    "depthwise": f"{IMAGE} => (uint8[1, 4, 2, 2] y) {{ y = QLinearConv<group = 4>(x, s, z, depthwise, s, u, big, z) }}",
    "float-conv": f"{IMAGE} => (float[1, 8, 2, 2] y)"
    "{ a = DequantizeLinear(x, s, z) b = DequantizeLinear(k, s, u) y = Conv(a, b) }",
    "two-activations": f"(float[4, 4] x, float[4, 4] v) => (float[4, 4] y) {{ {PAIR}"
    " d = QuantizeLinear(v, s, u) b = DequantizeLinear(d, s, u) y = MatMul(a, b) }",
}
RUN_ALL = """
import pickle, sys, onnxruntime as ort
options = ort.SessionOptions()
options.log_severity_level, options.intra_op_num_threads = 4, 1
sessions = ((ort.InferenceSession(model, options), feeds) for model, feeds in pickle.load(sys.stdin.buffer))
pickle.dump([session.run(None, feeds) for session, feeds in sessions], sys.stdout.buffer)
"""


def case(text, largest=127):
    """The model, with weights up to `largest`, and inputs near the top of their range."""
    rng, model = np.random.default_rng(0), parse(f"g {text}", 19, 9, com_microsoft=1)
    shapes = {"w": (16, 8), "k": (8, 4, 2, 2), "depthwise": (4, 1, 2, 2), "qkv": (16, 24)}
    shapes |= {"gates": (1, 16, 8), "state": (1, 2, 8)}
    stored = {name: rng.integers(largest - 20, largest + 1, shape, np.int8) for name, shape in shapes.items()}
    stored |= {"unsigned": np.full((8, 4, 2, 2), 250, np.uint8), "floats": stored["w"].astype("f4")}
    stored |= {"s": np.float32(1), "big": np.float32(4096), "tiny": np.float32([5e-6]), "each": np.ones(8, "f4")}
    stored |= {"z": np.uint8(0), "u": np.int8(0), "zeros": np.zeros(8, np.int8), "one_zero": np.zeros(1, np.int8)}
    stored["bias"] = np.zeros(24, "f4")
    words = set(text.replace(",", " ").replace("(", " ").replace(")", " ").split())
    feeds = {}
    for info in model.graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        top = 256 if dtype == np.uint8 else 128
        feeds[info.name] = rng.integers(top - 28, top, [d.dim_value for d in info.type.tensor_type.shape.dim]).astype(
            dtype
        )
    return with_weights(model, **{name: stored[name] for name in words & set(stored)}), feeds


def test_the_fault_shows_without_vnni_and_the_repair_cures_it():
    if not (shutil.which("valgrind") and platform.machine() == "x86_64"):
        pytest.skip("needs valgrind on x86-64, to hide VNNI")
    faulty = [case(text) for text in SATURATING.values()]
    sound = [(repaired(model, "cpu"), feeds) for model, feeds in faulty]
    sound += [*map(case, EXACT.values()), *(case(SATURATING[name], largest=64) for name in ("MatMul", "QLinearConv"))]
    signed, feeds = case(SATURATING["int8-activations"])
    sound.append((repaired(signed, ["cpu", "tensorrt"]), feeds))
    jobs = pickle.dumps([(model.SerializeToString(), feeds) for model, feeds in faulty + sound])
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-c", RUN_ALL]
    outputs = pickle.loads(subprocess.run(command, input=jobs, stdout=subprocess.PIPE, check=True).stdout)
    for name, (wrong,), (right,) in zip(SATURATING, outputs, outputs[len(faulty) :], strict=False):
        assert np.abs(wrong.astype("f8") - right).max() > 0.1 * np.abs(right).max(), name
    for (model, feeds), got in zip(sound, outputs[len(faulty) :], strict=True):
        assert_same(got, run(model, feeds))
    for (model, feeds), got in zip(faulty, outputs[len(faulty) :], strict=False):
        if not any(node.domain for node in model.graph.node):
            assert_same(got, ReferenceEvaluator(model).run(None, feeds))


@pytest.mark.parametrize("text", SATURATING.values(), ids=SATURATING)
@pytest.mark.parametrize("target", ["cpu@1.32", "portable"])
def test_it_is_repaired_without_a_flag(text, target):
    result = onnxfix.repair(case(text)[0], target=target, verify=False)
    assert result.ok and "int8-saturation" in {finding.kind for finding in result.fixed}
    assert "int8-saturation" not in {f.kind for f in onnxfix.check(result.model, target=target).remaining}


@pytest.mark.parametrize(
    "model",
    [case(text)[0] for text in EXACT.values()]
    + [case(text, largest=64)[0] for name, text in SATURATING.items() if name not in ("computed", "ConvInteger")],
)
def test_a_model_that_cannot_saturate_stays(model):
    assert not onnxfix.repair(model, target="cpu@1.32", verify=False).changed


def test_a_shared_weight_is_stored_once():
    result = repaired(case(SATURATING["branches"])[0], "cpu")
    scopes = [result.graph, *(branch.g for branch in result.graph.node[0].attribute)]
    assert [tensor.data_type for g in scopes for tensor in g.initializer if tensor.dims] == [onnx.TensorProto.UINT8]


def test_a_gpu_has_the_fault_only_in_what_it_leaves_to_the_cpu():
    def kinds(name):
        return {
            finding.kind for finding in onnxfix.repair(case(SATURATING[name])[0], target="cuda", verify=False).fixed
        }

    assert "int8-saturation" in kinds("QLinearConv") - kinds("Conv")


def test_weights_stay_signed_for_tensorrt():
    result = repaired(case(SATURATING["int8-activations"])[0], ["cpu", "tensorrt"])
    assert ops(result)["Concat"] == 1
    assert onnx.TensorProto.UINT8 not in {tensor.data_type for tensor in result.graph.initializer}


def test_skipping_the_pass_keeps_the_weights_and_says_why():
    model = case(SATURATING["MatMulInteger"])[0]
    result = onnxfix.repair(model, target="cpu", verify=False, skip=["unsigned-weights"])
    assert not result.changed and [f.reason for f in result.remaining] == ["the pass unsigned-weights is skipped"]

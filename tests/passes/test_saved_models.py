"""Round trips: a real release optimizes a network and saves it, and the repair must equal the network from before."""

import onnx
import pytest

import onnxfix
from tests.helpers import NEWEST, OLD, assert_same, ops, parse, random_feeds, run, with_weights

BERT = """
bert (float[N, S, 8] x, float[N, 1, 1, S] mask, float[8, 8] wq, float[8, 8] wk, float[8, 8] wv, float[8, 8] wo,
      float[8] bo, float[8] gamma, float[8] beta, float[8, 16] w1, float[16] b1, float[16, 8] w2, float[8, 3] wc,
      float[3] bc) => (float[N, S, 8] y, float[N, 3] pooled)
<int64[4] split = {0, 0, 2, 4}, int64[3] merge = {0, 0, 8}, float two = {2}, float root = {1.4142135}, float one = {1},
 float half = {0.5}, int64 first = {0}> {
  q0 = MatMul (x, wq)  q1 = Reshape (q0, split)  q = Transpose <perm = [0, 2, 1, 3]> (q1)
  k0 = MatMul (x, wk)  k1 = Reshape (k0, split)  k = Transpose <perm = [0, 2, 3, 1]> (k1)
  v0 = MatMul (x, wv)  v1 = Reshape (v0, split)  v = Transpose <perm = [0, 2, 1, 3]> (v1)
  s0 = MatMul (q, k)  s1 = Div (s0, two)  s2 = Add (s1, mask)  p = Softmax <axis = -1> (s2)
  c0 = MatMul (p, v)  c1 = Transpose <perm = [0, 2, 1, 3]> (c0)  c = Reshape (c1, merge)
  o0 = MatMul (c, wo)  o1 = Add (o0, bo)  o2 = Add (o1, x)  h = LayerNormalization (o2, gamma, beta)
  f0 = MatMul (h, w1)  f = Add (f0, b1)
  g0 = Div (f, root)  g1 = Erf (g0)  g2 = Add (g1, one)  g3 = Mul (f, g2)  g = Mul (g3, half)
  d0 = MatMul (g, w2)  d1 = Add (d0, h)  y = LayerNormalization (d1, gamma, beta)
  t0 = Gather <axis = 1> (y, first)  t1 = Gemm (t0, wc, bc)  pooled = Tanh (t1)
}"""

LLAMA = """
llama (float[N, S, 8] x, float[N, P, 8] past, float[8] gamma, float[8, 8] wk, float[8, 16] wg, float[8, 16] wu,
       float[16, 8] wd) => (float[N, S, 8] y, float[N, T, 8] present)
<float two = {2}, float epsilon = {1e-5}, float scale = {0.25}> {
  n0 = Pow (x, two)  n1 = ReduceMean <axes = [-1]> (n0)  n2 = Add (n1, epsilon)  n3 = Sqrt (n2)
  n4 = Div (x, n3)  n = Mul (n4, gamma)
  k0 = MatMul (n, wk)  present = Concat <axis = 1> (past, k0)  k = Transpose <perm = [0, 2, 1]> (present)
  s0 = MatMul (n, k)  s = Mul (s0, scale)  p = Softmax <axis = -1> (s)  c = MatMul (p, present)  h = Add (c, x)
  gate = MatMul (h, wg)  open = Sigmoid (gate)  swish = Mul (gate, open)  up = MatMul (h, wu)
  m = Mul (swish, up)  d = MatMul (m, wd)  y = Add (d, h)
}"""

CNN = """
cnn (float[N, 3, 8, 8] x, float[4, 3, 3, 3] w1, float[4] b1, float[4, 4, 3, 3] w2, float[4] b2, float[4, 4, 1, 1] w3,
     float[5, 4] wc, float[5] bc) => (float[N, 5] y) {
  a0 = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)  a = Relu (a0)
  r0 = Conv <pads = [1, 1, 1, 1]> (a, w2, b2)  r1 = Add (r0, a)  r = Relu (r1)
  l0 = Conv (r, w3)  l = LeakyRelu <alpha = 0.2> (l0)
  p0 = GlobalAveragePool (l)  p = Flatten (p0)  z = Gemm <transB = 1> (p, wc, bc)  y = Relu (z)
}"""


def network(text):
    """Inputs of a fixed shape become weights."""
    model = parse(text)
    fixed = [info.name for info in model.graph.input if not info.type.tensor_type.shape.dim[0].dim_param]
    drawn = random_feeds(model)
    return with_weights(model, **{name: drawn[name] / 2 for name in fixed})


@pytest.mark.parametrize("level", ["basic", "extended", "all"])
@pytest.mark.parametrize("provider", ["cpu", "cuda"])
@pytest.mark.parametrize("version", [OLD, NEWEST])
@pytest.mark.parametrize("text", [BERT, LLAMA, CNN], ids=["bert", "llama", "cnn"])
def test_round_trip(text, version, provider, level, release, tmp_path):
    original = network(text)
    feeds = random_feeds(original, seed=1)
    onnx.save(original, source := tmp_path / "original.onnx")
    release(version).place(source, provider, level=level, save_as=(saved := tmp_path / "saved.onnx"))
    fused = onnx.load(saved)
    if level != "basic" and provider == "cpu":
        assert any(node.domain for node in fused.graph.node)
    block_size = next((w.dims[0] for w in fused.graph.initializer if w.name.startswith("reorder")), None)

    def repair(target):
        result = onnxfix.repair(fused, target=target, verify=False, block_size=block_size)
        assert result.ok, [(finding.message, finding.reason) for finding in result.remaining]
        onnx.save(result.model, tmp_path / "repaired.onnx")
        return result.model, tmp_path / "repaired.onnx"

    standard, _ = repair("onnx")
    onnx.checker.check_model(standard, full_check=True)
    assert_same(run(standard, feeds), run(original, feeds))
    _, portable = repair("portable")
    for other in (OLD, NEWEST):
        assert release(other).place(portable, "cuda").stranded == {}
        assert_same(release(other).run(portable, [feeds])[0], run(original, feeds))


@pytest.mark.parametrize("text", [BERT, LLAMA], ids=["bert", "llama"])
def test_the_optimizer_fuses_the_repair_again(text, release, tmp_path):
    def optimized(model):
        onnx.save(model, tmp_path / "plain.onnx")
        release(NEWEST).place(tmp_path / "plain.onnx", "cpu", level="extended", save_as=tmp_path / "fused.onnx")
        return onnx.load(tmp_path / "fused.onnx")

    fused = optimized(network(text))
    assert ops(optimized(onnxfix.repair(fused, target="onnx@17", verify=False).model)) == ops(fused)

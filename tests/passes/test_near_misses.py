"""Models that are one step from a fault of the optimizer or of an empty tensor, and that are healthy."""

import onnx
import pytest

import onnxfix
from onnxfix.legality.example import Example

NORM = """m = ReduceMean<axes = [-1]>(x) c = Sub(x, m) p = Pow(c, two) v = ReduceMean<axes = [-1]>(p)
    e = Add(v, epsilon) s = Sqrt(e) u = Div(c, s) y = Mul(u, gain)"""
# For each: the healthy model, and the edit that gives it the fault.
PAIRS = {
    "classifier with a dynamic batch": (
        "(float[n, 4] x, bool[n] keep) => (y) { r = Relu(x) y = ArgMax<axis = -1>(r) }",
        ("Relu(x)", "Compress<axis = 0>(x, keep)"),
    ),
    "maximum over a dynamic length": (
        "(float[n, 4] x, bool[n] keep) => (y) { r = Relu(x) y = ReduceMax<axes = [0]>(r) }",
        ("Relu(x)", "Compress<axis = 0>(x, keep)"),
    ),
    "normalized detections": (
        "(float[5, 4] all, bool[5] keep) => (y) <float[4] gain> { x = Compress<axis = 0>(all, keep) " + NORM + " }",
        ("Add(v, epsilon)", "Add(epsilon, v)"),
    ),
    "unsigned codes without a zero point": (
        "(uint8[2, 4] x) => (y) { d = DequantizeLinear(x, two) y = Transpose(d) }",
        ("uint8", "int8"),
    ),
    "clipped float32": ("(float[6] x) => (y) <float low> { r = Relu(x) y = Clip(r, low) }", ("float", "double")),
}


def is_healthy(text, path):
    onnx.save(Example(17, text, two=2.0, epsilon=1e-3).model(), path)
    return onnxfix.check(path, target="cpu@1.17").ok


@pytest.mark.parametrize("name", PAIRS)
def test_only_the_faulty_form_is_a_finding(name, tmp_path):
    text, edit = PAIRS[name]
    assert is_healthy(text, tmp_path / "healthy.onnx")
    assert not is_healthy(text.replace(*edit), tmp_path / "faulty.onnx")

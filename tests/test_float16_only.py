"""A target that computes float32 tensors in float16, as an NPU does. tests/toy_package has one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.helpers import assert_same, parse, run, saved, with_weights

RNG = np.random.default_rng(0)
X = RNG.standard_normal((8, 32)).astype(np.float32)
CONSTANTS = {
    "w": RNG.standard_normal((32, 32)) * 80,
    "gain": RNG.standard_normal(32),
    "lowest": np.finfo(np.float32).min,
    "keep": np.arange(32) // 16,
    "two": 2,
    "small": 1e-5,
}
HUGE = "h = MatMul(x, w) o = MatMul(h, w)"
SCALED = {
    "norm": """h = MatMul(x, w) s = Pow(h, two) m = ReduceMean<axes = [1]>(s) e = Add(m, small)
        r = Sqrt(e) y = Div(h, r)""",
    "logarithm": "t = Tanh(x) h = MatMul(t, w) s = Mul(h, h) m = ReduceMean<axes = [1]>(s) y = Log(m)",
    "scores": f"{HUGE} t = Mul(o, small) y = Softmax(t)",
    "residual": f"{HUGE} a = Add(o, h) y = LayerNormalization(a, gain)",
    "mask": "m = Mul(keep, lowest) a = Add(x, m) b = Add(a, m) y = Softmax(b)",
}
REFUSED = {
    "Exp": "h = Mul(x, two) s = Mul(h, h) [culprit] e = Exp(s) m = ReduceMean<axes = [1]>(e) y = Log(m)",
    "MatMul": "h = MatMul(x, w) [culprit] y = MatMul(h, w)",
}
HEALTHY = "s = Mul(x, x) m = ReduceMean<axes = [1]>(s) r = Sqrt(m) y = Div(x, r)"


def model_of(body):
    weights = {name: np.asarray(value, np.float32) for name, value in CONSTANTS.items() if name in body}
    return with_weights(parse(f"g (float[8, 32] x) => (float[8, ?] y) {{ {body} }}"), **weights)


def on_the_npu(model):
    """Each node on its own, with every tensor rounded to float16."""
    values = {"x": X} | {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for node in model.graph.node:
        with np.errstate(over="ignore"):
            feed = {name: values[name].astype(np.float16).astype(np.float32) for name in node.input}
        inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, a.shape) for name, a in feed.items()]
        alone = helper.make_graph([node], "g", inputs, [helper.make_empty_tensor_value_info(node.output[0])])
        feed = {name: np.asarray(array) for name, array in feed.items()}
        (values[node.output[0]],) = run(helper.make_model(alone, opset_imports=model.opset_import, ir_version=8), feed)
    return values["y"]


@pytest.fixture(scope="module")
def repaired(tmp_path_factory):
    folder = tmp_path_factory.mktemp("npu")
    (folder / "in").mkdir()
    for name, body in (SCALED | REFUSED | {"healthy": HEALTHY}).items():
        saved(model_of(body), folder / "in" / f"{name}.onnx")
    call = [sys.executable, "-m", "onnxfix", "batch", "in", "out", "--target", "toy-half", "--jobs", "1"]
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parent / "toy_package")}
    subprocess.run(call, cwd=folder, env=variables, capture_output=True, check=False)

    reports = (json.loads(path.read_text())["report"] for path in (folder / "out" / ".onnxfix").glob("*.json"))
    return {Path(report["source"]).stem: (report, onnx.load(report["output"])) for report in reports}


@pytest.mark.parametrize("name", SCALED)
def test_an_overflow_is_cured_exactly(name, repaired):
    original, (report, model) = model_of(SCALED[name]), repaired[name]
    expected = run(original, {"x": X})
    assert not np.allclose(on_the_npu(original), expected[0], atol=0.1)
    assert report["exit_code"] == 0 and "float16 ends at 65,504" in report["fixed"][0]["message"]
    assert_same(run(model, {"x": X}), expected, 1e-6)
    assert_same([on_the_npu(model)], expected, 5e-3)


@pytest.mark.parametrize("op", REFUSED)
def test_any_other_overflow_is_refused_with_its_node(op, repaired):
    report, _ = repaired[op]
    (finding,) = report["remaining"]
    assert report["exit_code"] == 1 and not report["fixed"]
    assert finding["message"].startswith(f"{op} reaches ") and "culprit" in str(finding)
    assert "the target has no float32" in finding["reason"]


def test_a_pattern_that_does_not_overflow_is_not_widened(repaired):
    report, model = repaired["healthy"]
    assert report["exit_code"] == 0 and model.graph == model_of(HEALTHY).graph

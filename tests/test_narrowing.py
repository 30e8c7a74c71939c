"""`--freeze-value` and `--outputs`, and the refusals that name them."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.helpers import assert_same, ops, parse, refusal, run, saved

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
BY_RATE = """g (float[2, 3] x, int64 sr) => (float[2, 3] y) <int64 wide = {16000}> {
    is_wide = Equal(sr, wide)
    y = If<then_branch = a () => (float[2, 3] t) { t = Relu(x) },
           else_branch = b () => (float[2, 3] e) { e = Neg(x) }>(is_wide)
}"""
DETECTOR = """g (float[n, 3] x, float[n, 3] other) => (int64[2, k] found, float[n, 3] sum) {
    scores = Relu(x) found = NonZero(scores) sum = Add(x, other)
}"""


def names(infos):
    return [info.name for info in infos]


@pytest.mark.parametrize(("rate", "expected"), [(16000, np.maximum(X, 0)), (8000, -X)])
def test_a_frozen_value_settles_a_branch(rate, expected):
    result = onnxfix.repair(parse(BY_RATE), target="cuda-graph", freeze_values={"sr": rate}, prove=False)
    assert result.ok and result.verification.passed
    assert names(result.model.graph.input) == ["x"] and "If" not in ops(result.model)
    assert_same(run(result.model, {"x": X}), [expected])


def test_a_refusal_names_the_value_to_freeze():
    assert "--freeze-value sr=VALUE" in refusal(parse(BY_RATE), "cuda-graph")


@pytest.mark.parametrize(
    ("declared", "typed", "expected"),
    [
        ("float[3]", "k=0.5,1,2", [0.5, 1, 2]),
        ("float[3]", " k = [0.5, 1, 2] ", [0.5, 1, 2]),
        ("float[n]", "k=2", [2]),
        ("float[2, 3]", "k=2", [[2] * 3] * 2),
        ("bool[1]", "k=TRUE", [1]),
        ("int32", "k=-3", -3),
    ],
)
def test_values_as_people_type_them(declared, typed, expected, cli, tmp_path):
    model = parse(f"g (float[2, 3] x, {declared} k) => (float[2, 3] y) {{ f = Cast<to = 1>(k) y = Mul(x, f) }}")
    out = tmp_path / "out.onnx"
    assert cli("repair", saved(model, tmp_path / "in.onnx"), out, "--freeze-value", typed).code == 0
    assert_same(run(out, {"x": X}), [X * np.float32(expected)])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--freeze-value=rate=1", "the model has x, sr"),
        ("--freeze-value=sr=1.5", "int64, which cannot hold 1.5"),
        ("--freeze-value=sr=fast", "cannot hold 'fast'"),
        ("--freeze-value=sr=1,2", "the shape [], and the value [2]"),
        ("--freeze-value=sr", "takes NAME=16000"),
        ("--outputs=is_wid", "Try is_wide"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(option, message, cli, tmp_path):
    ran = cli("repair", saved(parse(BY_RATE), tmp_path / "in.onnx"), tmp_path / "out.onnx", option)
    assert ran.code == 2 and message in ran.err and not (tmp_path / "out.onnx").exists()


def test_test_data_of_the_whole_model_still_fits():
    data = {"x": X, "sr": np.array(8000), "y": -X}
    assert onnxfix.repair(parse(BY_RATE), freeze_values={"sr": 8000}, inputs=data).verification.passed
    with pytest.raises(onnxfix.OnnxfixError, match="another value"):
        onnxfix.repair(parse(BY_RATE), freeze_values={"sr": 16000}, inputs=data)
    data = {"x": X, "other": X, "out:0": np.zeros((2, 0), np.int64), "out:1": 2 * X}
    assert onnxfix.repair(parse(DETECTOR), outputs=["sum"], inputs=data).verification.passed
    assert not onnxfix.repair(parse(DETECTOR), outputs=["sum"], inputs=data | {"out:1": X}).ok


def test_the_outputs_that_a_refusal_names_lift_it(cli, tmp_path):
    flags = refusal(parse(DETECTOR), "tensorrt").rpartition("add ")[2].split()
    assert flags == ["--outputs", "sum", "--outputs", "scores"]
    source, out = saved(parse(DETECTOR), tmp_path / "in.onnx"), tmp_path / "out.onnx"
    assert cli("repair", source, out, "--target", "tensorrt", "--no-prove", *flags).code == 0
    onnx.checker.check_model(out, full_check=True)
    assert_same(run(out, {"x": X, "other": X}), [2 * X, np.maximum(X, 0)])
    assert cli("verify", source, out, *flags).code == 0


def test_only_what_the_outputs_need_is_kept():
    model = parse(DETECTOR.replace("NonZero", "custom.Find"), custom=1)
    result = onnxfix.repair(model, outputs="scores")
    assert result.ok and result.verification.passed
    assert names(result.model.graph.input) == ["x"] and ops(result.model) == {"Relu": 1}


def test_weights_stay_in_a_data_file(cli, tmp_path):
    model = parse("g (float[2, 3] x) => (float[2, 999] z) { y = MatMul(x, w) z = Relu(y) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((3, 999), np.float32), "w"))
    source = saved(model, tmp_path / "in.onnx", save_as_external_data=True)
    assert cli("repair", source, tmp_path / "out.onnx", "--outputs", "y").code == 0
    assert (tmp_path / "out.onnx.data").exists()
    assert_same(run(tmp_path / "out.onnx", {"x": X}), [X @ np.ones((3, 999), np.float32)])

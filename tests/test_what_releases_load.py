import onnx
import pytest

import onnxfix
from onnxfix.runtimes import RunFailure
from tests.helpers import NEWEST, OLD, parse


@pytest.mark.parametrize(
    ("version", "opset", "kind", "layer"),
    [
        (NEWEST, 24, "float", "Swish"),
        (NEWEST, 25, "float", "Swish"),
        (OLD, 14, "int64", "Relu"),
        (OLD, 20, "float16", "MeanVarianceNormalization <axes = [0]>"),
        (OLD, 18, "float16", "Softmax"),
        (OLD, 17, "float16", "MeanVarianceNormalization <axes = [0]>"),
        (OLD, 18, "float16", "MeanVarianceNormalization <axes = [0]>"),
    ],
)
def test_a_function_body_counts_only_where_the_release_can_inline_it(release, tmp_path, version, opset, kind, layer):
    onnx.save(parse(f"g ({kind}[2] x) => ({kind}[2] y) {{ y = {layer} (x) }}", opset), path := tmp_path / "m.onnx")
    if onnxfix.check(path, target=f"cpu@{version}").ok:
        release(version).place(path, "cpu")
    else:
        with pytest.raises(RunFailure, match=r"Could not find an implementation|Type Error"):
            release(version).place(path, "cpu")


def test_an_omitted_input_beyond_the_last_one_counts(release, tmp_path):
    onnx.save(parse('g (float[2] x) => (float[2] y) { y = Relu (x, "") }'), path := tmp_path / "m.onnx")
    with pytest.raises(RunFailure, match="input size 2"):
        release(NEWEST).place(path, "cpu")
    assert not onnxfix.check(path, target=f"cpu@{NEWEST}").ok

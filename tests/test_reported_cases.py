"""Minimal versions of failures that people reported: each is repaired, stays on the GPU and gives the right outputs."""

from typing import NamedTuple

import onnx
import pytest

import onnxfix
from tests.helpers import FIXTURES, NEWEST, OLD, assert_same, load_case, run


class Case(NamedTuple):
    name: str
    options: dict | None = None
    tolerance: float = 5e-4

    def repair(self, target):
        result = onnxfix.repair(
            FIXTURES / "cases" / f"{self.name}.onnx", target=target, verify=False, **self.options or {}
        )
        assert result.ok, [(finding.message, finding.reason) for finding in result.remaining]
        return result


CASES = [
    Case("resize_opset19"),
    Case("pool_deconv_opset22"),
    Case("argmax_opset13"),
    Case("stft"),
    Case("gridsample_volumetric"),
    Case("dynamic_quantized_matmul", {"allow_lossy": True}, tolerance=0.02),
    Case("nchwc_other_block_size", {"block_size": 16}),
    Case("attention_opset24"),
    Case("convinteger_int8_weights"),
    Case("where_bool"),
    Case("cos_double", {"allow_lossy": True}),
    Case("fp16_stale_cast"),
    Case("mixed_operand_types", {"allow_lossy": True}),
    Case("duplicate_node_names"),
    Case("stale_value_info_after_rebatch"),
    Case("mmdeploy_grid_sampler"),
    Case("fp16_layernorm_fusion"),
    Case("matmul_batchnorm_rank3"),
    Case("pad_averagepool_fusion"),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@each_case
@pytest.mark.parametrize("version", [OLD, NEWEST])
def test_in_the_real_release(case, version, release, tmp_path):
    saved = case.repair([f"cpu@{version}", f"cuda@{version}"]).save(tmp_path / "repaired.onnx")
    feeds, expected = load_case(case.name)

    assert release(version).place(saved, "cuda").stranded == {}
    (outputs,) = release(version).run(saved, [feeds])
    assert_same(outputs, expected, case.tolerance)


@each_case
def test_for_the_default_target(case, tmp_path):
    saved = case.repair("portable").save(tmp_path / "repaired.onnx")
    feeds, expected = load_case(case.name)

    assert_same(run(saved, feeds, optimize=True), expected, case.tolerance)
    assert not onnxfix.repair(saved, verify=False, **case.options or {}).changed


@each_case
def test_for_the_standard(case, tmp_path):
    onnx.checker.check_model(case.repair("onnx").save(tmp_path / "repaired.onnx"), full_check=True)

"""onnxfix lives beside whichever onnx and NumPy an export environment has."""

import json
import subprocess
import sys

import numpy as np
import onnx

import onnxfix
from onnxfix import schemas
from onnxfix.graph import Builder
from tests.helpers import parse, saved

NEXT = onnx.defs.onnx_opset_version() + 1
# A process of its own, since schemas cannot be taken back.
WITH_A_NEWER_ONNX = f"""
from onnx import AttributeProto, defs
Schema = defs.OpSchema
defs.register_schema(Schema(
    "Hardmax", "", {NEXT},
    inputs=[Schema.FormalParameter("input", "T")], outputs=[Schema.FormalParameter("output", "T")],
    type_constraints=[("T", ["tensor(float)"], "")],
    attributes=[Schema.Attribute("smallest", Schema.AttrType.INT, required=False)],
))
assert defs.onnx_opset_version() == {NEXT}
from onnxfix.cli import main
main()
"""


def test_an_opset_beyond_the_installed_onnx_names_the_cure(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(schemas, "NEWEST_OPSET", 20)
    path = saved(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", 21, 10), tmp_path / "m.onnx")
    code, _, err = cli("repair", path, tmp_path / "out.onnx")
    assert code == 2 and "imports opset 21" in err and f"onnx {onnx.__version__}" in err and "--upgrade onnx" in err


def test_no_pass_touches_a_node_of_an_opset_that_nobody_knows():
    result = onnxfix.repair(parse("g (float[2, 3] x) => (float[2, 3] y) { y = Hardmax(x) }", 99), verify=False)
    assert not result.changed and "upgrading onnx" in result.remaining[0].reason


def test_an_operator_version_without_a_step_is_a_finding(tmp_path):
    for name, node in (("new", "Hardmax<smallest = 1>"), ("old", "Relu")):
        saved(parse(f"g (float[2, 3] x) => (float[2, 3] y) {{ y = {node}(x) }}", NEXT), tmp_path / f"{name}.onnx")
    command = [sys.executable, "-c", WITH_A_NEWER_ONNX, "check", tmp_path, "-t", "cuda@1.17", "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    new, old = (model["remaining"] for model in json.loads(done.stdout)["models"])
    assert any(f"no step across Hardmax {NEXT}" in (finding["reason"] or "") for finding in new)
    assert old and all(finding["fix"] for finding in old)


def test_integer_constants_have_64_bits_where_numpy_prefers_32(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(np, "asarray", lambda elements: np.array(elements, np.int32))
        assert Builder(17).const([1, 2]).dtype == onnx.TensorProto.INT64

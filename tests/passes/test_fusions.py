"""Each decomposition against ONNX Runtime's own CPU kernel, or against ONNX's reference for standard operators."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from onnxfix.graph import dims
from onnxfix.graph.inference import infer_graph
from tests.helpers import assert_same, repaired, run
from tests.passes.fused_cases import STANDARD, WITH_CPU_KERNELS


def decomposed(case, dynamic=False):
    model = repaired(case.model(dynamic), "onnx@18")
    assert {node.domain for node in model.graph.node} == {""}
    return model


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("case", WITH_CPU_KERNELS, ids=str)
def test_agrees_with_the_kernel(case, dynamic):
    assert_same(run(decomposed(case, dynamic), case.feeds), run(case.model(), case.feeds))


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("case", STANDARD, ids=str)
def test_agrees_with_the_reference(case, dynamic):
    assert_same(run(decomposed(case, dynamic), case.feeds), ReferenceEvaluator(case.model()).run(None, case.feeds))

"""Replaces the custom operators of mmcv, mmdeploy and Caffe2 by standard operators."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, Outputs, all_nodes, inputs, label, op_name
from onnxfix.graph.inference import infer_node
from onnxfix.graph.nodes import detach
from onnxfix.legality import Problem
from onnxfix.passes.selections.efficient_nms import CAVEAT, efficient_nms
from onnxfix.passes.structure import caffe2_fills, openmmlab
from onnxfix.rewrite import Context, Defect, repairs

_Equivalent = tuple[Callable[[Builder, ir.Node], Outputs], int]  # the function that emits it, and its opset


def _erfc(op: Builder, node: ir.Node) -> ir.Value:
    return op.Sub(1.0, op.Erf(*inputs(node, 1)))


_OPENMMLAB: dict[str, _Equivalent] = {
    "GatherTopk": (openmmlab.gather_topk, 18),
    "grid_sampler": (openmmlab.grid_sample, 16),
    "Mark": (openmmlab.mark, 13),
    "MMCVDeformConv2d": (openmmlab.deform_conv, 19),
    "MMCVModulatedDeformConv2d": (openmmlab.deform_conv, 19),
    "MMCVMultiScaleDeformableAttention": (openmmlab.deformable_attention, 18),
    "MMCVRoiAlign": (openmmlab.roi_align, 16),
    "TRTInstanceNormalization": (openmmlab.instance_norm, 13),
}
_VENDORS = {
    f"{domain}::{name}": equivalent for domain in ("mmcv", "mmdeploy") for name, equivalent in _OPENMMLAB.items()
}
_VENDORS |= {"Erfc": (_erfc, 13)} | dict.fromkeys(["EfficientNMS_TRT", "TRT::EfficientNMS_TRT"], (efficient_nms, 18))
_FILLS: dict[str, _Equivalent] = {
    "ConstantFill": (caffe2_fills.constant_fill, 9),
    "GivenTensorFill": (caffe2_fills.given_tensor_fill, 9),
}


@repairs
def standardize_vendor_operators(context: Context) -> Iterator[Defect]:
    """Use the standard operators that compute the same.

    mmcv and mmdeploy export `grid_sampler`, `GatherTopk`, `Mark`, `MMCVRoiAlign`, `MMCVDeformConv2d`,
    `MMCVModulatedDeformConv2d`, `MMCVMultiScaleDeformableAttention` and `TRTInstanceNormalization`, which load only
    with their library. tf2onnx leaves TensorFlow's `Erfc` in a model, and detectors that were exported for TensorRT end
    in its plugin `EfficientNMS_TRT`. An operator that `--custom-op` names stays.
    """
    wanted = {op: equivalent for op, equivalent in _VENDORS.items() if op not in context.target.custom_ops}
    for node, mend in _replaceable(context.editor, wanted):
        error = f"{node.domain}:{node.op_type}(-1) is not a registered function/op"
        problem = Problem("unknown-operator", f"{op_name(node)} needs its vendor's library", error=error)
        yield Defect(problem, label(node), mend, caveat=CAVEAT if _VENDORS[op_name(node)][0] is efficient_nms else None)


@repairs
def standardize_fills(context: Context) -> Iterator[Defect]:
    """Use ConstantOfShape, or a constant.

    PyTorch before 1.1 and Caffe2 export `ConstantFill` and `GivenTensorFill`, which ONNX has dropped.
    """
    for node, mend in _replaceable(context.editor, _FILLS):
        yield Defect(Problem("unknown-operator", f"{node.op_type} has been dropped from ONNX"), label(node), mend)


def _replaceable(
    editor: Editor, equivalents: Mapping[str, _Equivalent]
) -> Iterator[tuple[ir.Node, Callable[[], None]]]:
    if editor.nodes(*equivalents):
        for node in list(all_nodes(editor.model.graph)):
            infer_node(node)  # types downstream of a custom operator are unknown until it is replaced
            if equivalent := equivalents.get(op_name(node)):
                yield node, partial(_replace, editor, node, equivalent)


def _replace(editor: Editor, node: ir.Node, equivalent: _Equivalent) -> None:
    write, opset = equivalent
    op = Builder(opset)
    try:
        editor.replace(node, op.draft(node, write(op, node)))
    finally:
        detach(op.take())

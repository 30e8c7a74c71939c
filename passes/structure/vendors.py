"""OpenMMLab's operators that have a twin in the standard."""

from collections.abc import Callable, Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, all_nodes, inputs, label, op_name, options, rank
from onnxfix.graph.inference import infer_node
from onnxfix.graph.nodes import release
from onnxfix.rewrite import Context, Defect, Stage, Unsupported, repairs
from onnxfix.targets import Problem

_DOMAINS = ("mmcv", "mmdeploy")


@repairs(Stage.TYPES)
def standardize_vendor_operators(context: Context) -> Iterator[Defect]:
    """Use the standard operator that computes the same.

    mmcv and mmdeploy export `grid_sampler`, `MMCVRoiAlign`, `MMCVDeformConv2d`, `MMCVModulatedDeformConv2d` and
    `TRTInstanceNormalization`, which load only with their library.
    """
    if not any(domain in context.model.opset_imports for domain in _DOMAINS):
        return
    for node in list(all_nodes(context.model.graph)):
        infer_node(node)  # nothing is known behind a vendor's operator until it is replaced
        if node.domain in _DOMAINS and node.op_type in _TWINS:
            error = f"{node.domain}:{node.op_type}(-1) is not a registered function/op"
            problem = Problem("unknown-operator", f"{op_name(node)} needs its vendor's library", error=error)
            yield Defect(problem, label(node), partial(_replace, context.editor, node))


def _replace(editor: Editor, node: ir.Node) -> None:
    twin, opset = _TWINS[node.op_type]
    op = Builder(opset)
    try:
        editor.replace(node, op.draft(node, twin(op, node)))
    finally:
        release(op.take())


def _operands(node: ir.Node, required: int, optional: int = 0) -> list[ir.Value]:
    operands = inputs(node, required + optional)
    if None in operands[:required]:
        raise Unsupported(f"it has fewer than {required} inputs")
    return operands


def _grid_sample(op: Builder, node: ir.Node) -> ir.Value:
    """The attributes are PyTorch's enumerations."""
    x, grid = _operands(node, 2)
    given = options(node, interpolation_mode=0, padding_mode=0, align_corners=0)
    if given.interpolation_mode not in range(3) or given.padding_mode not in range(3):
        raise Unsupported("its interpolation or padding mode is unknown")
    modes = ("bilinear", "nearest", "bicubic")
    if (rank(x) or rank(grid) or 4) != 4:
        op.opset, modes = 20, ("linear", "nearest", "cubic")
    padding = ("zeros", "border", "reflection")[given.padding_mode]
    mode = modes[given.interpolation_mode]
    return op.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=given.align_corners)


def _roi_align(op: Builder, node: ir.Node) -> ir.Value:
    """Each box begins with the index of its image."""
    x, boxes = _operands(node, 2)
    given = options(node, aligned=None, mode="avg", output_height=None, output_width=None, sampling_ratio=0,
                    spatial_scale=1.0)  # fmt: skip
    if None in vars(given).values():
        raise Unsupported("it does not state its output size and alignment")
    if given.mode != "avg":
        raise Unsupported("only its average pooling equals the standard's")
    images = op.Cast(op.Gather(boxes, 0, axis=1), to=ir.DataType.INT64)
    coordinates = "half_pixel" if vars(given).pop("aligned") else "output_half_pixel"
    corners = op.Slice(boxes, [1], [5], [1])
    return op.RoiAlign(x, corners, images, coordinate_transformation_mode=coordinates, **vars(given))


def _deform_conv(op: Builder, node: ir.Node) -> ir.Value:
    if "Modulated" in node.op_type:
        x, offset, mask, weight, bias = _operands(node, 4, 1)
    else:
        (x, offset, weight, bias), mask = _operands(node, 3, 1), None
    given = options(node, stride=[1, 1], padding=[0, 0], dilation=[1, 1], groups=1, deform_groups=1, bias=0,
                    im2col_step=0)  # fmt: skip
    match given.padding:  # mmdeploy repeats each axis's padding
        case [height, width] | [height, _, width, _] if given.padding in ([height, width], [height] * 2 + [width] * 2):
            pads = [height, width] * 2
        case _:
            raise Unsupported(f"onnxfix does not know how to read its padding {given.padding}")
    return op.DeformConv(x, weight, offset, bias, mask, strides=given.stride, pads=pads, dilations=given.dilation,
                         group=given.groups, offset_group=given.deform_groups)  # fmt: skip


def _instance_norm(op: Builder, node: ir.Node) -> ir.Value:
    return op.InstanceNormalization(*_operands(node, 3), **vars(options(node, epsilon=1e-5)))


_TWINS: dict[str, tuple[Callable[[Builder, ir.Node], ir.Value], int]] = {
    "grid_sampler": (_grid_sample, 16),
    "MMCVRoiAlign": (_roi_align, 16),
    "MMCVDeformConv2d": (_deform_conv, 19),
    "MMCVModulatedDeformConv2d": (_deform_conv, 19),
    "TRTInstanceNormalization": (_instance_norm, 13),
}

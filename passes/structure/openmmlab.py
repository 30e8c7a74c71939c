"""Standard ONNX equivalents of the custom operators of mmcv and mmdeploy, for `vendor_operators.py`."""

import onnx_ir as ir

from onnxfix.graph import Builder, inputs, need_dim, options, rank
from onnxfix.graph.terms import Term
from onnxfix.rewrite import Unsupported


def grid_sample(op: Builder, node: ir.Node) -> ir.Value:
    """The mode attributes are integers, numbered as in PyTorch."""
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


def roi_align(op: Builder, node: ir.Node) -> ir.Value:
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


def deform_conv(op: Builder, node: ir.Node) -> ir.Value:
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


def instance_norm(op: Builder, node: ir.Node) -> ir.Value:
    return op.InstanceNormalization(*_operands(node, 3), **vars(options(node, epsilon=1e-5)))


def gather_topk(op: Builder, node: ir.Node) -> ir.Value:
    """`x[batch, indices, ...]`: each batch entry picks its own rows."""
    x, indices = (Term(op, value) for value in _operands(node, 2))
    options(node)  # refuses any attribute
    rows = indices.to(ir.DataType.INT64).along(0, x.rank)
    if trailing := x.sizes[indices.rank :]:
        rows = rows.Expand([1] * indices.rank + trailing)
    return x.GatherElements(rows, axis=indices.rank - 1).value


def deformable_attention(op: Builder, node: ir.Node) -> ir.Value:
    """For each query and head, a weighted sum of points that are sampled from every level of a feature pyramid."""
    value, shapes, starts, locations, weights = (Term(op, value) for value in _operands(node, 5))
    options(node, im2col_step=0)
    (batch, _, heads, channels), queries, points = value.sizes, locations.size(1), locations.size(4)
    maps, grids = value.Transpose(perm=[0, 2, 3, 1]), (locations * 2 - 1).Transpose(perm=[3, 0, 2, 1, 4, 5])
    samples = []
    for level in range(need_dim(shapes.value, 0, "spatial shapes")):
        start, height, width = starts.element(level), shapes.element(2 * level), shapes.element(2 * level + 1)
        image = maps.Slice([start], [start + height * width], [3]).Reshape([batch * heads, channels, height, width])
        samples.append(image.GridSample(grids.Gather(level).Reshape([batch * heads, queries, points, 2])))
    weights = weights.Transpose(perm=[0, 2, 1, 3, 4]).Reshape([batch * heads, 1, queries, len(samples) * points])
    summed = (value.emit("Concat", *samples, axis=3) * weights).ReduceSum([3], keepdims=0)
    return summed.Reshape([batch, heads * channels, queries]).Transpose(perm=[0, 2, 1]).value


def mark(op: Builder, node: ir.Node) -> ir.Value:
    """Mark computes nothing. It labels a place where mmdeploy can partition the model."""
    return op.Identity(*_operands(node, 1))


def _operands(node: ir.Node, required: int, optional: int = 0) -> list[ir.Value]:
    operands = inputs(node, required + optional)
    if None in operands[:required]:
        raise Unsupported(f"it has fewer than {required} inputs")
    return operands

"""TensorRT's plugin `EfficientNMS_TRT` in standard operators."""

import math

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, inputs, options
from onnxfix.graph.terms import Term, const, count_to, operands
from onnxfix.graph.values import Array
from onnxfix.rewrite import Unsupported

_INT32 = ir.DataType.INT32
CAVEAT = "the plugin looks at no more than the 2,000 to 5,000 best candidates, by the GPU, and this looks at all"


def efficient_nms(op: Builder, node: ir.Node) -> Outputs:
    """The count, boxes, scores and classes of each image's best detections, padded with zeros."""
    if inputs(node, 3)[2] is not None:
        raise Unsupported("onnxfix does not decode boxes from anchors; decode them before this node")
    given_boxes, given_scores = operands(op, node, 2)
    given = options(
        node,
        score_threshold=0.5,
        iou_threshold=0.5,
        max_output_boxes=100,
        background_class=-1,
        score_activation=0,
        class_agnostic=0,
        box_coding=0,
        plugin_version=None,
        plugin_namespace=None,
    )
    most, (images, count, classes) = given.max_output_boxes, given_scores.sizes
    boxes = (given_boxes if given_boxes.rank == 4 else given_boxes.Unsqueeze([2])).to(ir.DataType.FLOAT)
    if given.box_coding:
        centre, half = boxes.part(0, 2), boxes.part(2, 4) / 2
        boxes = (centre - half).Concat(centre + half, axis=3)
    boxes = boxes.Transpose(perm=[0, 2, 1, 3]).Expand([images, classes, count, 4])
    scores = given_scores.to(ir.DataType.FLOAT).Transpose(perm=[0, 2, 1])
    nothing = scores.like(-np.inf)
    if given.background_class >= 0:
        scores = count_to(op, classes).Equal(given.background_class).Unsqueeze([1]).Where(nothing, scores)

    # Only the boxes of one group suppress each other. The plugin's thresholds are inclusive, and ONNX's are not.
    groups, length = (images, classes * count) if given.class_agnostic else (images * classes, count)
    least = _logit(given.score_threshold) if given.score_activation else given.score_threshold
    limits = [np.array([most]), np.maximum(_just_below(given.iou_threshold), np.float32(0)), _just_below(least)]
    kept = boxes.shaped([groups, length, 4]).NonMaxSuppression(scores.shaped([groups, 1, length]), *limits)
    flat = kept.Gather(const(op, 0), axis=1) * length + kept.Gather(const(op, 2), axis=1)

    is_own = (flat // (classes * count)).Equal(count_to(op, images).Unsqueeze([1]))
    by_image = is_own.Where(scores.Reshape([-1]).Gather(flat), nothing).Concat(nothing.Expand([images, most]), axis=1)
    best, rows = (Term(op, value) for value in op.emit("TopK", [by_image, [most]], {"axis": 1}, outputs=2))
    chosen, is_found = flat.Concat(const(op, np.zeros(most)), axis=0).Gather(rows), best > nothing
    label = chosen // count - chosen // (classes * count) * classes
    results = (
        is_found.to(_INT32).ReduceSum([1]),
        is_found.Unsqueeze([2]).Where(boxes.Reshape([-1, 4]).Gather(chosen), 0.0).to(given_boxes.dtype),
        is_found.Where(best.Sigmoid() if given.score_activation else best, 0.0).to(given_scores.dtype),
        is_found.Where(label, 0).to(_INT32),
    )
    return [term.value for term in results]


def _logit(probability: float) -> float:
    return (
        -math.inf if probability <= 0 else math.inf if probability >= 1 else math.log(probability / (1 - probability))
    )


def _just_below(number: float) -> Array:
    return np.nextafter(np.array([number], np.float32), np.float32(-np.inf))

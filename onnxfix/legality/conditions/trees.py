"""Conditions on the tree ensembles of `ai.onnx.ml`."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute
from onnxfix.graph.values import Array


def skips_logistic_transform(classifier: ir.Node) -> bool:
    """Whether the classifier has one logistic score for two classes, and no negative leaf to show that it is raw."""
    labels = attribute(classifier, "classlabels_int64s") or attribute(classifier, "classlabels_strings", [])
    is_binary = len(labels) == 2 and len(set(attribute(classifier, "class_ids", []))) == 1
    is_logistic = attribute(classifier, "post_transform") == "LOGISTIC" and _numbers(classifier, "base_values").size < 2
    return is_binary and is_logistic and bool((_numbers(classifier, "class_weights") >= 0).all())


def _numbers(node: ir.Node, name: str) -> Array:
    tensor = attribute(node, f"{name}_as_tensor")
    return np.asarray(attribute(node, name, []) if tensor is None else tensor.numpy())

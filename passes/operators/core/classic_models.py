"""The operators of `ai.onnx.ml` that are plain arithmetic on numbers."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, options
from onnxfix.graph.terms import Term, const, operands
from onnxfix.passes.operators.core import decomposes
from onnxfix.rewrite import Unsupported

_FLOAT = ir.DataType.FLOAT
_OPSET = 18
_TRANSFORMS = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}


def _in_domain(names: str) -> list[str]:
    return [f"ai.onnx.ml::{name}" for name in names.split()]


@decomposes(*_in_domain("ArrayFeatureExtractor Binarizer Imputer Normalizer Scaler"))
def prepare_features_by_arithmetic(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Write a step that prepares features with standard operators.

    Few runtimes other than ONNX Runtime have the domain `ai.onnx.ml`.
    """
    op.opset = _OPSET
    x, indices = operands(op, node, 2)
    match node.op_type:
        case "ArrayFeatureExtractor":
            yield (x.Unsqueeze([0]) if x.rank == 1 else x).Gather(indices.Reshape([-1]), axis=-1).value
        case "Binarizer":
            yield (x > options(node, threshold=0.0).threshold).to(x.dtype).value
        case "Imputer":
            kind = "float" if x.dtype.is_floating_point() else "int64"
            missing = attribute(node, f"replaced_value_{kind}", 0)
            is_missing = x.IsNaN() if math.isnan(missing) else x.Equal(missing)
            yield is_missing.Where(x.like(attribute(node, f"imputed_value_{kind}s")), x).value
        case "Normalizer":
            x = x.to(_FLOAT)
            norm = x.emit({"MAX": "ReduceMax"}.get(name := options(node, norm="MAX").norm, f"Reduce{name}"), x, [-1])
            yield (x / norm.Equal(0).Where(1, norm)).value
        case "Scaler":
            given = options(node, offset=[0.0], scale=[1.0])
            yield ((x.widened() - given.offset) * given.scale).to(_FLOAT).value


@decomposes(*_in_domain("LinearRegressor LinearClassifier"))
def linear_model_by_matmul(op: Builder, node: ir.Node) -> Outputs:
    """Write a linear model as a MatMul, and a classifier's choice as an ArgMax.

    A classifier needs integer labels, and a row of coefficients for each.
    """
    op.opset = _OPSET
    (x,) = operands(op, node, 1)
    labels, transform = attribute(node, "classlabels_ints", []), attribute(node, "post_transform", "NONE")
    is_regressor = node.op_type == "LinearRegressor"
    count = attribute(node, "targets", 1) if is_regressor else len(labels)
    intercepts = attribute(node, "intercepts") or [0.0] * count
    if transform not in _TRANSFORMS or len(intercepts) != count or count < (1 if is_regressor else 2):
        raise Unsupported("it has labels of text, one score for two classes, or an unusual post_transform")
    rows: Term = x.to(_FLOAT).Unsqueeze([0]) if x.rank == 1 else x.to(_FLOAT)
    raw = rows.MatMul(rows.like(np.reshape(attribute(node, "coefficients"), (count, -1)).T)) + intercepts
    scores = raw.emit(_TRANSFORMS[transform], raw).value
    return scores if is_regressor else [const(op, labels).Gather(raw.ArgMax(axis=1, keepdims=0)).value, scores]

"""The CPU provider's quirks in the regressors and classifiers of `ai.onnx.ml`."""

import onnx_ir as ir

from onnxfix.graph import attribute
from onnxfix.legality.conditions.trees import skips_logistic_transform
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.releases import releases

_REGRESSORS = ("LinearRegressor", "SVMRegressor", "TreeEnsemble", "TreeEnsembleRegressor")
_LOGISTIC = ("LOGISTIC", 2)  # TreeEnsemble numbers its transforms


def _has_one_logistic_target(node: ir.Node) -> bool:
    targets = attribute(node, "n_targets", attribute(node, "targets", 1))
    return attribute(node, "post_transform") in _LOGISTIC and targets == 1 and not attribute(node, "one_class")


QUIRKS = [
    Quirk(
        " ".join(f"ai.onnx.ml::{op}" for op in _REGRESSORS),
        "a regressor with one target ignores its logistic post_transform",
        Effect.WRONG,
        releases("cpu"),
        _has_one_logistic_target,
        example=Example(
            13,
            """(float[1, 2] x) => (float[1, 1] y) { y = ai.onnx.ml.LinearRegressor
            <coefficients = [1.0, -1.0], intercepts = [0.0], post_transform = "LOGISTIC">(x) }""",
            x=3,
            y=0.5,
        ),
    ),
    Quirk(
        "ai.onnx.ml::TreeEnsembleClassifier",
        "a binary classifier without a negative leaf ignores its logistic post_transform",
        Effect.WRONG,
        releases("cpu", last="1.25"),
        skips_logistic_transform,
        example=Example(
            13,
            """(float[1, 1] x) => (float[1, 2] y) { label, y = ai.onnx.ml.TreeEnsembleClassifier
            <class_ids = [0], class_nodeids = [0], class_treeids = [0], class_weights = [0.0],
             classlabels_int64s = [0, 1], nodes_falsenodeids = [0], nodes_featureids = [0], nodes_modes = ["LEAF"],
             nodes_nodeids = [0], nodes_treeids = [0], nodes_truenodeids = [0], nodes_values = [0.0],
             post_transform = "LOGISTIC">(x) }""",
            y=0.5,
        ),
    ),
]

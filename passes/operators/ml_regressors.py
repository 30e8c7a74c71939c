"""Rewrites for the models of `ai.onnx.ml` whose `post_transform` the kernel ignores."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute
from onnxfix.legality.conditions.trees import skips_logistic_transform
from onnxfix.rewrite import rewrites


@rewrites(
    "ai.onnx.ml::LinearRegressor",
    "ai.onnx.ml::SVMRegressor",
    "ai.onnx.ml::TreeEnsemble",
    "ai.onnx.ml::TreeEnsembleRegressor",
    only_for="quirk",
)
def separate_logistic_transform(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Apply the regressor's logistic `post_transform` with a Sigmoid.

    ONNX Runtime returns the raw score if the regressor predicts only one value.
    """
    if attribute(node, "post_transform") in ("LOGISTIC", 2):
        (score,) = op.like(node, post_transform=None)
        yield op.Sigmoid(score)


@rewrites("ai.onnx.ml::TreeEnsembleClassifier", only_for="quirk")
def separate_logistic_scores(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Compute the two classes' probabilities from the raw score with a Sigmoid.

    If no leaf is negative, old releases take the score of a binary classifier for a probability, and skip its logistic
    `post_transform`.
    """
    if skips_logistic_transform(node):
        labels, scores = op.like(node, post_transform=None)
        yield labels, op.Sigmoid(op.Mul(op.Gather(scores, [1], axis=1), [-1.0, 1.0]))

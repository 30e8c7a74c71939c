"""Measures how sensitive a model's outputs are to rounding errors, by perturbing its inputs and weights."""

import contextlib
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import all_graphs
from onnxfix.graph.nodes import SMALL
from onnxfix.graph.values import Array
from onnxfix.runtimes import RunFailure
from onnxfix.verification.compare.arrays import difference, jitter
from onnxfix.verification.reference.outputs import Reference

FACTOR = 4  # a right result may differ by this many times the noise that was measured
FLOAT16 = 1e-3  # as a share for `estimates`: one unit in the last place of a float16
_FEWEST_TRIALS, _MOST_TRIALS = 2, 6  # one trial flips a near tie about half of the time


class Noise:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._trials: dict[tuple[float, int], Array] = {}

    def estimates(self, share: float) -> Iterator[Array]:
        """After each trial, the largest change so far for each feed and output. `share` is as for `jitter`."""
        reference = self._reference
        worst = np.zeros((len(reference.outputs), len(reference.profiles)))
        for trial in range(_MOST_TRIALS if reference.model and reference.oracle else 0):
            if (share, trial) not in self._trials:
                self._trials[share, trial] = self._movement(share, trial)
            worst = np.maximum(worst, self._trials[share, trial])
            if trial + 1 >= _FEWEST_TRIALS:
                yield np.maximum(worst, worst[: len(reference.ordinary)].max(axis=0))

    def _movement(self, share: float, seed: int) -> Array:
        reference, rng = self._reference, np.random.default_rng(seed)
        assert reference.model and reference.oracle
        feeds = [{name: jitter(item, rng, share) for name, item in feed.items()} for feed in reference.feeds]
        moved, copy = np.zeros((len(feeds), len(reference.profiles))), reference.model.fresh_model()
        _jitter_weights(copy.graph, share, seed)
        with contextlib.suppress(RunFailure), reference.model.temporary(copy) as path:
            for row, run, expected in zip(moved, reference.oracle.run(path, feeds), reference.outputs, strict=True):
                if isinstance(run, list):
                    outputs = zip(run, expected, reference.profiles, strict=True)
                    row[:] = [difference(got, want, 0, profile).error for got, want, profile in outputs]
        return moved


def _jitter_weights(graph: ir.Graph, share: float, seed: int) -> None:
    def jittered(tensor: ir.TensorProtocol, index: int) -> ir.TensorProtocol:
        return ir.Tensor(jitter(tensor.numpy(), np.random.default_rng([seed, index]), share))

    weights = (value for scope in all_graphs(graph) for value in scope.initializers.values())
    for index, value in enumerate(weights):
        if (tensor := value.const_value) is not None and tensor.size > SMALL and tensor.dtype.is_floating_point():
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.LazyTensor(partial(jittered, tensor, index), tensor.dtype, shape)

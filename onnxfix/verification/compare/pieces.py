"""Checks small pieces of the result on tensors captured from the reference, so that errors cannot accumulate."""

import contextlib
import pickle
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnxfix.graph import is_used, stored_tensor
from onnxfix.graph.extraction import extract, needed_nodes
from onnxfix.runtimes import Runner, outputs_of
from onnxfix.runtimes.runner import Feed
from onnxfix.verification import changes
from onnxfix.verification.compare import noise
from onnxfix.verification.compare.arrays import difference, jitter
from onnxfix.verification.compare.tolerance import COARSE, Tolerance, leeway_of
from onnxfix.verification.locate import reproducers
from onnxfix.verification.model_under_test import CAPTURED, ModelUnderTest, computed_at_run_time, is_random
from onnxfix.verification.narrow_types import is_numpy_type
from onnxfix.verification.reference.outputs import Reference

_MOST_EXCUSED = 100  # times the tolerance, however sensitive a tensor is
# These operators quantize to 8 bits internally, so a float replacement may differ by the effect of that rounding.
_QUANTIZING_INSIDE = ("DynamicQuantizeLSTM", "QAttention")

Allowance = Callable[[list[ir.Node], list[ir.Node]], Tolerance]  # for these nodes of the original and the result
_Expectation = tuple[Feed, list[Any], list[float]]


@dataclass(frozen=True)
class Culprit:
    tensor: str
    detail: str
    feed: Feed


class Pieces:
    """Two models, cut apart at tensors that both have. All the pieces of one model run in one session."""

    def __init__(
        self, reference: Reference, models: tuple[ModelUnderTest, ModelUnderTest], nodes: Collection[ir.Node]
    ) -> None:
        """The oracle runs the first model. The pieces are those of the second that hold one of these `nodes`."""
        self._reference, self._models, self._nodes = reference, models, nodes
        self._inputs: dict[str, str] = {}  # a tensor's name -> the input that replaces it in the pieces
        self._stored: dict[int, Path] = {}
        before, after = (model.model.graph for model in models)
        self._values = [{value.name: value for node in graph for value in node.outputs} for graph in (before, after)]
        # A runtime folds constants, so a model that is compared with itself is not cut at one.
        places = computed_at_run_time(before) if before is after else self._values[0].values()
        self._cuts = {
            value.name: value.type
            for value in places
            if value.name and value.name in self._values[1] and stored_tensor(value) is None
            if isinstance(value.type, ir.TensorType) and is_numpy_type(value.type.dtype)
        }
        self._dequantized = _rounded_inside(before) - _rounded_inside(after)
        affected = changes.downstream(after, nodes, self._is_cut)
        self.tensors = [value.name or "" for value in affected if self._is_cut(value) and is_used(value)]
        self._cover_outputs = all(self._is_cut(value) for value in affected if value.is_graph_output())

    @classmethod
    def of_rewrites(cls, reference: Reference, result: ModelUnderTest) -> Self:
        assert reference.model
        changed = changes.changed_nodes(result.model.graph, reference.model.model.graph)
        return cls(reference, (reference.model, result), changed)

    @classmethod
    def of_every_node(cls, reference: Reference, result: ModelUnderTest) -> Self:
        """One piece for each node, for a runner whose kernels differ from the oracle's."""
        return cls(reference, (result, result), [node for node in result.model.graph if not is_random(node)])

    def account_for(self, outputs: set[int]) -> bool:
        """Whether these outputs can differ only by way of the pieces."""
        graph = self._models[1].model.graph
        reached = set(changes.downstream(graph, self._nodes))
        return self._cover_outputs and all(graph.outputs[position] in reached for position in outputs)

    def culprits(self, feed: int, runner: Runner, allowed: Allowance) -> Iterator[Culprit]:
        """The tensors that differ beyond their own nodes' tolerance, and beyond their sensitivity to rounding.

        Raises `RunFailure` if the pieces do not run.
        """
        if not self.tensors:
            return
        local_feed, expected, sensitivities = self._expectation(feed)
        actual = outputs_of(runner.run(self._paths[1], [local_feed])[0]) or []
        for name, got, want, sensitivity in zip(self.tensors, actual, expected, sensitivities, strict=True):
            before, after = (needed_nodes([values[name]], self._is_cut) for values in self._values)
            tolerance = allowed(before, after)
            leeway = leeway_of(self._values[0][name], is_strict=self._reference.is_strict(feed, runner))
            if not tolerance.accepts(got, want, leeway):
                found = difference(got, want, leeway)
                excused = noise.FACTOR * min(sensitivity, _MOST_EXCUSED * tolerance.share)
                if tolerance.is_users or found.error > excused:
                    yield Culprit(name, found.detail, local_feed)

    def reproducer(self, culprit: Culprit) -> dict[str, bytes]:
        """The files of a reproducer: the piece of each model, and the inputs for `onnxfix verify`."""
        original, repaired = (self._cut(model, [culprit.tensor]) for model in self._models)
        return reproducers.files({"original": original, "repaired": repaired}, culprit.feed)

    def _is_cut(self, value: ir.Value) -> bool:
        return value.name in self._cuts

    @cached_property
    def _paths(self) -> list[Path]:
        paths = {model: model.write(self._cut(model, self.tensors)) for model in dict.fromkeys(self._models)}
        return [paths[model] for model in self._models]

    def _expectation(self, feed: int) -> _Expectation:
        """The oracle's run of the pieces. It is cached on disk, since the tensors can take gigabytes per feed."""
        if feed in self._stored:
            with self._stored[feed].open("rb") as source:
                stored: _Expectation = pickle.load(source)
            return stored
        made, path = self._run_oracle(feed), self._paths[0].with_suffix(f".{feed}.pickle")
        with contextlib.suppress(OSError), path.open("wb") as sink:  # on a full disk, it is made again
            pickle.dump(made, sink, pickle.HIGHEST_PROTOCOL)
            sink.flush()
            self._stored[feed] = path
        return made

    def _run_oracle(self, index: int) -> _Expectation:
        """The pieces' inputs for one of the reference's feeds, their outputs, and how far rounding moves each."""
        oracle, feed, path = self._reference.oracle, self._reference.feeds[index], self._paths[0]
        assert oracle
        captured = self._models[0].capture(oracle, sorted(self._inputs), feed)
        local_feed = {**feed, **{given: captured[name] for name, given in self._inputs.items()}}
        expected, rng = outputs_of(oracle.run(path, [local_feed])[0]) or [], np.random.default_rng(0)
        shares = [COARSE if name in self._dequantized else 0 for name in self.tensors]
        moved = {}
        for share in set(shares):  # one run at a time, since its tensors can take gigabytes
            # A quantizer rounds whole numbers as it does any others.
            shaken = {name: jitter(array, rng, share, keeps_whole=not share) for name, array in local_feed.items()}
            (noisy,) = oracle.run(path, [shaken])
            pairs = zip(noisy if isinstance(noisy, list) else expected, expected, strict=True)
            moved[share] = [difference(got, want).error for got, want in pairs]
        return local_feed, expected, [moved[share][position] for position, share in enumerate(shares)]

    def _cut(self, source: ModelUnderTest, tensors: list[str]) -> ir.Model:
        model = source.fresh_model()
        values = {value.name: value for node in model.graph for value in node.outputs}
        for name, kind in self._cuts.items():
            values[name].type = values[name].type or kind

        def input_name(value: ir.Value) -> str | None:
            name = value.name or ""
            return self._inputs.setdefault(name, f"{name}{CAPTURED}") if self._is_cut(value) else None

        extract(model, [values[name] for name in tensors], input_name)
        return model


def _rounded_inside(graph: ir.Graph) -> set[str | None]:
    return {value.name for node in graph if node.op_type in _QUANTIZING_INSIDE for value in node.outputs}

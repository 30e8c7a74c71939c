"""What is known of a runtime that has no table of kernels: from a profile, or from trying nodes in it right now."""

import abc
import enum
import math
from typing import TYPE_CHECKING, NamedTuple

from onnxfix.legality.kinds import UNSUPPORTED
from onnxfix.legality.problems import Effect, Problem
from onnxfix.runtimes import Release, Trait
from onnxfix.runtimes.registry import releases_with

if TYPE_CHECKING:
    import onnx_ir as ir


class Feature(enum.StrEnum):
    """What a runtime may lack, whatever the operators. The name of an element type counts as a feature too."""

    DYNAMIC_SIZES = "dynamic-sizes"
    EXTERNAL_DATA = "external-data"
    LOCAL_FUNCTIONS = "local-functions"
    CONSTANT_FOLDING = "constant-folding"
    FLOAT32_PRECISION = "float32-precision"
    IF, LOOP, SCAN = "If", "Loop", "Scan"


class Header(NamedTuple):
    """The versions that a runtime loads."""

    oldest_opset: int
    newest_opset: int
    newest_ir: int


class Answer(NamedTuple):
    effect: Effect | None = None  # None if the node works. A hint if only the axes of size 1 in its result are wrong.
    error: str = ""  # in the runtime's own words
    cause: str = ""  # the traits of the node that a profile blames


WORKS = Answer()
_VERBS = {Effect.STRANDED: "leaves {} on the CPU", Effect.WRONG: "computes {} wrongly", Effect.FAILS: "refuses {}"}
_VERBS |= {Effect.HINT: "gives {} other axes of size 1"}
_CONTROL_FLOW = (Feature.IF, Feature.LOOP, Feature.SCAN)


class Knowledge(abc.ABC):
    release: Release
    is_live = False  # whether the runtime itself answers
    patience = math.inf  # seconds after which a run of a few nodes has hung

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The runtime's name, for a sentence."""

    @property
    @abc.abstractmethod
    def header(self) -> Header: ...

    @abc.abstractmethod
    def has(self, feature: str) -> bool: ...

    @abc.abstractmethod
    def answer(self, node: "ir.Node", opset: int) -> Answer:
        """What the runtime does with this node alone, in a model of that opset."""

    def catch_up(self, *, is_stuck: bool = False) -> bool:
        """Settle the questions that were put off. Returns whether an answer has changed.

        `is_stuck` says that the answers so far leave a node without a repair.
        """
        return False

    @property
    def notes(self) -> list[str]:
        return []

    def lack(self, message: str) -> Problem:
        """A problem of the whole model. The message follows the runtime's name."""
        return Problem(UNSUPPORTED, f"{self.name} {message}", releases=frozenset([self.release]))

    def problem(self, node: "ir.Node", opset: int) -> Problem | None:
        from onnxfix.graph import op_name, subgraphs, type_name
        from onnxfix.graph.provenance import Provenance, provenance
        from onnxfix.legality.kernels import distinct_types
        from onnxfix.legality.validity import damage, signature_of, violation

        op, is_draft = op_name(node), node.graph is None
        if op in _CONTROL_FLOW and not self.has(op):
            return self.lack(f"has no {op}")
        if op == "Constant" or not self.header.oldest_opset <= opset <= self.header.newest_opset:
            return None
        # The nodes in a subgraph are judged by themselves. Only once they are all legal can their owner be tried.
        inner = (one for graph in subgraphs(node) for one in graph)
        if subgraphs(node) and (is_draft or not self.is_live or any(self.problem(one, opset) for one in inner)):
            return None
        if is_draft and (op == "Identity" or all(provenance(y) == Provenance.CONSTANT for y in node.outputs)):
            return None  # it will be removed, or folded
        if not is_draft and self.release in releases_with(Trait.FUSES_QUANTIZERS) and _is_in_qdq_group(node):
            return None
        if violation(node, opset) or damage(node) or (answer := self.answer(node, opset)).effect is None:
            return None
        if answer.effect == Effect.HINT and (is_draft or all(one.op_type == "Reshape" for one in node.successors())):
            return None
        subject = f"{op} on {distinct_types(signature_of(node, opset))}" + f" with {answer.cause}" * bool(answer.cause)
        # To trade a refusal for wrong numbers is no repair.
        effect = Effect.FAILS if is_draft and answer.effect == Effect.WRONG else answer.effect
        # Casts to and from a type that the runtime lacks cancel, once the nodes on both sides have been rewritten.
        may_cancel = op == "Cast" and not all(self.has(type_name(v) or "") for v in _inner_ends(node))
        message = f"{self.name} {_VERBS[answer.effect].format(subject)}"
        return Problem(UNSUPPORTED, message, effect, frozenset([self.release]), answer.error, is_regional=may_cancel)


def _is_in_qdq_group(node: "ir.Node") -> bool:
    """Whether it is half of a pair of quantizers, or dequantizes a quantized node's weight."""
    if node.op_type == "QuantizeLinear":
        return {reader.op_type for reader in node.successors()} == {"DequantizeLinear"}
    if node.op_type != "DequantizeLinear":
        return False
    beside = (source for reader in node.successors() for source in reader.predecessors())
    return any(source.op_type == "QuantizeLinear" for one in (node, *beside) for source in one.predecessors())


def _inner_ends(cast: "ir.Node") -> list["ir.Value"]:
    """The Cast's input and output, unless they are the model's own."""
    from onnxfix.graph.nodes import replaced

    (source,), (result,) = cast.inputs, cast.outputs
    return [*([source] if source and source.producer() else []), *[result] * (not replaced(result).is_graph_output())]

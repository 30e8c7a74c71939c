"""Finds the best way to write one node for a target at one opset. Rewrites chain; nothing touches the model."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from onnxfix.errors import Unsupported, internal, trace
from onnxfix.graph import Builder, Draft, Editor, doubts, op_name, rank, schemas, subgraphs, type_name
from onnxfix.graph.nodes import label, release
from onnxfix.rewrite.catalog import Catalog
from onnxfix.rewrite.rules import ANY_OP, Context, Pass
from onnxfix.targets import Effect, Problem, Runtime, legality, validity
from onnxfix.targets.observed import OBSERVED
from onnxfix.targets.problems import worst_effects

_LONGEST_CHAIN = 6
_NO_OFFER = "no exact rewrite exists"

Trail = tuple[tuple[str, str], ...]  # the (pass, operator) pairs that led to a node


@dataclass
class Outcome:
    """A node as it stays, or the draft that replaces it together with the outcomes of the draft's own nodes."""

    node: ir.Node
    problems: list[Problem] = field(default_factory=list)
    misfit: str | None = None  # why the node cannot be written at this opset at all
    refusal: str | None = None  # why no pass improved on it
    draft: Draft | None = None
    author: Pass | None = None  # None for an opset step
    parts: list["Outcome"] = field(default_factory=list)

    def walk(self) -> Iterator["Outcome"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    @property
    def leaves(self) -> list["Outcome"]:
        return [outcome for outcome in self.walk() if outcome.draft is None]

    @cached_property
    def faults(self) -> dict[Runtime, Effect]:
        """The worst effect that remains on each runtime."""
        return worst_effects(problem for leaf in self.leaves for problem in leaf.problems)

    @cached_property
    def stuck(self) -> str | None:
        return next((leaf.misfit for leaf in self.leaves if leaf.misfit), None)

    @cached_property
    def loss(self) -> str | None:
        return next((outcome.draft.loss for outcome in self.walk() if outcome.draft and outcome.draft.loss), None)

    @property
    def caveat(self) -> str | None:
        caveats = (outcome.draft.caveat for outcome in self.walk() if outcome.draft and outcome.draft.caveat)
        return "; ".join(dict.fromkeys(caveats)) or None

    @cached_property
    def growth(self) -> int:
        """The nodes that it adds. A way around one fault is not worth moving the whole model to another opset."""
        if self.author and self.author.only_for:
            return 0
        return max(0, sum(op_name(leaf.node) not in ("Identity", "Constant") for leaf in self.leaves) - 1)

    @property
    def authors(self) -> list[Pass]:
        return list({outcome.author.name: outcome.author for outcome in self.walk() if outcome.author}.values())

    @property
    def is_perfect(self) -> bool:
        return not (self.stuck or self.faults or self.loss)

    @property
    def merely_delegates(self) -> bool:
        """Whether a pass for this operator only handed it on to a general pass, which may well do alone."""
        same = (part for part in self.walk() if op_name(part.node) == op_name(self.node))
        is_general = [ANY_OP in part.author.ops for part in same if part.author]
        return any(is_general) and not is_general[0]

    @property
    def shortcomings(self) -> tuple[bool, int, bool]:
        """The less the better, compared in this order."""
        return bool(self.stuck), sum(self.faults.values()), bool(self.loss)

    def improves_on(self, other: "Outcome") -> bool:
        if self.stuck or other.stuck:
            return not self.stuck
        harms = any(effect > other.faults.get(runtime, Effect.HINT) for runtime, effect in self.faults.items())
        return not harms and self.faults != other.faults

    def commit(self, editor: Editor, opset: int) -> None:
        if self.draft is None:
            if not self.node.domain:
                self.node.version = opset
            return
        editor.replace(self.node, self.draft)
        for part in self.parts:
            part.commit(editor, opset)


class Legalizer:
    def __init__(self, context: Context, catalog: Catalog, opset: int) -> None:
        self._catalog, self._target, self._options, self._opset = catalog, context.target, context.options, opset
        self._drafted: list[ir.Node] = []

    def settle_all(self, nodes: Iterable[ir.Node], trail: Trail = ()) -> Iterator[Outcome]:
        """An outcome for each node, and for the nodes in the subgraphs of those that stay."""
        for node in nodes:
            outcome = self.settle(node, trail)
            yield outcome
            if outcome.draft is None:
                for graph in subgraphs(node):
                    yield from self.settle_all(graph, trail)

    def settle(self, node: ir.Node, trail: Trail = ()) -> Outcome:
        plain = best = self._carried(node, trail)
        if plain.is_perfect or len(trail) >= _LONGEST_CHAIN or not self._catalog.steps.understand(node):
            return plain
        op, reasons = op_name(node), []
        for rewrite in self._passes_for(plain):
            if (rewrite.name, op) in trail:
                continue
            try:
                candidate = self._rewritten(rewrite, node, (*trail, (rewrite.name, op)))
                if not candidate.improves_on(plain):
                    raise Unsupported(f"its rewrite would not help: {_obstacle(candidate)}")
            except Unsupported as refusal:
                if self._options.debug:
                    trace(f"{rewrite.name} declined {op} {label(node)}: {refusal}")
                if not (ANY_OP in rewrite.ops or rewrite.only_for == OBSERVED) or refusal.__cause__:
                    reasons.append(str(refusal))
                continue
            if (candidate.shortcomings, candidate.merely_delegates) < (best.shortcomings, best.merely_delegates):
                best = candidate
            if best.is_perfect and not best.merely_delegates:
                break
        if best is plain and reasons:
            plain.refusal = next((reason for reason in reasons if reason != _NO_OFFER), _NO_OFFER)
        return best

    def close(self) -> None:
        """Let go of every draft that was not committed."""
        release(node for node in self._drafted if node.graph is None)
        self._drafted.clear()

    def _passes_for(self, plain: Outcome) -> list[Pass]:
        """Nobody knows the cause of a fault that was only observed, so in the end every pass has a turn."""
        problems = [problem for leaf in plain.leaves for problem in leaf.problems]
        kinds, passes = {None, *(problem.kind for problem in problems)}, self._catalog.for_op(op_name(plain.node))
        others = passes if any(problem.is_observed for problem in problems) else []
        return [one for one in passes if one.only_for in kinds] + [one for one in others if one.only_for not in kinds]

    def _carried(self, node: ir.Node, trail: Trail) -> Outcome:
        """The node at the model's opset, by opset steps alone."""
        try:
            draft = self._step(node, self._opset)
        except Unsupported as refusal:
            return Outcome(node, misfit=str(refusal))
        if draft is None:
            return self._judged(node)
        parts = [self._carried(n, trail) if n.op_type == node.op_type else self.settle(n, trail) for n in draft.nodes]
        return Outcome(node, draft=draft, parts=parts)

    def _judged(self, node: ir.Node) -> Outcome:
        found = [
            problem.within(self._target.runtimes) for problem in legality.problems(node, self._opset, self._target)
        ]
        outcome = Outcome(node, [problem for problem in found if problem.runtimes and not problem.is_regional])
        op, written_for = op_name(node), node.version or self._opset
        was_valid = node.graph is None or not validity.violation(node, written_for)
        if not node.domain and written_for != self._opset:
            if schemas.standard_schema(op, written_for) and not schemas.standard_schema(op, self._opset):
                outcome.misfit = f"{op} is deprecated at opset {self._opset}"
            elif was_valid and (reason := validity.violation(node, self._opset)):
                outcome.misfit = f"{op} {reason}"
        elif node.graph is None and (reason := validity.violation(node, self._opset)):
            outcome.misfit = f"{op} {reason}"
        return outcome

    def _rewritten(self, rewrite: Pass, node: ir.Node, trail: Trail) -> Outcome:
        """The best that one pass offers, once the node is spelled as that pass reads it."""
        if rewrite.opset and (draft := self._step(node, rewrite.opset)):
            parts = [
                self._rewritten(rewrite, n, trail) if n.op_type == node.op_type else self.settle(n, trail)
                for n in draft.nodes
            ]
            return Outcome(node, draft=draft, parts=parts)
        if reason := validity.obstacle_to_passes(node):
            raise Unsupported(f"it {reason}")
        offers = []
        for draft in self._drafts(rewrite, node):
            offer = Outcome(node, draft=draft, author=rewrite, parts=list(self.settle_all(draft.nodes, trail)))
            offers.append(offer)
            if offer.is_perfect:
                break
        if not offers:
            raise Unsupported(_NO_OFFER)
        return min(offers, key=lambda offer: offer.shortcomings)

    def _drafts(self, rewrite: Pass, node: ir.Node) -> Iterator[Draft]:
        op = Builder(rewrite.opset or (self._opset if node.domain else node.version or self._opset))
        try:
            for draft in self._offered(rewrite, op, node):
                self._drafted += draft.nodes
                if flaw := _flaw(node, draft):
                    raise Unsupported(f"the replacement by {rewrite.name} {flaw}")
                if self._options.allow_lossy or not draft.loss:
                    yield draft
        finally:
            release(op.take())

    def _offered(self, rewrite: Pass, op: Builder, node: ir.Node) -> Iterator[Draft]:
        with self._contained(rewrite.name):
            results = rewrite.rewrite(op, node)
            for outputs in results if isinstance(results, Iterator) else [results]:
                yield op.draft(node, outputs)

    @contextlib.contextmanager
    def _contained(self, name: str) -> Iterator[None]:
        """A bug in one pass costs the repair of one node, and the report says whose bug it is."""
        try:
            yield
        except Exception as error:
            if self._options.debug or isinstance(error, Unsupported | MemoryError):
                raise
            is_users = name in self._catalog.users
            raise Unsupported(f"the pass {name} raised {error!r}" if is_users else internal(name, error)) from error

    def _step(self, node: ir.Node, opset: int) -> Draft | None:
        op, written_for = op_name(node), node.version or opset
        crosses = not node.domain and schemas.since(op, written_for) != schemas.since(op, opset)
        if crosses and (reason := validity.damage(node)):  # a step would ignore what it does not expect
            raise Unsupported(f"{op} {reason}")
        if written_for == opset or node.domain:
            return None
        with self._contained("an opset step"):
            draft = self._catalog.steps.carry(node, opset)
        if draft:
            self._drafted += draft.nodes
        return draft


def _flaw(node: ir.Node, draft: Draft) -> str | None:
    """Why a draft cannot stand for a node, whatever the target."""
    if any(value in node.outputs for new in draft.nodes for value in new.inputs):
        return "reads the node's own output"
    if any(doubts.asks_for_size(new, doubts.MISINFERRED) for new in draft.nodes):
        return "needs a size that ONNX Runtime infers wrongly, behind a Resize, an STFT or a pool with ceil_mode"
    for old, new in zip(node.outputs, draft.outputs, strict=True):
        if new is not None and (was := type_name(old)) and type_name(new) not in (None, was):
            return f"gives {type_name(new)} for {was}"
        if None not in (rank(old), rank(new)) and rank(old) != rank(new):
            return f"gives rank {rank(new)} for rank {rank(old)}"
    return None


def _obstacle(outcome: Outcome) -> str:
    return outcome.stuck or next((p.message for leaf in outcome.leaves for p in leaf.problems), "nothing changes")

"""Finds the best way to write one node for a target at one opset.

The nodes of a replacement are rewritten in turn, if they need it. All of this is drafted beside the model, which
changes only when an outcome is committed.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.errors import Unsupported, internal, trace, users_pass_raised
from onnxfix.graph import Builder, Draft, op_name, rank, stored_tensor, subgraphs, type_name, unreliable_sizes, wants
from onnxfix.graph.limits import Limit
from onnxfix.graph.nodes import attribute_key, detach, label
from onnxfix.graph.values import value_key
from onnxfix.legality import check, validity
from onnxfix.legality.kinds import NO_KERNEL, OBSERVED, UNSUPPORTED
from onnxfix.rewrite import cost
from onnxfix.rewrite.catalog import Catalog
from onnxfix.rewrite.cost import Cost
from onnxfix.rewrite.outcome import Outcome
from onnxfix.rewrite.pass_forms import ANY_OP, Context, Pass

_LONGEST_CHAIN = 6
_MOST_RESPELLINGS = 2  # of one operator, in one chain
_NO_OFFER = "no exact rewrite exists"

Trail = tuple[tuple[str, str], ...]  # the (pass, operator) pairs that led to a node


class Legalizer:
    def __init__(self, context: Context, catalog: Catalog, opset: int, most_dead_ends: int = 24) -> None:
        """For a probed runtime, a rewrite of one of the model's nodes is given up after `most_dead_ends` new ones."""
        self._most_dead_ends = self._dead_ends_left = most_dead_ends
        self._catalog, self._target, self._options, self._opset = catalog, context.target, context.options, opset
        self._pass_errors = context.pass_errors
        self._drafted: list[ir.Node] = []
        # Drafted nodes that no pass improved, with the reason; reset for each node of the model.
        self._dead_ends: dict[Hashable, str | None] = {}

    def settle_all(self, nodes: Iterable[ir.Node], trail: Trail = ()) -> Iterator[Outcome]:
        """An outcome for each node, and for the nodes in the subgraphs of those that stay."""
        for node in nodes:
            outcome = self.settle(node, trail)
            yield outcome
            if outcome.draft is None:
                for graph in subgraphs(node):
                    yield from self.settle_all(graph, trail)

    def settle(self, node: ir.Node, trail: Trail = ()) -> Outcome:
        plain = best = self._at_model_opset(node, trail)
        if plain.is_perfect or len(trail) >= _LONGEST_CHAIN or not self._catalog.steps.understand(node):
            return plain
        if not trail:
            self._dead_ends.clear()
        elif (search_key := _search_key(plain, trail)) in self._dead_ends:
            plain.refusal = self._dead_ends[search_key]
            return plain
        elif self._dead_ends_left <= 0:
            return plain
        op, reasons = op_name(node), []
        for rewrite in self._passes_for(plain, trail):
            if (rewrite.name, op) in trail:
                continue
            self._dead_ends_left = self._dead_ends_left if trail else self._most_dead_ends
            try:
                candidate = self._rewritten(rewrite, node, (*trail, (rewrite.name, op)), plain)
                if not candidate.improves_on(plain):
                    raise Unsupported(f"its rewrite would not help: {_obstacle(candidate)}")
            except Unsupported as refusal:
                if self._options.debug:
                    trace(f"{rewrite.name} declined {op} {label(node)}: {refusal}")
                is_experiment = rewrite.only_for == OBSERVED and not rewrite.goes_first
                is_speculative = ANY_OP in rewrite.ops or is_experiment or rewrite.keeps_fused
                if not is_speculative or refusal.__cause__:
                    reasons.append(str(refusal))
                continue
            if (self.cost(candidate), candidate.merely_delegates) < (self.cost(best), best.merely_delegates):
                best = candidate
            if self._is_good_enough(best) and not best.merely_delegates:
                break
        if best is plain and reasons:
            plain.refusal = next((reason for reason in reasons if reason != _NO_OFFER), _NO_OFFER)
        if best is plain and trail and self._dead_ends_left > 0:
            self._dead_ends[search_key] = plain.refusal
            self._dead_ends_left -= _is_unsupported(plain)
        return best

    def _read_backs(self, outcome: Outcome) -> int:
        if outcome.read_backs is None:
            outcome.read_backs = cost.read_backs((leaf.node for leaf in outcome.leaves), self._opset, self._target)
        return outcome.read_backs

    def close(self) -> None:
        """Detach the drafts that were not committed from the model's values."""
        detach(node for node in self._drafted if node.graph is None)
        self._drafted.clear()

    def _passes_for(self, plain: Outcome, trail: Trail) -> list[Pass]:
        """The passes to try, in order. A fault that was only seen in a run has no known cause, so all are tried."""
        problems = [problem for leaf in plain.leaves for problem in leaf.problems]
        kinds, passes = {None, *(problem.kind for problem in problems)}, self._catalog.for_op(op_name(plain.node))
        usual, is_observed = [p for p in passes if p.only_for in kinds], any(p.is_observed for p in problems)
        if not (is_observed or UNSUPPORTED in kinds):
            return usual
        others = [one for one in passes if one.only_for not in (*kinds, UNSUPPORTED)]
        if not is_observed:
            # Most respellings of a refused node are refused too, so the search must not try them in every order.
            earlier = [one for one in passes if one.only_for and (one.name, op_name(plain.node)) in trail]
            if len(earlier) >= _MOST_RESPELLINGS or any(ANY_OP in one.ops for one in earlier):
                return [one for one in usual if one.only_for == UNSUPPORTED]
            others = [one for one in others if one.only_for == OBSERVED or ANY_OP not in one.ops]
        # Where no pass is made for this kind of fault, the decompositions come before the general passes.
        is_known = any(one.only_for not in (None, UNSUPPORTED) for one in usual)
        return usual + others if is_known else sorted(usual + others, key=lambda one: not one.goes_first)

    def cost(self, outcome: Outcome) -> Cost:
        return Cost(
            stuck=bool(outcome.stuck),
            faults=sum(outcome.faults.values()),
            lossy=bool(outcome.loss),
            transfers=self._read_backs(outcome),
            unfused=outcome.loses_fusion,
        )

    def _is_good_enough(self, outcome: Outcome) -> bool:
        """Whether the search can end. No later pass can keep more fusion, since the passes that do are tried first."""
        return outcome.is_perfect and not self._read_backs(outcome)

    def _at_model_opset(self, node: ir.Node, trail: Trail) -> Outcome:
        """The node at the model's opset, by opset steps alone."""
        try:
            draft = self._step(node, self._opset)
        except Unsupported as refusal:
            return Outcome(node, misfit=str(refusal))
        if draft is None:
            return self._as_it_stands(node)
        parts = [
            self._at_model_opset(n, trail) if n.op_type == node.op_type else self.settle(n, trail) for n in draft.nodes
        ]
        return Outcome(node, draft=draft, parts=parts)

    def _as_it_stands(self, node: ir.Node) -> Outcome:
        found = [problem.within(self._target.releases) for problem in check.problems(node, self._opset, self._target)]
        outcome = Outcome(node, [problem for problem in found if problem.releases and not problem.is_regional])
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

    def _is_flawed(self, node: ir.Node) -> bool:
        """Whether the node has any problem, even a hint or a quirk of the fallback provider, where it may also run."""
        outcome, hosts = self._as_it_stands(node), self._target.fallbacks
        on_hosts = (p for p in check.problems(node, self._opset, hosts) if hosts.minds(p) and p.kind != NO_KERNEL)
        return bool(outcome.problems or outcome.misfit or any(on_hosts))

    def _rewritten(self, rewrite: Pass, node: ir.Node, trail: Trail, baseline: Outcome) -> Outcome:
        """The best replacement from one pass, after converting the node to the opset that the pass is written for."""
        if rewrite.opset and (draft := self._step(node, rewrite.opset)):
            parts = [
                self._rewritten(rewrite, n, trail, baseline) if n.op_type == node.op_type else self.settle(n, trail)
                for n in draft.nodes
            ]
            return Outcome(node, draft=draft, parts=parts)
        if reason := validity.obstacle_to_passes(node):
            raise Unsupported(f"it {reason}")
        offers = []
        for draft in self._drafts(rewrite, node, _limits(baseline)):
            if rewrite.keeps_fused and any(self._is_flawed(n) for n in draft.nodes if cost.is_fused(n)):
                continue
            offer = Outcome(node, draft=draft, author=rewrite, parts=self._parts(draft, trail, baseline))
            offers.append(offer)
            if self._is_good_enough(offer):
                break
        if not offers:
            raise Unsupported(_NO_OFFER)
        return min(offers, key=lambda offer: (not offer.improves_on(baseline), self.cost(offer)))

    def _parts(self, draft: Draft, trail: Trail, baseline: Outcome) -> list[Outcome]:
        """The outcomes of a draft's nodes.

        To bound the search, this stops once the draft is no better than `baseline`.
        """
        parts = []
        for part in self.settle_all(draft.nodes, trail):
            parts.append(part)
            if not part.is_perfect and not Outcome(baseline.node, draft=draft, parts=parts).improves_on(baseline):
                break
        return parts

    def _drafts(self, rewrite: Pass, node: ir.Node, limits: Mapping[Limit, int]) -> Iterator[Draft]:
        op = Builder(rewrite.opset or (self._opset if node.domain else node.version or self._opset), limits)
        try:
            for draft in self._offered(rewrite, op, node):
                self._drafted += draft.nodes
                if flaw := _flaw(node, draft):
                    raise Unsupported(f"the replacement by {rewrite.name} {flaw}")
                if self._options.allow_lossy or not draft.loss:
                    yield draft
        finally:
            detach(op.take())

    def _offered(self, rewrite: Pass, op: Builder, node: ir.Node) -> Iterator[Draft]:
        with self._catching_bugs(rewrite.name):
            results = rewrite.rewrite(op, node)
            for outputs in results if isinstance(results, Iterator) else [results]:
                yield op.draft(node, outputs)

    @contextlib.contextmanager
    def _catching_bugs(self, name: str) -> Iterator[None]:
        """Turn an exception in a pass into a refusal of this node, which says whose bug it is."""
        try:
            yield
        except Exception as error:
            if self._options.debug or isinstance(error, Unsupported | MemoryError):
                raise
            if name not in self._catalog.users:
                raise Unsupported(internal(name, error)) from error
            message = users_pass_raised(name, error)
            self._pass_errors.setdefault(name, message)
            raise Unsupported(message) from error

    def _step(self, node: ir.Node, opset: int) -> Draft | None:
        op, written_for = op_name(node), node.version or opset
        crosses = not node.domain and schemas.since(op, written_for) != schemas.since(op, opset)
        # An opset step assumes a well-formed node.
        if crosses and node.graph is not None and (reason := validity.damage(node)):
            raise Unsupported(f"{op} {reason}")
        if written_for == opset or node.domain:
            return None
        with self._catching_bugs("an opset step"):
            draft = self._catalog.steps.carry(node, opset)
        if draft:
            self._drafted += draft.nodes
        return draft


def _limits(outcome: Outcome) -> dict[Limit, int]:
    """For each limit that the node exceeds, the lowest value that any release has."""
    exceeded = (problem.limit for leaf in outcome.leaves for problem in leaf.problems if problem.limit)
    return dict(sorted(exceeded, key=lambda limit: -limit[1]))


def _is_unsupported(outcome: Outcome) -> bool:
    return any(problem.kind == UNSUPPORTED for leaf in outcome.leaves for problem in leaf.problems)


def _search_key(plain: Outcome, trail: Trail) -> Hashable:
    """A key for all that the search from a drafted node depends on. Chains of rewrites repeat it thousands of times."""
    node, problems = plain.node, frozenset(problem for leaf in plain.leaves for problem in leaf.problems)
    if _is_unsupported(plain):  # any pass may apply to such a node, so a search that is exact would not end
        return kind_of(node), problems, len(trail) >= _LONGEST_CHAIN // 2
    sources = tuple(source.op_type if value and (source := value.producer()) else None for value in node.inputs)
    spent = frozenset(name for name, op in trail if op == op_name(node))
    return kind_of(node), sources, problems, spent, len(trail)


def kind_of(node: ir.Node) -> Hashable:
    """A key that is equal for nodes which rewrites treat alike, unless a rewrite reads the values of weights."""
    if op_name(node) == "Constant":
        return node.version, tuple(node.attributes), node.outputs[0].dtype if node.outputs else None
    operands = tuple([(value_key(value, node), stored_tensor(value) is None) for value in node.inputs])
    used = tuple([wants(node, position) for position in range(1, len(node.outputs))])
    return op_name(node), node.version, attribute_key(node), operands, used


def _flaw(node: ir.Node, draft: Draft) -> str | None:
    """Why a draft is not a valid replacement for a node on any target, or None."""
    if any(value in node.outputs for new in draft.nodes for value in new.inputs):
        return "reads the node's own output"
    if any(unreliable_sizes.asks_for_size(new, unreliable_sizes.MISINFERRED) for new in draft.nodes):
        return "needs a size that ONNX Runtime infers wrongly, behind a Resize, an STFT or a pool with ceil_mode"
    for old, new in zip(node.outputs, draft.outputs, strict=True):
        if new is not None and (was := type_name(old)) and type_name(new) not in (None, was):
            return f"gives {type_name(new)} for {was}"
        if None not in (rank(old), rank(new)) and rank(old) != rank(new):
            return f"gives rank {rank(new)} for rank {rank(old)}"
    return None


def _obstacle(outcome: Outcome) -> str:
    causes = (problem.message for leaf in outcome.leaves for problem in leaf.problems if problem.effect)
    return outcome.stuck or next(causes, "nothing changes")

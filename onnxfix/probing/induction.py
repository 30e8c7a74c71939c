"""Turns the answers about single forms of an operator into a profile's rules, which also cover other forms."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfix.legality import Effect, forms
from onnxfix.legality.profile import RULES

Traits = frozenset[str]
_MOST_TIED_PAIRS = 3
_RARE_TYPES = ("double", "int16", "uint16", "uint32", "uint64")


class Trial(NamedTuple):
    types: frozenset[tuple[str, str]]
    traits: Traits
    effect: Effect | None = None

    @classmethod
    def of(cls, node: ir.Node, opset: int) -> "Trial":
        return cls(frozenset(forms.types_of(node, opset)), forms.traits_of(node, opset))


def entry_of(trials: Collection[Trial]) -> dict[str, Any]:
    """The types that worked in some form, and rules for the failures that the types do not explain."""
    working = {trial.traits for trial in trials if not trial.effect}
    if not working:
        mildest = min(trial.effect for trial in trials if trial.effect)
        return {key: [""] for key, effect in RULES.items() if effect == mildest}
    types = sorted({pair for trial in trials if not trial.effect for pair in trial.types} - _unreliable(trials))
    by_constraint = itertools.groupby(types, lambda pair: pair[0])
    entry: dict[str, Any] = {"types": {key: " ".join(name for _, name in pairs) for key, pairs in by_constraint}}
    rules: list[Traits] = []
    for key, effect in RULES.items():
        failing = {one.traits for one in trials if one.effect == effect and one.types.issubset(types)}
        own = list(_covering({form for form in failing if not any(rule <= form for rule in rules)}, working))
        entry |= {key: sorted(" ".join(sorted(rule)) for rule in own)} if own else {}
        rules += own
    return entry


def _unreliable(trials: Collection[Trial]) -> set[tuple[str, str]]:
    """The rare types that fail in a form which no common type fails in. Rules for them would fill the profile."""

    def rare(trial: Trial) -> set[tuple[str, str]]:
        return {pair for pair in trial.types if pair[1] in _RARE_TYPES}

    common = [trial for trial in trials if not rare(trial)]
    explained = list(_covering({t.traits for t in common if t.effect}, {t.traits for t in trials if not t.effect}))
    unexplained = (t for t in trials if t.effect and not any(rule <= t.traits for rule in explained))
    return {pair for trial in unexplained if len(rare(trial)) == 1 for pair in rare(trial)}


def _covering(failing: set[Traits], working: set[Traits]) -> Iterator[Traits]:
    """Few and short rules that each failing form has, and no working one. In doubt they cover more, not less."""
    for size in (1, 2):
        while counts := Counter(rule for form in failing for rule in _unseen(form, working, size)):
            most = max(counts.values())
            best = min((rule for rule in counts if counts[rule] == most), key=sorted)
            covered = {form for form in failing if best <= form}
            peers = [rule for rule in counts if all(rule <= form for form in covered)]
            # Any of them may be the cause. Many tied pairs come from one rare form, and would hit common ones.
            rules = peers if size == 1 or len(peers) <= _MOST_TIED_PAIRS else [frozenset().union(*peers)]
            yield from rules
            failing = {form for form in failing if not any(rule <= form for rule in rules)}
    yield from {_shortened(form, working) for form in failing}


def _shortened(form: Traits, working: set[Traits]) -> Traits:
    """The form without each trait that it can do without.

    If a working form has all its traits, the fault lies in sizes or values, and the rule stays as narrow as it can.
    """
    telling = frozenset(trait for trait in form if not trait.endswith((":omitted", ":given")))
    if any(form <= other for other in working):
        return telling
    for trait in sorted(form, key=lambda trait: (trait in telling, trait)):
        form = form if any(form - {trait} <= other for other in working) else form - {trait}
    return form


def _unseen(form: Traits, working: set[Traits], size: int) -> Iterator[Traits]:
    subsets = map(frozenset, itertools.combinations(form, size))
    return (subset for subset in subsets if not any(subset <= other for other in working))

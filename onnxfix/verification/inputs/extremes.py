"""Recipes for further inputs: long ones for every runtime, and edge cases that expose a wrong rewrite."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxfix.graph import all_nodes, attribute, constant, dims, subgraphs
from onnxfix.graph.values import contents
from onnxfix.verification.inputs.generator import PAST_A_BYTE, Generator, Recipe

_COMPARING = frozenset("Clip Equal Greater GreaterOrEqual Less LessOrEqual Max Min".split())
_RANKING = frozenset("ArgMax ArgMin Hardmax MaxPool NonMaxSuppression TopK".split())
_LONG = 37
PAST_A_WARP = 33
# Kernels change their method at 32 or 64 tokens, and float16 counts only to 2,048.
_LONG_LENGTHS = ((67, 64), (131, 128), (521, 512), (2311, 2304))
_MOST_ACTIVATIONS, _MOST_EXTREME_ACTIVATIONS = 1 << 24, 1 << 28
_LONGEST = 2100  # a threshold beyond this costs too much time
_LARGEST = 3e4  # twice this is still a float16
_MOST_THRESHOLDS = 8


def ordinary_variations(usual: Recipe, generator: Generator) -> Iterator[Recipe]:
    """Recipes for what small inputs may lack: unequal sizes, and integers that do not fit in a byte."""
    if len(generator.lengths) > 1 and not usual.spread:
        yield replace(usual, spread=usual.length)
    if generator.has_integers and not usual.tame:
        yield replace(usual, reach=PAST_A_BYTE)


def long_recipes(usual: Recipe, generator: Generator) -> list[Recipe]:
    """Affordable long inputs, the longest first. Each odd length is followed by a round one, in case it is refused."""
    found: list[Recipe] = []
    for odd, even in _LONG_LENGTHS if generator.lengths else ():
        recipes = [replace(usual, batch=1, length=length) for length in (odd, even) if length > usual.length]
        if recipes and odd != _LONG_LENGTHS[0][0] and generator.activations(recipes[0]) > _MOST_ACTIVATIONS:
            break
        found = recipes + found
    return found


def rank_changing(usual: Recipe) -> list[Recipe]:
    """Inputs on which a Squeeze drops other axes, or an If takes its other branch."""
    ones = [replace(usual, batch=1), replace(usual, length=1, spread=0), replace(usual, batch=1, length=1, spread=0)]
    return [*ones, replace(usual, flag=not usual.flag, shift=2), replace(usual, shift=-2)]


def recipes(usual: Recipe, generator: Generator, rewritten: Sequence[ir.Node], *, is_lossy: bool) -> Iterator[Recipe]:
    """Edge cases for checking rewrites. A lossy repair gets no large numbers, since that is where it loses."""
    usual = replace(usual, tame=False, scale=1, is_extreme=True)
    yield replace(usual, levels=(-2, -1, 0, 1, 2))
    if any(node.op_type in _RANKING for node in rewritten):  # with two levels, nearly every row has a tie
        yield replace(usual, levels=(-1, 1))
    if generator.has_tied_lengths:  # ONNX Runtime lets dimensions of the same name differ
        yield replace(usual, untied=True)
    if generator.has_free_sizes:
        yield from (replace(usual, batch=0), replace(usual, batch=1, length=1, spread=0))
        lengths = sorted({_LONG, *(size + 3 for size in _size_thresholds(rewritten) if _LONG <= size + 3 < _LONGEST)})
        short, long = (replace(usual, batch=1, length=max(lengths[at], usual.length), spread=0) for at in (0, -1))
        yield short
        if long != short and not _MOST_EXTREME_ACTIVATIONS < generator.activations(long) < math.inf:
            yield long
    if is_lossy:
        return
    yield replace(usual, scale=30, reach=2**26)
    thresholds = sorted(set(_value_thresholds(rewritten)), key=abs, reverse=True)[:_MOST_THRESHOLDS]
    if thresholds:
        yield replace(usual, levels=tuple(level for t in thresholds for level in (t, t - 1, t + 1, 2 * t, -2 * t)))
    if any(map(subgraphs, rewritten)):
        far = 2 * abs(thresholds[0]) + 2 if thresholds else 2
        yield from (replace(usual, shift=far), replace(usual, shift=-far, flag=not usual.flag), replace(usual, scale=0))


def _value_thresholds(nodes: Sequence[ir.Node]) -> Iterator[float]:
    """The constants that the rewritten nodes, and the conditions of rewritten Ifs, compare values with."""
    conditions = [value.producer() for node in nodes if node.op_type == "If" for value in node.inputs if value]
    for node in all_nodes([*nodes, *filter(None, conditions)]):
        limits = [contents(value) for value in node.inputs] if node.op_type in _COMPARING else []
        limits += [np.asarray(attribute(node, name)) for name in ("min", "max", "alpha") if name in node.attributes]
        for limit in limits:
            if limit is not None and limit.size == 1 and limit.dtype.kind in "fiu" and 0 < abs(limit.item()) < _LARGEST:
                yield float(limit.item())


def _size_thresholds(nodes: Sequence[ir.Node]) -> Iterator[int]:
    """Where a Slice of a dynamic axis ends, and what an integer scalar is compared with."""
    for node in all_nodes(nodes):
        if node.op_type == "Slice" and len(node.inputs) > 2:
            ends, shape = constant(node.inputs[2]), dims(node.inputs[0]) or [None]
            axes = constant(node.inputs[3]) if any(node.inputs[3:4]) else np.arange(len(shape))
            for axis, end in zip(axes.flat, ends.flat, strict=False) if ends is not None and axes is not None else ():
                if not isinstance(shape[axis % len(shape)], int):
                    yield int(end)
        elif node.op_type in _COMPARING and dims(node.outputs[0]) in ((), (1,)):
            known = (contents(value) for value in node.inputs)
            yield from (limit.item() for limit in known if limit is not None and limit.dtype == np.int64)

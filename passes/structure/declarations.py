"""Corrects the types and shapes that a file declares in `value_info` and outputs, where the graph contradicts them.

A declared shape is *stale* if shape inference gives another. To find sizes that hold only for the exporter's example
input, inference is also run with a *trial* size for every dynamic input axis.
"""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import (
    all_graphs,
    all_nodes,
    consumers,
    dims,
    meta_keys,
    origin,
    stored_tensor,
    type_name,
    unreliable_sizes,
)
from onnxfix.graph.inference import Declaration, borrows_sizes, declare, declared, infer_graph, trial_dims
from onnxfix.graph.nodes import ASK_FOR_SIZES, all_values
from onnxfix.graph.values import Dim, shape_dims
from onnxfix.legality import STANDARD, Effect, Problem, Trait, all_releases, releases_with, releases_without
from onnxfix.passes.precision.type_ranges import ORDINARY
from onnxfix.rewrite import Context, Defect, repairs, tidies, written_anew

_LARGE_TRIAL = 352  # divisible by 32, and unlikely to be the size that a model was exported with
_SMALL_TRIALS = (1, 2)
_MOST_AXES = 64  # a higher rank means that the enlarged input was itself a shape vector

_Shapes = dict[ir.Value, tuple[Dim, ...] | None]

_STANDARD, _STRICT = frozenset([STANDARD]), releases_without(Trait.FORGIVES_THE_FILE)
_TYPE = Problem(
    "element-type",
    "a value is declared with a type that it does not have",
    error="Type Error: Type of output arg of node does not match expected type",
)
_SHAPE = Problem(
    "stale-shape",
    "a value is declared with a shape that it does not have",
    Effect.WRONG,
    error="Shape mismatch attempting to re-use buffer",
)
_OUTPUT_SHAPE = "an output is declared with a shape that it does not have"
_HARMLESS = Problem("stale-shape", _OUTPUT_SHAPE, Effect.HINT, error="does not match actual shape")
_REFUSED = Problem("stale-shape", _OUTPUT_SHAPE, releases=_STRICT)
_NEGATIVE = Problem("stale-shape", "a known size is declared as -1", releases=_STANDARD)
_UNDECLARED = Problem("stale-shape", "an input or output is declared without its type or rank", releases=_STANDARD)


@repairs
def correct_declarations(context: Context) -> Iterator[Defect]:
    """Replace the declared type or shape by the one that the graph computes.

    ONNX Runtime trusts `value_info`, and uses it to fold Shape nodes and to reuse buffers. After a model's inputs have
    been resized or made dynamic, the old sizes give wrong answers or failed runs. Once one size has proved stale, the
    other declared sizes that cannot be confirmed are dropped too.
    """
    graph = context.model.graph
    large = {value: shape for value, shape in trial_dims(graph, _LARGE_TRIAL).items() if len(shape or ()) <= _MOST_AXES}
    trial = _contradicting_shapes(graph, large)
    _mark_unconfirmed(graph, large, trial)
    interface = {*graph.inputs, *graph.outputs}
    values = [value for value in all_values(graph) if declared(value) and value not in interface]
    for value in values:
        if _has_stale_type(value):
            refusing = _STRICT if _is_stored(value) and not value.is_graph_input() else all_releases()
            yield Defect(_TYPE.within(refusing), value.name or "", partial(_redeclare_type, value))

    stale = [value for value in (*values, *dict.fromkeys(graph.outputs)) if _has_stale_shape(value, trial)]
    mended: list[ir.Value] = []
    for value in stale:
        yield Defect(_shape_problem(context, value), value.name or "", partial(mended.append, value))
    if context.target.minds(_NEGATIVE):
        for value in filter(_has_negative_size, (*values, *dict.fromkeys(graph.outputs))):
            yield Defect(_NEGATIVE, value.name or "", partial(mended.append, value))
    if mended:
        _redeclare_shapes(graph, [*values, *mended], set(mended), trial)

    for value in dict.fromkeys([*graph.inputs, *graph.outputs]):
        kind, shape = declared(value) or Declaration(None, None)
        is_rankless = isinstance(kind, ir.TensorType) and shape is None
        # `cast_mismatched_types` handles a numeric output that is declared with another numeric type.
        if value.producer() and _has_stale_type(value) and not _are_numbers(kind, value.type):
            yield Defect(_TYPE, value.name or "", partial(_redeclare_type, value))
        elif (kind is None or is_rankless) and (value.producer() or is_rankless):
            is_known = value.type is not None and (value.shape is not None or not isinstance(value.type, ir.TensorType))
            mend = partial(declare, value, Declaration(kind or value.type, value.shape)) if is_known else None
            yield Defect(_UNDECLARED, value.name or "", mend, reason="it cannot be inferred")


@repairs
def drop_outer_declarations(context: Context) -> Iterator[Defect]:
    """Drop a subgraph's wrong declaration of a value from outside it.

    A conversion to float16 that does not descend into If and Loop bodies leaves these behind.
    """
    if stated := context.model.meta.get(meta_keys.OUTER_TYPES):
        actual = {value.name: value.dtype for value in all_values(context.model.graph)}
        for name, dtype in stated:
            if actual.get(name) not in (None, dtype):
                yield Defect(_TYPE, name, mend=written_anew)  # onnx-ir drops these declarations on reading


@tidies
def forget_example_sizes(context: Context) -> None:
    """Drop the declared sizes that cannot be confirmed, if a rewrite asks for a size: a runtime would believe them.

    An exporter declares the sizes that its example input gave. An optimizer would fold a Shape of such a value into
    that constant, which is wrong for other inputs.
    """
    graph = context.model.graph
    if not any(origin(node) and node.op_type in ASK_FOR_SIZES for node in all_nodes(graph)):
        return
    outputs = set(graph.outputs)
    harmless = {*graph.inputs, *(value for value in outputs if not consumers(value))}
    for value in all_values(graph):
        declaration, stated = declared(value), _declared_dims(value)
        if not (declaration and stated) or value in harmless:
            continue
        is_unreliable = unreliable_sizes.UNCONFIRMED in value.meta or (
            unreliable_sizes.UNSTEADY in value.meta and value not in outputs
        )
        if not (is_unreliable or _shapes_conflict(stated, dims(value), or_dynamic=True)):
            continue
        actual = dims(value) or (None,) * len(stated)
        if len(actual) != len(stated):
            declare(value, declaration._replace(shape=ir.Shape(actual)))
        elif any(stale := [isinstance(old, int) and old != new for old, new in zip(stated, actual, strict=True)]):
            sizes = [None if is_stale else size for size, is_stale in zip(stated, stale, strict=True)]
            declare(value, declaration._replace(shape=ir.Shape(sizes)))


def _is_stored(value: ir.Value) -> bool:
    """Whether the value is an initializer or a Constant, for which ONNX Runtime ignores the declaration."""
    return value.is_initializer() or (stored_tensor(value) is not None and not value.is_graph_output())


def _are_numbers(*kinds: ir.TypeProtocol | None) -> bool:
    return all(isinstance(kind, ir.TensorType) and kind.dtype in ORDINARY for kind in kinds)


def _has_stale_type(value: ir.Value) -> bool:
    declaration = declared(value)
    return bool(declaration and declaration.type and type_name(value) and declaration.type != value.type)


def _redeclare_type(value: ir.Value) -> None:
    declaration = declared(value)
    declare(value, Declaration(value.type, declaration.shape if declaration else None))


def _declared_dims(value: ir.Value) -> tuple[Dim, ...] | None:
    declaration = declared(value)
    return None if declaration is None or declaration.shape is None else shape_dims(declaration.shape)


def _has_negative_size(value: ir.Value) -> bool:
    """Whether a known size is declared as negative. ONNX Runtime reads that as unknown, but onnx takes it literally."""
    declaration = declared(value)
    pairs = zip((declaration and declaration.shape) or (), dims(value) or (), strict=False)
    return any(isinstance(stated, int) and stated < 0 and isinstance(actual, int) for stated, actual in pairs)


def _shapes_conflict(
    stated: tuple[Dim, ...] | None, actual: tuple[Dim, ...] | None, *, or_dynamic: bool = False
) -> bool:
    if stated is None or actual is None:
        return False
    known = (int, str) if or_dynamic else int
    pairs = zip(stated, actual, strict=False)
    return len(stated) != len(actual) or any(isinstance(a, int) and isinstance(b, known) and a != b for a, b in pairs)


def _mark_unconfirmed(graph: ir.Graph, large: _Shapes, contradicted: _Shapes) -> None:
    """Mark the values whose declared sizes may hold only for the exporter's example, so that no rewrite uses them.

    This happens whether or not the target trusts declarations. Where inference derives nothing, as after a custom
    operator, a declaration with a dynamic size is still trusted, since it was written for the dynamic model.
    """
    if not borrows_sizes(graph):
        return
    underived = (value for value, shape in large.items() if not _is_fixed(shape) and _is_fixed(_declared_dims(value)))
    outputs = set(graph.outputs)
    inner = (value for value in unreliable_sizes.sized_by_inputs(graph) if value not in outputs and declared(value))
    # Once one size has proved stale, the file's other declarations cannot be trusted either.
    is_stale = any(not value.is_graph_output() for value in contradicted)
    unconfirmed = [*contradicted, *inner, *(all_values(graph) if is_stale else underived)]
    for value in unconfirmed:
        value.meta[unreliable_sizes.UNCONFIRMED] = True
    if unconfirmed:
        infer_graph(graph)


def _is_fixed(shape: tuple[Dim, ...] | None) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)


def _contradicting_shapes(graph: ir.Graph, large: _Shapes) -> _Shapes:
    """The shapes inferred for large inputs, for the values whose declared shapes contradict them.

    A declaration that holds for all the small trial sizes is not stale: the model is just not meant for large inputs.
    """
    contradicted = {value: shape for value, shape in large.items() if _shapes_conflict(_declared_dims(value), shape)}
    small = [trial_dims(graph, size) for size in _SMALL_TRIALS] if contradicted else []

    def holds(value: ir.Value, tried: tuple[Dim, ...] | None) -> bool:
        stated = _declared_dims(value) or ()
        pairs = zip(stated, tried or (), strict=False)
        return len(tried or ()) == len(stated) and all(a == b for a, b in pairs if isinstance(a, int))

    return {value: shape for value, shape in contradicted.items() if not all(holds(value, t.get(value)) for t in small)}


def _has_stale_shape(value: ir.Value, trial: _Shapes) -> bool:
    stated = _declared_dims(value)
    return _shapes_conflict(stated, dims(value), or_dynamic=True) or _shapes_conflict(stated, trial.get(value))


def _shape_problem(context: Context, value: ir.Value) -> Problem:
    is_contradicted = _shapes_conflict(_declared_dims(value), dims(value))
    if _is_stored(value):
        return _SHAPE.within(_STRICT)
    if value.graph is not context.model.graph or not value.is_graph_output() or consumers(value):
        return _SHAPE if is_contradicted else _SHAPE.within(releases_with(Trait.TRUSTS_DECLARED_SHAPES))
    return _REFUSED if is_contradicted and context.target.minds(_REFUSED) else _HARMLESS


def _redeclare_shapes(graph: ir.Graph, values: list[ir.Value], stale: set[ir.Value], trial: _Shapes) -> None:
    """Correct the stale shapes of graph inputs and outputs, and drop those of other values, which need none."""
    interfaces = {value for scope in all_graphs(graph) for value in (*scope.inputs, *scope.outputs)}
    distrusts_rest = any(not value.is_graph_output() for value in stale)
    for value in dict.fromkeys(values):
        declaration, stated, actual = declared(value), _declared_dims(value), dims(value)
        if declaration is None or stated is None:
            continue
        if value in stale and value in interfaces:
            corrected = (
                actual
                if actual is None or len(actual) != len(stated)
                else _corrected_sizes(stated, actual, trial.get(value))
            )
            declare(value, declaration._replace(shape=None if corrected is None else ir.Shape(corrected)))
        elif value not in interfaces and (value in stale or distrusts_rest):
            declare(value, declaration._replace(shape=None))


def _corrected_sizes(stated: tuple[Dim, ...], actual: tuple[Dim, ...], tried: tuple[Dim, ...] | None) -> list[Dim]:
    merged = []
    for old, new, seen in zip(stated, actual, tried if tried and len(tried) == len(actual) else actual, strict=True):
        if not isinstance(old, int):
            merged.append(old or new)
        elif new is not None and new != old:
            merged.append(new)
        else:
            merged.append(old if seen in (None, old) else None)
    return merged

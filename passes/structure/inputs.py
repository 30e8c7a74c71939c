"""Repairs of the model's inputs, of the initializers that are listed among them, and of missing header fields."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import is_used, meta_keys
from onnxfix.graph.editor import FIRST_IR_WITH_PLAIN_INITIALIZERS
from onnxfix.graph.nodes import model_graphs
from onnxfix.graph.values import dims
from onnxfix.legality import STANDARD, Effect, Problem, Trait, releases_with
from onnxfix.passes.structure.compatible_types import rounds_to
from onnxfix.rewrite import Context, Defect, repairs, written_anew

_FIRST_IR_WITH_IMPORTS = 3
_NCHWC_DOMAIN = "com.microsoft.nchwc"  # every model that ONNX Runtime saves imports this, even if unused
_STANDARD = frozenset([STANDARD])

_OVERRIDABLE = Problem(
    "initializer-input",
    "initializers are listed as inputs, which keeps them from being optimized",
    Effect.HINT,
    error="appears in graph inputs and will not be treated as constant value/weight",
)
_PHANTOM = Problem(
    "phantom-input", "the optimizer left folded initializers behind as inputs", error="Required inputs are missing"
)
_UNTYPED = Problem("damaged", "an input has no type", error="does not have type information")
_DEFAULT_TYPE = Problem(
    "element-type",
    "an initializer has another type than the input that it is the default of",
    error="Type Error: Data in initializer has element type",
)
_DEFAULT_SHAPE = Problem(
    "stale-shape",
    "an initializer has another shape than the input that it is the default of",
    error="Type Error: Shape of initializer does not match",
)


@repairs
def drop_phantom_inputs(context: Context) -> Iterator[Defect]:
    """Remove the inputs that were initializers before ONNX Runtime saved the model. This changes the input list.

    IR version 3 lists every initializer as an input. When the optimizer folds one away, the entry stays and becomes a
    required input that nothing reads: the model loads, then fails to run.
    """
    model, phantoms = context.model, set[ir.Value]()
    if model.ir_version < FIRST_IR_WITH_PLAIN_INITIALIZERS and _NCHWC_DOMAIN in model.opset_imports:
        for value in model.graph.inputs:
            if not (value.is_initializer() or is_used(value)):
                yield Defect(_PHANTOM, value.name or "", partial(phantoms.add, value))
    _remove_inputs(model.graph, phantoms)


@repairs
def freeze_initializers(context: Context) -> Iterator[Defect]:
    """Remove the initializers from the inputs, so that they are constants.

    A caller can override an initializer that is also an input, so ONNX Runtime neither folds nor fuses it. Since the
    repair changes the interface, it is made only with `--freeze-initializers`.
    """
    model, frozen = context.model, set[ir.Value]()
    if model.ir_version < FIRST_IR_WITH_PLAIN_INITIALIZERS:
        return
    problem = (
        _OVERRIDABLE
        if context.options.freeze_initializers
        else _OVERRIDABLE.within(releases_with(Trait.OVERRIDES_INITIALIZERS))
    )
    for value in model.graph.inputs:
        if value.is_initializer():
            mend = partial(frozen.add, value) if context.options.freeze_initializers else None
            yield Defect(problem, value.name or "", mend, reason="--freeze-initializers removes them from the inputs")
    _remove_inputs(model.graph, frozen)


@repairs
def match_input_defaults(context: Context) -> Iterator[Defect]:
    """Make an input and the initializer of the same name agree. An input without any type cannot be repaired.

    Such an initializer is the input's default value, and ONNX Runtime refuses a model in which the two disagree.
    """
    for value in context.model.graph.inputs:
        name, default = value.name or "", value.const_value
        if default is None:
            if value.type is None or value.dtype == ir.DataType.UNDEFINED:
                yield Defect(_UNTYPED, name, reason="only the model's author knows what it takes")
            continue
        if not value.dtype:
            value.type, value.shape = ir.TensorType(default.dtype), ir.Shape(default.shape.numpy())
            yield Defect(_UNTYPED.within(_STANDARD), name, mend=written_anew)
        elif value.dtype != default.dtype:
            loss = None if rounds_to(default, value.dtype) else "the initializer's values change in the input's type"
            is_numeric = ir.DataType.STRING not in (value.dtype, default.dtype)
            yield Defect(_DEFAULT_TYPE, name, partial(_convert_default, value) if is_numeric else None, loss=loss)
        actual = default.shape.numpy()
        if (stated := dims(value)) is not None and (
            len(stated) != len(actual)
            or any(isinstance(a, int) and a != b for a, b in zip(stated, actual, strict=True))
        ):
            yield Defect(_DEFAULT_SHAPE, name, partial(setattr, value, "shape", ir.Shape(actual)))


@repairs
def complete_header(context: Context) -> Iterator[Defect]:
    """Fill in what the format requires: an IR version, a name for each graph, and in IR 3 the list of initializers.

    Graphs that are built by hand often lack these, and the loader or the checker then refuses the whole model. No
    number changes.
    """
    model = context.model
    if model.ir_version < _FIRST_IR_WITH_IMPORTS:
        problem = Problem("ir-version", "the IR version is missing or too old", error="Missing model IR version")
        version = _FIRST_IR_WITH_IMPORTS if model.ir_version else FIRST_IR_WITH_PLAIN_INITIALIZERS
        yield Defect(
            problem.within(_STANDARD) if model.ir_version else problem, "", partial(_set_ir_version, model, version)
        )
    bodies = {function.graph for function in model.functions.values()}
    for graph in model_graphs(model):
        if not graph.name and graph not in bodies:
            problem = Problem("names", "a graph has no name", releases=_STANDARD)
            yield Defect(problem, mend=partial(setattr, graph, "name", "graph"))
    if model.ir_version < FIRST_IR_WITH_PLAIN_INITIALIZERS:
        problem = Problem("ir-version", "IR 3 has no initializers that are not inputs", releases=_STANDARD)
        for name, value in model.graph.initializers.items():
            if not value.is_graph_input():
                yield Defect(problem, name, partial(model.graph.inputs.append, value))


def _set_ir_version(model: ir.Model, version: int) -> None:
    model.ir_version = version
    for value in model.graph.initializers.values():
        value.meta[meta_keys.FROZEN_INPUT] = version < FIRST_IR_WITH_PLAIN_INITIALIZERS


def _remove_inputs(graph: ir.Graph, dropped: set[ir.Value]) -> None:
    if dropped:
        kept = [value for value in graph.inputs if value not in dropped]
        graph.inputs.clear()
        graph.inputs.extend(kept)


def _convert_default(value: ir.Value) -> None:
    assert value.const_value is not None and value.dtype is not None
    value.const_value = ir.Tensor(value.const_value.numpy().astype(value.dtype.numpy()), name=value.name)

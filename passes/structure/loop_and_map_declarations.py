"""Declarations of Loop inputs and ZipMap outputs that ONNX Runtime requires, and that inference does not check."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import inputs, label, maps, rank, subgraphs
from onnxfix.graph.inference import Declaration, declare, declared
from onnxfix.legality import Problem, Trait, releases_with
from onnxfix.rewrite import Context, Defect, repairs

_COUNTER = Problem(
    "stale-shape",
    "a Loop's body declares no shape for its counter or condition",
    releases=releases_with(Trait.NEEDS_LOOP_DECLARATIONS),
    error="Loop subgraph input 0 has unknown shape",
)
_MAPS = Problem(
    "element-type",
    "ZipMap's output is declared with a type that it does not have",
    error="Type Error: Type of output arg of node does not match expected type",
)


@repairs
def declare_loop_counters(context: Context) -> Iterator[Defect]:
    """Declare the Loop's counter and condition as scalars.

    ONNX Runtime creates both with the rank that the body declares, and refuses a body that declares none. The
    condition needs none if the Loop is given one whose shape is known.
    """
    for node in context.editor.nodes("Loop"):
        has_condition = rank(inputs(node, len(node.inputs) + 2)[1]) is not None
        needed = [ir.DataType.INT64] if has_condition else [ir.DataType.INT64, ir.DataType.BOOL]
        for body in subgraphs(node):
            for value, dtype in zip(body.inputs, needed, strict=False):
                if (declared(value) or Declaration(None, None)).shape is None:
                    scalar = Declaration(ir.TensorType(dtype), ir.Shape([]))
                    yield Defect(_COUNTER, label(node), partial(declare, value, scalar))


@repairs
def correct_map_declarations(context: Context) -> Iterator[Defect]:
    """Declare that ZipMap maps its labels to float32.

    ZipMap always returns float32, but converters of scikit-learn models declare float64 for a model that is fed
    float64.
    """
    for node in context.editor.nodes("ai.onnx.ml::ZipMap"):
        if node.outputs and (stated := declared(node.outputs[0])):
            key = ir.DataType.STRING if "classlabels_strings" in node.attributes else ir.DataType.INT64
            if (kind := maps.with_elements(stated.type, key, ir.DataType.FLOAT)) is not stated.type:
                yield Defect(_MAPS, label(node), partial(declare, node.outputs[0], stated._replace(type=kind)))

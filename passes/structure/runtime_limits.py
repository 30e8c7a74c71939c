"""Passes for the limits of a probed runtime that belong to no node: sizes, storage, functions and precision."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnxfix.graph import all_nodes, label, meta_keys, stored_tensor
from onnxfix.graph.freezing import freezing_flags
from onnxfix.graph.nodes import all_values
from onnxfix.graph.provenance import Provenance, provenance, upstream
from onnxfix.legality import Effect, Problem, Trait, releases_with
from onnxfix.legality.knowledge import Feature
from onnxfix.rewrite import Context, Defect, repairs, written_anew

_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the graph


def _lacking(context: Context, feature: Feature, message: str) -> Iterator[Problem]:
    return (knowledge.lack(message) for knowledge in context.target.knowledge if not knowledge.has(feature))


@repairs
def inline_functions(context: Context) -> Iterator[Defect]:
    """Put the body of each local function in the place of its calls.

    It fires on a runtime that has refused a model with a function.
    """
    if context.model.functions:
        for problem in _lacking(context, Feature.LOCAL_FUNCTIONS, "has no local functions"):
            yield Defect(problem, mend=partial(context.model.meta.update, {meta_keys.STAYS_INLINED: True}))


@repairs
def embed_weights(context: Context) -> Iterator[Defect]:
    """Store the weights in the model file itself.

    It fires on a runtime that has refused a model with external data, as OpenCV 4 does.
    """
    model = context.model
    if model.meta.get(meta_keys.HAS_DATA_FILES):
        tensors = {id(t): t for value in all_values(model.graph) if (t := value.const_value or stored_tensor(value))}
        size = sum(tensor.nbytes for tensor in tensors.values())
        mend = partial(model.meta.update, {meta_keys.HAS_DATA_FILES: False}) if size < _LARGEST_FILE else None
        for problem in _lacking(context, Feature.EXTERNAL_DATA, "reads no external data"):
            yield Defect(
                problem, mend=mend, reason=f"one file holds 2 GiB at most, and the weights take {size:,} bytes"
            )


@repairs
def name_nameless_nodes(context: Context) -> Iterator[Defect]:
    """Give a name to a node that has none, and whose output has the name of another node.

    Some importers name such a node after its output, and then refuse the duplicate. ONNX Runtime saves float16 models
    in this way. It fires on a runtime that has failed on the whole model.
    """
    nodes = list(all_nodes(context.model.graph)) if context.target.knowledge else []
    names = {node.name for node in nodes if node.name}
    for node in (node for node in nodes if not node.name and any(value.name in names for value in node.outputs)):
        for knowledge in [knowledge for knowledge in context.target.knowledge if knowledge.is_live][:1]:
            problem = replace(knowledge.lack("may take two nodes for one"), effect=Effect.HINT)
            yield Defect(problem, label(node), partial(setattr, node, "name", context.editor.fresh_name(node.op_type)))


@repairs
def name_dynamic_sizes(context: Context) -> Iterator[Defect]:
    """Say which `--freeze-shape` to add, for a runtime that needs fixed sizes.

    onnxfix never chooses the sizes itself, since the model would then take no others. No option helps where the model
    computes a length from its data, as speech synthesis does. In both cases no node is probed, which would take long.
    """
    flags = context.target.knowledge and freezing_flags(context.model.graph)
    for knowledge in context.target.knowledge:
        if flags and not knowledge.has(Feature.DYNAMIC_SIZES):
            reason = f"add {flags}, with the sizes that you use in place of N"
            yield Defect(knowledge.lack("needs fixed sizes"), reason=reason, is_forced=knowledge.is_live)
        for node in filter(_is_as_long_as_the_data_says, context.editor.nodes("Range")):
            computes_sizes = all(map(knowledge.has, (Feature.DYNAMIC_SIZES, Feature.CONSTANT_FOLDING)))
            if not computes_sizes and knowledge.problem(node, context.editor.opset):
                problem = knowledge.lack("needs fixed sizes, and the data decides the length of a Range")
                reason = "export the parts before and after it as two models, and pad that length to a fixed one"
                yield Defect(problem, label(node), reason=reason, is_forced=True)


def _is_as_long_as_the_data_says(node: ir.Node) -> bool:
    limit = filter(None, node.inputs[1:2])
    steps = upstream(limit, lambda value: provenance(value) != Provenance.DATA)
    return any(step.op_type in ("ReduceMax", "ReduceSum") for step in steps)


@repairs
def accept_rounding(context: Context) -> Iterator[Defect]:
    """Hold the outputs only to float16's tolerance, since the runtime computes float32 in float16.

    No rewrite can change that, so the user has to agree to it with `--allow-lossy`.
    """
    values = (value for node in all_nodes(context.model.graph) for value in node.outputs)
    if context.target.knowledge and any(value.type == ir.TensorType(ir.DataType.FLOAT) for value in values):
        for lack in _lacking(context, Feature.FLOAT32_PRECISION, "computes float32 in float16"):
            if releases := lack.releases - releases_with(Trait.ROUNDS_FLOAT32):  # such a target promises no more
                problem = Problem("float16", lack.message, Effect.WRONG, releases)
                yield Defect(problem, mend=written_anew, loss="the runtime rounds to float16")

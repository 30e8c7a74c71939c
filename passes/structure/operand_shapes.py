"""Repairs operands of the wrong rank, and reports nodes whose input shapes cannot work."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, all_nodes, constant, dims, label, node_checks, op_name, rank
from onnxfix.graph.inference import inference_error, rejected_at_load, with_input_shapes
from onnxfix.graph.values import element_count
from onnxfix.legality import Problem, Trait, releases_without, validity
from onnxfix.legality.conditions.operands import operand
from onnxfix.passes.structure.operand_size_checks import QUANTIZERS, error_when_run
from onnxfix.rewrite import Context, Defect, repairs

# The positions of the inputs that must be vectors, or scalars. Kernels check for a vector only at run time.
_VECTORS = dict.fromkeys(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Reshape Squeeze TopK""".split(),
    (1,),
) | {"ConstantOfShape": (0,), "Slice": (1, 2, 3, 4)}
_SCALARS = {"Dropout": (1, 2), "Range": (0, 1, 2)}
_FIRST_OPSET_WITH_AXIS = 13
_REAL_SIGNAL = Problem(
    "operand-rank", "STFT's signal lacks its last axis", releases=releases_without(Trait.FORGIVES_THE_FILE)
)
_FIRST_BATCHED_GEMM = 29  # from this opset on, its operands may have more than two axes


@repairs
def reshape_operands(context: Context) -> Iterator[Defect]:
    """Give the input the rank that the operator needs; its elements stay the same.

    This is a scalar where a vector of one is needed, or the reverse. It is also PyTorch's two-dimensional signal for
    STFT, which ONNX Runtime accepts and the standard does not, and the bias of more than two axes that a simplifier
    leaves when it fuses a MatMul and an Add into a Gemm.
    """
    for node in list(all_nodes(context.model.graph)):
        op, mend = op_name(node), partial(_reshape_input, context.editor, node)
        if _has_flat_signal(node):
            yield Defect(_REAL_SIGNAL, label(node), partial(mend, 0, [0, 0, 1]))
        is_batched = (node.version or 1) >= _FIRST_BATCHED_GEMM and any(rank(x) != 2 for x in node.inputs[:2])
        if op == "Gemm" and not is_batched and (matrix := _bias_as_matrix(node)):
            problem = Problem("operand-rank", "Gemm's bias has more than two axes", error="Invalid bias shape")
            yield Defect(problem, label(node), partial(mend, 2, matrix))
        for position, value in enumerate(node.inputs) if op in _VECTORS or op in _SCALARS else ():
            if position in _VECTORS.get(op, ()) and dims(value) == ():
                problem = Problem("operand-rank", f"{op} needs a vector as its input {position}")
                yield Defect(problem, label(node), partial(mend, position, [1]))
            elif position in _SCALARS.get(op, ()) and dims(value) == (1,) and inference_error(node):
                problem = Problem("operand-rank", f"{op} needs a scalar as its input {position}")
                yield Defect(problem, label(node), partial(mend, position, []))


@repairs
def align_channel_parameters(context: Context) -> Iterator[Defect]:
    """Apply the parameters along the axis that has one element for each of them.

    Old exporters give PRelu a flat slope for the channels, which is broadcast along the last axis from opset 7 on.
    Quantization tools leave out the `axis` of a weight's scales, which is then 1. Both fail at run time. Unless the
    input has only one axis, the repair is a guess and needs `--allow-lossy`.
    """
    for node in context.editor.nodes("PRelu", *QUANTIZERS):
        if not (error := error_when_run(node)):
            continue
        shape, parameters = (dims(value) or () for value in node.inputs[:2])
        fitting = [axis for axis, size in enumerate(shape) if (size,) == parameters]
        problem = Problem("operand-rank", f"{node.op_type}'s parameters lie along the wrong axis")
        loss = None if len(shape) == 1 else f"{error}, and it guesses the axis that was meant"
        if node.op_type == "PRelu" and 1 in fitting:
            mend = partial(_reshape_input, context.editor, node, 1, [-1] + [1] * (len(shape) - 2))
            yield Defect(problem, label(node), mend, loss=loss)
        elif node.op_type != "PRelu" and (len(fitting) == 1 or 0 in fitting):  # a weight's filters come first
            yield Defect(problem, label(node), partial(_quantize_along, node, fitting[0]), loss=loss)


@repairs
def name_impossible_shapes(context: Context) -> Iterator[Defect]:
    """Name each node whose inputs do not fit it. Only the model's author knows which shape is the wrong one.

    It fires where the shapes that are known already make a node fail, at load or in every run, so that such a model is
    not called ok.
    """
    graph = context.model.graph
    damaged = {
        node: flaw
        for node in all_nodes(graph)
        if (flaw := _invalid_attribute_or_rank(node, always_runs=node.graph is graph))
    }
    errors = {
        node: error
        for node in all_nodes(graph)
        if (error := damaged.get(node) or inference_error(node) or error_when_run(node))
        and not (validity.violation(node, node.version or 1) or _is_empty_top_k(node))
    }
    at_load = rejected_at_load(graph) if errors else set()
    for node, error in errors.items():
        # Unless the load fails, skip subgraphs, which may never run with these shapes, and errors about ranks, which
        # kernels check less strictly than inference does.
        if node in at_load or node in damaged or (node.graph is graph and "rank" not in error):
            message = "[ShapeInferenceError]" if node in at_load else "Non-zero status code returned while running"
            problem = Problem("damaged", f"{op_name(node)} cannot take its inputs", error=message)
            reason = f"{with_input_shapes(error, node)}; {validity.EXPORT_AGAIN}"
            yield Defect(problem, label(node), reason=reason)


def _invalid_attribute_or_rank(node: ir.Node, *, always_runs: bool) -> str | None:
    if node_checks.malformation(node):  # the legality check reports this
        return None
    flaw = node_checks.bad_attribute(node) or (node_checks.bad_rank(node) if always_runs else None)
    return flaw and f"it {flaw}"


def _has_flat_signal(node: ir.Node) -> bool:
    return op_name(node) == "STFT" and bool(node.inputs) and rank(node.inputs[0]) == 2


def _bias_as_matrix(gemm: ir.Node) -> list[int] | None:
    """The 2-D shape for a Gemm's bias of higher rank, if its extra axes have size 1 or match the product's rows."""
    bias = operand(gemm, 2) if gemm.outputs else None
    shape = dims(bias) or ()
    if bias is None or len(shape) <= 2 or not isinstance(columns := shape[-1], int):
        return None
    rows = element_count(bias) / max(columns, 1)
    fits = set(shape[:-2]) == {1} or rows == (dims(gemm.outputs[0]) or (None,))[0]
    return [-1, columns] if fits else None


def _reshape_input(editor: Editor, node: ir.Node, position: int, shape: list[int]) -> None:
    op, value = Builder(editor.opset), node.inputs[position]
    known = None if 0 in shape else constant(value)
    reshaped = op.Reshape(value, shape) if known is None else op.const(known.reshape(shape))
    editor.insert(op.take(), before=node)
    editor.set_input(node, position, reshaped)


def _quantize_along(node: ir.Node, axis: int) -> None:
    node.attributes["axis"] = ir.AttrInt64("axis", axis)
    if not node.domain:
        node.version = max(node.version or 1, _FIRST_OPSET_WITH_AXIS)


def _is_empty_top_k(node: ir.Node) -> bool:
    """ONNX Runtime runs a TopK of 0 elements, which onnx's inference rejects."""
    count = constant(node.inputs[1]) if op_name(node) == "TopK" and len(node.inputs) == 2 else None
    return count is not None and count.tolist() == [0]

"""Reports faults in how the file is stored. Writing the model again repairs each of them."""

from collections.abc import Iterator

from onnxfix.graph import label, meta_keys, op_name, stored_tensor
from onnxfix.graph.nodes import SMALL
from onnxfix.legality import Problem, Trait, all_releases, releases_with, releases_without
from onnxfix.rewrite import Context, Defect, repairs, written_anew

_EXTERNAL = Problem(
    "storage",
    "a tensor that shape inference reads is in external data",
    error="Cannot parse data from external tensors",
)
# For each operator, the position of the first input whose values decide the shape of the operator's output.
_SHAPE_INPUTS_FROM = dict.fromkeys(
    "BlackmanWindow ConstantOfShape HammingWindow HannWindow MelWeightMatrix Range".split(), 0
) | dict.fromkeys(
    """AffineGrid CenterCropPad Col2Im DFT Expand OneHot Pad ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Reshape Resize STFT Slice Split SplitToSequence Squeeze
    Tile TopK Unsqueeze Upsample""".split(),
    1,
)


@repairs
def rewrite_storage(context: Context) -> Iterator[Defect]:
    """Write the weights to a data file beside the model.

    It fires when the weights are stored in a way that onnxfix can read and the target cannot. Writing them anew is the
    whole repair.
    """
    for fault in context.model.meta.get(meta_keys.FILE_FAULTS, ()):
        tolerant = releases_with(fault.tolerated_with) if fault.tolerated_with else frozenset()
        yield Defect(
            Problem("storage", fault.message, releases=all_releases() - tolerant), fault.where, mend=written_anew
        )


@repairs
def respell_for_checker(context: Context) -> Iterator[Defect]:
    """Write the file in the one spelling that `onnx.checker` accepts.

    ONNX Runtime also reads `ai.onnx` as a node's domain, and takes the last of two metadata entries with one key.
    """
    for fault in context.model.meta.get(meta_keys.MISSPELLINGS, ()):
        yield Defect(Problem("storage", fault, releases=releases_without(Trait.FORGIVES_THE_FILE)), mend=written_anew)


@repairs
def inline_shape_tensors(context: Context) -> Iterator[Defect]:
    """Store small tensors in the model file itself.

    Saving with `size_threshold=0` moves shapes, axes and pads to the data file too, where shape inference cannot read
    them, so no release loads the model.
    """
    for node in context.editor.nodes(*_SHAPE_INPUTS_FROM):
        tensors = map(stored_tensor, node.inputs[_SHAPE_INPUTS_FROM[op_name(node)] :])
        if any(
            tensor is not None and tensor.size < SMALL and tensor.meta.get(meta_keys.EXTERNAL) for tensor in tensors
        ):
            yield Defect(_EXTERNAL, label(node), mend=written_anew)  # the writer keeps these inline

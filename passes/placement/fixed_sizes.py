"""Constant folding for sizes that the model computes in every run although they never change."""

from onnxfix.graph import Editor
from onnxfix.graph.size_folding import fold_sizes
from onnxfix.legality.kinds import MISPLACED
from onnxfix.legality.placement import Layout
from onnxfix.rewrite import relocates


@relocates
def fold_known_sizes(editor: Editor, layout: Layout) -> None:
    """Replace the sizes that never change with constants, and each If that they decide with its branch.

    ONNX Runtime folds a Shape only if all of its sizes are fixed. So a head size that is read from a tensor with a
    dynamic batch is computed on the CPU in every run, and then copied to the GPU.
    """
    if any(crossing.problem.effect and crossing.problem.kind != MISPLACED for crossing in layout.crossings):
        fold_sizes(editor)

"""Faults in how the file is stored, which writing it anew cures."""

from collections.abc import Iterator

from onnxfix.graph import marks
from onnxfix.rewrite import Context, Defect, Stage, repairs
from onnxfix.targets import Problem


@repairs(Stage.STRUCTURE)
def rewrite_storage(context: Context) -> Iterator[Defect]:
    """Write the weights to a data file beside the model."""
    for fault, where in context.model.meta.get(marks.FILE_FAULTS, ()):
        yield Defect(Problem("storage", fault), where, mend=lambda: None)

"""Distinguishes input axes that share a dimension name, since ONNX Runtime does not require them to be equal.

During a repair each such axis has its name with a tag of its own, so that equal names prove equal sizes. Where two of
them are broadcast against each other, the result has both tags. Tags never reach a file or a report.
"""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from onnxfix.graph.values import TAG, Dim, dims, untagged


def tell_apart(graph: ir.Graph) -> None:
    """Tag the names that several axes of the inputs share. Call it before the graph is inferred."""
    counts = Counter(size for value in graph.inputs for size in dims(value) or () if isinstance(size, str))
    shared = {name for name, count in counts.items() if count > 1}
    for position, value in enumerate(graph.inputs):
        if not shared.isdisjoint(sizes := dims(value) or ()):
            tagged = (f"{size}{TAG}{position}.{axis}" if size in shared else size for axis, size in enumerate(sizes))
            value.shape = ir.Shape(tagged)


def joined(left: Dim, right: Dim) -> str | None:
    """The size that two axes of one declared name give when they are broadcast."""
    if not (isinstance(left, str) and isinstance(right, str) and untagged(left) == untagged(right)):
        return None
    name, *tags = left.split(TAG)
    return TAG.join([name, *sorted({*tags, *right.split(TAG)[1:]})])


def as_declared(sizes: Iterable[Dim] | None) -> tuple[Dim, ...] | None:
    """The shape as the file names it, which is what a runtime's optimizer goes by."""
    return None if sizes is None else tuple(map(untagged, sizes))


def without_tags(shape: ir.Shape | None) -> ir.Shape | None:
    names = [] if shape is None else [size if isinstance(size, int) else size.value for size in shape]
    return ir.Shape(map(untagged, names)) if any(TAG in name for name in names if isinstance(name, str)) else shape

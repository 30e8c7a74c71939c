"""Renames symbolic input dimensions that share a name although their sizes may differ."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph.inference import Declaration, declare, declared
from onnxfix.graph.nodes import all_values
from onnxfix.legality import Effect, Problem, Trait, releases_with
from onnxfix.rewrite import Context, Defect, repairs

_SHARED = Problem(
    "names",
    "TensorRT requires input sizes with the same name to be equal, and these may differ",
    Effect.FAILS,
    releases_with(Trait.TIES_DIMENSION_NAMES),
)
_PLACEHOLDER = re.compile(r"[\W_]*(-1|any|dim|dyn|dynamic|none|null|undefined|unk|unknown|var|variable)?[\W_]*", re.I)


@repairs
def name_sizes_apart(context: Context) -> Iterator[Defect]:
    """Give each of these input axes a name of its own.

    Paddle names every unknown size `?`. ONNX Runtime ignores the names, but TensorRT requires sizes of one name to be
    equal, and so would accept only square images. It fires on a repeated placeholder such as `?` or `unk`, and on any
    name that one input has on two axes. Other names that inputs share, such as `batch`, stay.
    """
    graph = context.model.graph
    names = {value: _names(value) for value in graph.inputs if not value.is_initializer()}
    counts = Counter(name for own in names.values() for name in own if name)
    repeated = {name for own in names.values() for name in own if name and own.count(name) > 1}
    misleading = repeated | {name for name, count in counts.items() if count > 1 and _PLACEHOLDER.fullmatch(name)}
    taken = {name for value in all_values(graph) for name in _names(value)} if misleading else set()
    for value, own in names.items():
        if not misleading.isdisjoint(own):
            yield Defect(_SHARED, value.name or "", partial(_rename, value, misleading, taken))


def _names(value: ir.Value) -> list[str | None]:
    shape = (declared(value) or Declaration(None, None)).shape
    return [None if isinstance(size, int) else size.value for size in shape or ()]


def _rename(value: ir.Value, misleading: set[str], taken: set[str | None]) -> None:
    declaration = declared(value)
    assert declaration and declaration.shape
    shape = declaration.shape.copy()
    for axis, name in enumerate(_names(value)):
        if name in misleading:
            candidates = (f"{value.name}_axis{axis}" + "_" * more for more in itertools.count())
            shape[axis] = fresh = next(candidate for candidate in candidates if candidate not in taken)
            taken.add(fresh)
    declare(value, declaration._replace(shape=shape))
    value.shape = shape

"""The keys under which onnxfix stores facts in the `meta` of onnx-ir's objects, and the types of those facts."""

from typing import Literal, NamedTuple

from onnxfix.runtimes import Trait


class Redefinition(NamedTuple):
    """A name that one graph defines twice."""

    name: str
    role: Literal["input", "initializer", "value", "interface"]  # the last: both an input and a computed output
    is_ambiguous: bool  # whether a reader could have meant another definition than the one that it got
    aliases: tuple[str, ...] = ()  # the new names of the other definitions


class FileFault(NamedTuple):
    """A way of storing weights that runtimes refuse."""

    message: str
    where: str
    tolerated_with: Trait | None = None


# On the model.
PINNED_NAMES = "onnxfix.pinned_names"  # set[str]: values that its training graphs refer to
FILE_FAULTS = "onnxfix.file_faults"  # list[FileFault]: saving anew cures each
MISSPELLINGS = "onnxfix.misspellings"  # list[str]: what only onnx.checker refuses; saving anew cures each
OUTER_TYPES = "onnxfix.outer_types"  # list[tuple[str, int]]: element types that subgraphs declare for outer values
REPETITIONS = "onnxfix.repetitions"  # list[tuple[str, bool]]: what was defined twice, and whether differently
RENAMED = "onnxfix.renamed"  # list[Redefinition]
HAS_DATA_FILES = "onnxfix.has_data_files"  # bool: its weights are to be written as external data
STAYS_INLINED = "onnxfix.stays_inlined"  # bool: its local functions are not to be restored

# On a tensor.
EXTERNAL = "onnxfix.external"  # it came from an external data file

# On a value.
SPAN = "onnxfix.span"  # on a value: bounds on its elements, which hold until its type is inferred again
REPLACES = "onnxfix.replaces"  # ir.Value: on a draft's output, until the draft is committed
MODEL_INPUT = "onnxfix.model_input"  # an input of the main graph, not of a subgraph
FROZEN_INPUT = "onnxfix.frozen_input"  # an initializer that is listed as an input only because IR 3 demands it

"""Makes inputs that exercise a model: sizes that fit together, and values that fit their use."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.errors import OnnxfixError
from onnxfix.graph import all_nodes, dims
from onnxfix.graph.freezing import Shapes, frozen_inputs
from onnxfix.graph.values import Array, Dim
from onnxfix.runtimes.runner import Feed
from onnxfix.verification.inputs import sizes
from onnxfix.verification.inputs.roles import Role, role_of
from onnxfix.verification.model_under_test import ModelUnderTest
from onnxfix.verification.narrow_types import is_narrow, is_numpy_type

_MOST_ELEMENTS = 1 << 28
_SMALL_NUMBERS = 8  # integers of unknown use stay below this
PAST_A_BYTE = 300
_SUM = re.compile(r"\s*[\w.]+(\s*\+\s*[\w.]+)+\s*")
_FACTOR = re.compile(r"scale|speed|temperature|sigma|ratio|alpha")
_LENGTH = re.compile(r"len(gth)?s?($|_)")


class NoInputs(Exception):
    """The model has an input that cannot be generated."""


@dataclass(frozen=True)
class Recipe:
    batch: int
    length: int  # of the other dynamic dimensions
    spread: int = 0  # by how much each further dimension name differs from the last
    scale: float = 1.0
    shift: float = 0.0
    flag: bool = True  # the value of boolean switches
    tame: bool = False  # floats in (0, 1) and integers below 2, for models that take nothing else
    large: bool = False  # whether each input has the magnitude that its role suggests
    past: bool = True  # whether a KV cache starts with entries
    is_extreme: bool = False  # an edge case, used only to check the rewrites in one release
    untied: bool = False  # the first input's lengths differ from those of the same names in the other inputs
    reach: int = 0  # if set, integers of unknown use lie between this and its negative
    levels: tuple[float, ...] = ()  # if set, numbers of unknown use are drawn from these


# Each round is tried only if those before it gave too few feeds that the original accepts.
ROUNDS = (
    (Recipe(2, 5, 2), Recipe(3, 8, 1, scale=3, flag=False), Recipe(2, 6, 3, scale=0.03)),
    (Recipe(2, 8), Recipe(1, 7, 2, flag=False), Recipe(1, 12), Recipe(1, 6, past=False), Recipe(1, 1, 2)),
    (Recipe(2, 32), Recipe(1, 64, flag=False), Recipe(2, 4, tame=True), Recipe(1, 32, tame=True, flag=False)),
    (Recipe(1, 224), Recipe(1, 256, flag=False), Recipe(1, 512, tame=True), Recipe(1, 1, tame=True)),
)


class Generator:
    def __init__(self, under_test: ModelUnderTest, shapes: Shapes, seed: int, frozen: Shapes | None = None) -> None:
        self._under_test, model = under_test, under_test.model
        self._inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        self._dims = {value: dims(value) for value in self._inputs} | frozen_inputs(model.graph, frozen or {})
        self._roles = {value: role_of(value) for value in self._inputs}
        self._axes = {value: self._named_axes(value) for value in self._inputs}
        self._has_grouped_attention = any(node.op_type == "GroupQueryAttention" for node in all_nodes(model.graph))
        self._shapes, self._seed, self._made = shapes, seed, 0
        known = {value.name for value in self._inputs} | {dim for value in self._inputs for dim in dims(value) or ()}
        if unknown := sorted(shapes.keys() - known):
            raise OnnxfixError(f"--shape names {unknown[0]!r}, which is neither an input nor a dimension of the model")

    def feed(self, recipe: Recipe, given: Feed | None = None) -> Feed:
        """A feed with the `given` inputs, and generated values for the others."""
        given = given or {}
        self._made += 1
        rng = np.random.default_rng([self._seed, self._made])
        shapes = self._sizes(recipe, given, self._least)
        lengths = [shape[1] for value, shape in shapes.items() if len(shape) > 1 and value not in self._caches]
        past = next(
            (shapes[value][-2] for value in self._caches if not isinstance((self._dims[value] or ())[-2], int)), 0
        )
        # What GroupQueryAttention gives for the padding of a prompt differs by release, and means nothing.
        pads = bool(past or recipe.is_extreme or not self._has_grouped_attention)
        feed = dict(given)
        for value, shape in shapes.items():
            if value.name is not None and value.name not in feed:
                feed[value.name] = self._item(value, shape, _Draw(rng, recipe, min(lengths, default=3), past, pads))
        return feed

    def size(self, recipe: Recipe) -> int:
        """How many elements such a feed has."""
        return sum(map(math.prod, self._sizes(recipe, {}, self._least).values()))

    def activations(self, recipe: Recipe) -> float:
        """How many elements a run on such a feed reads and computes. Infinite if inference cannot tell."""
        return sizes.activations(self._inferred(recipe, self._least))

    @property
    def has_free_sizes(self) -> bool:
        return any(self._free_names())

    @cached_property
    def lengths(self) -> list[str]:
        """The names of the dynamic dimensions that are neither a batch nor a sum of others."""
        free = list(self._free_names())
        plain = (name for name, _ in free if not _SUM.fullmatch(name) and "total" not in name)
        return [name for name in dict.fromkeys(plain) if "batch" not in name.lower() and (name, 0) not in free]

    @property
    def has_tied_lengths(self) -> bool:
        first, *others = self._axes.values() or [()]
        return any(name in first and name in axes for name in self.lengths for axes in others)

    @property
    def has_integers(self) -> bool:
        return any(isinstance(value.type, ir.TensorType) and value.type.dtype.is_integer() for value in self._inputs)

    @property
    def magnitudes(self) -> set[int]:
        return {role.magnitude for role in self._roles.values() if role.magnitude}

    @cached_property
    def _least(self) -> dict[str, int]:
        graph = self._under_test.model.graph
        return sizes.least_lengths(graph, self.lengths, lambda least: self._inferred(Recipe(1, 1), least))

    def _inferred(self, recipe: Recipe, least: Mapping[str, int]) -> ir.Graph:
        shapes = self._sizes(recipe, {}, least)
        tensors = {value.name or "": shape for value, shape in shapes.items() if isinstance(value.type, ir.TensorType)}
        return self._under_test.at_sizes(tensors).graph

    @property
    def _caches(self) -> list[ir.Value]:
        return [v for v in self._inputs if re.search("past|cache", v.name or "") and len(self._dims[v] or ()) >= 3]

    def _item(self, value: ir.Value, shape: tuple[int, ...], draw: "_Draw") -> Any:
        kind = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
        element = kind.elem_type if isinstance(kind, ir.SequenceType) else kind
        if not isinstance(element, ir.TensorType) or not (is_numpy_type(element.dtype) or is_narrow(kind)):
            raise NoInputs(f"onnxfix cannot make values of the type of the input {value.name!r}")
        if math.prod(shape) > _MOST_ELEMENTS:
            raise NoInputs(f"the input {value.name!r} would have more than {_MOST_ELEMENTS:,} elements")
        name, role = (value.name or "").lower(), self._roles[value]
        if isinstance(kind, ir.SequenceType):
            return [draw.tensor(name, role, element.dtype, shape) for _ in range(2)]
        return draw.tensor(name, role, element.dtype, shape)

    def _sizes(self, recipe: Recipe, given: Feed, least: Mapping[str, int]) -> dict[ir.Value, tuple[int, ...]]:
        named: dict[str, int] = {name: size for name, size in self._shapes.items() if isinstance(size, int)}
        fixed: dict[ir.Value, tuple[int, ...]] = {}
        for value in self._inputs:
            stated = np.shape(given[value.name or ""]) if isinstance(given.get(value.name or ""), np.ndarray) else None
            asked = stated if stated is not None else self._shapes.get(value.name or "")
            declared = self._dims[value]
            if asked is not None:
                fixed[value] = (asked,) if isinstance(asked, int) else tuple(asked)
                _require_fit(value, declared, fixed[value])
                named |= {d: n for d, n in zip(self._axes[value], fixed[value], strict=False) if isinstance(d, str)}
            for axis, size in self._roles[value].sizes.items():
                if declared and axis < len(declared) and isinstance(dim := declared[axis], str):
                    named.setdefault(dim, size)

        lengths = [name for name in self.lengths if name not in named]
        for index, name in enumerate(lengths):
            # Rounding up to a multiple keeps the recipes that are meant for a network that halves its image often.
            length = -(-least.get(name, 1) // recipe.length) * recipe.length + recipe.spread * index
            named[name] = 0 if "past" in name and not recipe.past else length
        for name, _ in self._free_names():
            if not _SUM.fullmatch(name) and "total" not in name:
                named.setdefault(name, recipe.batch)
        for name, _ in self._free_names():
            named.setdefault(name, _total(name, named) or recipe.length)
        longer = named | {name: named[name] + 3 for name in lengths if recipe.untied}

        def shape(value: ir.Value) -> tuple[int, ...]:
            known = named if value is self._inputs[0] else longer
            return tuple(dim if isinstance(dim, int) else known[dim] for dim in self._axes[value])

        return {value: fixed[value] if value in fixed else shape(value) for value in self._inputs}

    def _free_names(self) -> Iterator[tuple[str, int]]:
        """Each dimension name, with its axis. A vector's one named axis counts as a length."""
        for value, axes in self._axes.items():
            is_named_vector = len(axes) == 1 and self._dims[value] == axes
            yield from ((dim, axis + is_named_vector) for axis, dim in enumerate(axes) if isinstance(dim, str))

    def _named_axes(self, value: ir.Value) -> tuple[int | str, ...]:
        """A dynamic axis without a name gets the size that a weight demands, or that of the same axis elsewhere."""
        declared, demanded = self._dims[value], self._roles[value].sizes
        if declared is None:
            declared = (None,) * (4 if 1 in demanded else 2)
        return tuple(
            (demanded.get(axis) or demanded.get(axis - len(declared)) or f"axis {axis}") if dim is None else dim
            for axis, dim in enumerate(declared)
        )


def _require_fit(value: ir.Value, declared: tuple[Dim, ...] | None, shape: tuple[int, ...]) -> None:
    fits = declared is None or (
        len(declared) == len(shape) and all(a == b for a, b in zip(declared, shape, strict=True) if isinstance(a, int))
    )
    if not fits:
        raise OnnxfixError(f"the input {value.name!r} has the shape {list(declared or ())}, not {list(shape)}")


def _total(name: str, named: dict[str, int]) -> int:
    """A size such as `past_sequence_length + 1` or `total_sequence_length`: the cache and the new tokens together."""
    past = next((size for key, size in named.items() if "past" in key and "+" not in key), 0)
    new = next((size for key, size in named.items() if "seq" in key and not re.search(r"past|total|\+", key)), 0)
    terms = [term.strip() for term in name.split("+")]
    if "total" in name or (terms[-1] == "1" and "past" in name and new):  # Optimum writes "+ 1" for any length
        return past + new
    return sum(int(term) if term.isdecimal() else named.get(term, 0) for term in terms)


@dataclass(frozen=True)
class _Draw:
    rng: np.random.Generator
    recipe: Recipe
    length: int  # of the shortest sequence among the inputs
    past: int
    pads: bool

    def tensor(self, name: str, role: Role, dtype: ir.DataType, shape: tuple[int, ...]) -> Array:
        if dtype == ir.DataType.STRING:
            return np.asarray(self.rng.choice(np.array(["a", "b c", "Monday", "7"], object), shape), object)
        if (role.is_mask or "mask" in name) and shape and not (dtype.is_floating_point() and len(shape) > 3):
            drawn = self._right_padded(shape)
        elif dtype == ir.DataType.BOOL:
            drawn = np.full(shape, self.recipe.flag) if math.prod(shape) == 1 else self.rng.random(shape) < 0.5
        elif dtype.is_floating_point():
            drawn = self._floats(name, role, shape)
        else:
            drawn = self._integers(name, role, dtype, shape)
        with np.errstate(over="ignore"):
            typed = np.asarray(drawn).astype(dtype.numpy())
        return typed if is_numpy_type(dtype) else typed.astype(np.float32)

    def _right_padded(self, shape: tuple[int, ...]) -> Array:
        """A mask with right padding. All ones would hide a dropped mask, and fused attention needs this form."""
        width = shape[-1]
        if not self.pads:
            return np.ones(shape, bool)
        kept = self.rng.integers(
            min(width, max(1, self.past + 1, width // 2)), max(width, self.past + 2, 2), shape[:-1]
        )
        if kept.size > 1:
            kept.flat[0] = width
        return np.arange(width) < kept[..., None]

    def _floats(self, name: str, role: Role, shape: tuple[int, ...]) -> Array:
        if role.positive or (_FACTOR.search(name) and math.prod(shape) <= _SMALL_NUMBERS):
            return self.rng.uniform(0.7, 1.3, shape)
        if self.recipe.large and role.magnitude:
            return self.rng.standard_normal(shape, np.float32) * role.magnitude
        if self.recipe.levels:
            return np.array(self.recipe.levels)[self.rng.integers(len(self.recipe.levels), size=shape, dtype=np.uint8)]
        if self.recipe.tame:
            return self.rng.uniform(0.05, 0.95, shape)
        return self.rng.standard_normal(shape, np.float32) * self.recipe.scale + self.recipe.shift

    def _integers(self, name: str, role: Role, dtype: ir.DataType, shape: tuple[int, ...]) -> Array:
        if role.below_total is not None:
            return np.full(shape, self.past + self.length - role.below_total)
        if name in ("sr", "sample_rate", "sampling_rate"):
            return np.full(shape, 16000)
        if self.recipe.large and role.magnitude:
            return self.rng.integers(0, min(role.magnitude, int(dtype.max)), shape)
        if "position" in name and shape:
            start = self.past or (0 if self.recipe.tame else 2)
            return np.broadcast_to((start + np.arange(shape[-1])) % (role.limit or 1 << 30), shape)
        if _LENGTH.search(name) and not role.indexes and len(shape) < 2:
            return np.maximum(1, self.length - np.arange(math.prod(shape))).reshape(shape)
        count = math.prod(shape)
        # A small integer tensor may hold sizes, and a large size would exhaust the memory.
        if not (role.indexes or role.positive or role.is_size) and (self.recipe.reach or self.recipe.levels):
            reach = (
                self.recipe.reach if count > _SMALL_NUMBERS else min(self.recipe.reach or _SMALL_NUMBERS, PAST_A_BYTE)
            )
            drawn = (
                self.rng.choice(self.recipe.levels, shape)
                if self.recipe.levels and count > _SMALL_NUMBERS
                else self.rng.integers(-reach, reach + 1, shape)
            )
            return np.asarray(np.clip(np.round(drawn), max(int(dtype.min), -(2**62)), min(int(dtype.max), 2**62)))
        high = role.limit or (max(count, 2) if role.distinct else 2 if self.recipe.tame else _SMALL_NUMBERS)
        if role.indexes and not role.limit and not role.distinct:
            high = min(high, self.length)
        if dtype.bitwidth <= 8 and not role.indexes:
            high = int(dtype.max) + 1
        if role.distinct:  # CUDA races on duplicate positions
            return np.resize(self.rng.choice(high, min(high, count), replace=False), shape)
        if role.positive:
            low = 2 if self.recipe.reach and high > 2 else 1  # a divisor of 1 would hide a wrong division
        else:
            low = -high if dtype.bitwidth <= 8 and dtype.is_signed() and not role.indexes else 0
        return self.rng.integers(low, max(low + 1, min(high, int(dtype.max) + (dtype.bitwidth < 8))), shape)

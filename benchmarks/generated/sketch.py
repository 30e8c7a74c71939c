"""A graph under construction. Each node is computed as it is added, so a recipe sees its operands' values."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from benchmarks.generated.case import Case, declared, reads

TYPES = {
    "float32": 24, "float16": 6, "float64": 4, "int64": 5, "int32": 4, "bool": 2, "uint8": 2,
    "int8": 1, "int16": 1, "uint16": 0.5, "uint32": 0.5, "uint64": 0.5,
}  # fmt: skip
SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8)
RANKS = (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5) * 4 + (6, 7, 9)
MOST_ELEMENTS, LARGEST_VALUE = 2000, 2000
# The reference misreads their older versions, which mean the same for the attributes that the recipes set.
_REFERENCE_FROM = {"BatchNormalization": 15, "GridSample": 20}
_SPELLINGS = {"float32": "float", "float64": "double"}


class Rejected(Exception):
    """The node is invalid at this opset, or its result is no fit ground for a comparison."""


class Tensor(NamedTuple):
    name: str
    array: np.ndarray
    is_exact: bool = True  # nothing was rounded on the way, so a comparison or a Floor has one right answer

    @property
    def shape(self):
        return self.array.shape

    @property
    def rank(self):
        return self.array.ndim

    @property
    def dtype(self):
        return self.array.dtype


def need(condition):
    if not condition:
        raise Rejected


class Sketch:
    def __init__(self, rng, opset):
        self.rng, self.opset = rng, opset
        self.nodes, self._tensors, self._constants, self._results = [], {}, set(), []
        self._sizes = SIZES + (0, 0) * self.chance(0.08)
        self._op = ""

    def grow(self, op, recipe):
        need(onnx.defs.has(op, self.opset) and not onnx.defs.get_schema(op, self.opset).deprecated)
        self._op = op
        recipe(self, op)

    def finish(self):
        dynamic = {size for size in range(9) if self.chance(0.5)} if self.chance(0.5) else ()
        exposed = {tensor.name for tensor in self._results if self.chance(0.1)}
        values = {name: tensor.array for name, tensor in self._tensors.items()}
        sets = map(frozenset, (self._constants, dynamic, exposed))
        return Case(self.opset, tuple(self.nodes), values, *sets, is_annotated=self.chance(0.3))

    def chance(self, share):
        return self.rng.random() < share

    def pick(self, *choices):
        return self.rng.choice(choices)

    def maybe(self, value, since=0):
        """An optional argument."""
        return value if self.opset >= since and self.chance(0.5) else None

    def size(self):
        return self.rng.choice(self._sizes)

    def axis(self, rank):
        return self.spelled(self.rng.randrange(rank), rank)

    def axes(self, rank):
        return [self.spelled(axis, rank) for axis in self.rng.sample(range(rank), self.rng.randint(1, min(3, rank)))]

    def spelled(self, axis, rank):
        return axis - rank if self.opset >= 11 and self.chance(0.4) else axis

    def dtype(self, position=0):
        """One that the operator takes for this input."""
        allowed = self._allowed(position)
        return np.dtype(self.rng.choices(allowed, [TYPES[name] for name in allowed])[0])

    def take(self, *ranks, exact=False, within=(-math.inf, math.inf), position=0):
        """An operand for the operator: mostly the latest result that suits, else a new input."""
        allowed, (low, high) = self._allowed(position), within
        for tensor in reversed(self._results):
            fits = tensor.dtype.name in allowed and (not ranks or tensor.rank in ranks)
            is_within = fits and np.all((tensor.array >= low) & (tensor.array <= high))
            if is_within and (tensor.is_exact or not exact) and self.chance(0.8):
                return tensor
        count = self.rng.choice(ranks or RANKS)
        shape = [self.size() if count < 6 else self.pick(1, 2) for _ in range(count)]
        return self.new(shape, self.dtype(position), max(low, -3), min(high, 3), constant=0.05)

    def beside(self, x, low=-3, high=3, exact=False):
        """An operand that can be broadcast to `x`."""
        twins = [t for t in self._results if (t.shape, t.dtype) == (x.shape, x.dtype) and (t.is_exact or not exact)]
        if twins and low < 0 and self.chance(0.3):
            return self.rng.choice(twins)
        if self.chance(0.2):  # optimizers drop or merge these
            return self.given(np.full([1] * self.rng.randint(0, x.rank + 1), self.pick(0, 1, 1), x.dtype), constant=1)
        return self.new(self.narrower(x.shape), x.dtype, low, high)

    def narrower(self, shape):
        return [self.pick(size, size, 1) for size in shape[self.pick(0, self.rng.randint(0, len(shape))) :]]

    def new(self, shape, dtype, low=-3, high=3, constant=0.6):
        """Floats are multiples of a quarter, so that sums and products are exact in every type."""
        need(math.prod(shape) <= MOST_ELEMENTS)
        dtype = np.dtype(dtype)
        step = 4 if dtype.kind == "f" else 1
        low, high = (0, 1) if dtype.kind == "b" else (max(low, 0) if dtype.kind == "u" else low, high)
        first, last = math.ceil(low * step), math.floor(high * step)
        need(first <= last)
        drawn = [self.rng.randint(first, last) / step for _ in range(math.prod(shape))]
        return self.given(np.reshape(drawn, shape).astype(dtype), constant)

    def given(self, array, constant=0.85):
        """A constant, or else an input that is fed this value."""
        tensor = Tensor(f"t{len(self._tensors)}", np.asarray(array))
        self._tensors[tensor.name] = tensor
        if self.chance(constant):
            self._constants.add(tensor.name)
        return tensor

    def emit(self, op, *operands, outputs=1, rounds=False, as_if=None, **arguments):
        """Add a node. An argument is an attribute or an input, as this opset has it, or else is dropped.

        `as_if` has other attributes that mean the same, for where the reference misreads the node's own.
        """
        schema = onnx.defs.get_schema(op, self.opset)
        arguments = {name: value for name, value in arguments.items() if value is not None}
        attributes = {name: _plain(value) for name, value in arguments.items() if name in schema.attributes}
        named = [arguments.get(formal.name) for formal in schema.inputs[len(operands) :]]
        inputs = [x if x is None or isinstance(x, Tensor) else self.given(_array(x)) for x in (*operands, *named)]
        while inputs and inputs[-1] is None:
            inputs.pop()
        need(all(value != [] for value in attributes.values()))
        names = [f"t{len(self._tensors) + position}" for position in range(outputs)]
        node = helper.make_node(op, [x.name if x else "" for x in inputs], names, f"{op}_{names[0]}", **attributes)
        read = [self._tensors[name] for name in reads(node) if name in self._tensors]
        twin = helper.make_node(op, node.input, names, **(attributes | (as_if or {})))
        arrays = self._computed(schema, twin, {tensor.name: tensor.array for tensor in read})
        is_exact = not rounds and all(tensor.is_exact for tensor in read)
        results = [
            Tensor(n, a, a.dtype.kind != "f" or (is_exact and _is_coarse(a)))
            for n, a in zip(names, arrays, strict=True)
        ]
        self.nodes.append(node)
        self._tensors |= {tensor.name: tensor for tensor in results}
        self._results += reversed(results)
        return results[0]

    def _allowed(self, position):
        formals = onnx.defs.get_schema(self._op, self.opset).inputs
        return [name for name in TYPES if f"tensor({_SPELLINGS.get(name, name)})" in formals[position].types]

    def _computed(self, schema, node, feed):
        """The reference's results, if onnx's inference accepts the node and expects such results."""
        types = {name: declared(name, array, array.shape).type for name, array in feed.items()}
        data = {name: numpy_helper.from_array(array) for name, array in feed.items()}
        imports = [helper.make_opsetid("", self.opset)]
        opset = max(self.opset, _REFERENCE_FROM.get(node.op_type, 0))
        graph = helper.make_graph(
            [node],
            "one",
            [helper.make_value_info(name, kind) for name, kind in types.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output],
        )
        try:
            inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
            with warnings.catch_warnings(action="ignore"):
                arrays = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feed)
        except Exception as error:  # the reference raises anything for what it does not implement
            raise Rejected from error
        need(len(arrays) == len(node.output))
        return [
            _as_inferred(np.array(a, order="C"), inferred[n].tensor_type)
            for n, a in zip(node.output, arrays, strict=True)
        ]


def _as_inferred(array, kind):
    need(array.size <= MOST_ELEMENTS and np.all(np.abs(array.astype("f8")) <= LARGEST_VALUE))
    if kind.HasField("shape"):
        sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in kind.shape.dim]
        need(len(sizes) == array.ndim and all(a in (None, b) for a, b in zip(sizes, array.shape, strict=True)))
    return array.astype(helper.tensor_dtype_to_np_dtype(kind.elem_type)) if kind.elem_type else array


def _is_coarse(array):
    """Whether float16 holds it with bits to spare."""
    return bool(np.all((array * 16 == np.round(array * 16)) & (np.abs(array) < 32)))


def _array(value):
    return np.array(value, np.int64) if isinstance(value, int | list | tuple) else value


def _plain(value):
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

"""The models that `onnxfix learn` tries: the forms that networks use most, and ONNX's own node tests."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxfix import schemas
from onnxfix.legality.example import Example
from onnxfix.probing.limits import TYPES
from onnxfix.signatures import parameter_at

_LEFT_OUT = ("_expanded", "training", "image_decoder")
_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4
_PLAIN_TYPES = {name: onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, name.upper())) for name in TYPES}
_PLAIN_TYPES["float"] = np.dtype(np.float32)


class Case(NamedTuple):
    model: onnx.ModelProto
    feed: Mapping[str, Any]
    expected: list[Any] | None = None

    @property
    def has_unusual_values(self) -> bool:
        """Whether it is about NaN or infinity. A fault that only those show is no reason to refuse the operator."""
        stored = map(onnx.numpy_helper.to_array, self.model.graph.initializer)
        arrays = (a for a in (*self.feed.values(), *stored) if isinstance(a, np.ndarray) and a.dtype.kind == "f")
        return not all(np.isfinite(array).all() for array in arrays)


def _image(node: str, weights: str = "", **given: Any) -> Example:
    return Example(18, f"(float[2, 4, 6, 8] x) => (y) <{weights}> {{ y = {node} }}".replace("<> ", ""), **given)


def _rows(node: str, weights: str = "", **given: Any) -> Example:
    return Example(20, f"(float[2, 5, 8] x) => (y) <{weights}> {{ y = {node} }}".replace("<> ", ""), **given)


def _common_forms() -> Iterator[Example]:
    """The node tests have few ranks, few constant operands, and none of the defaults that exporters spell out."""
    window = "kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]"
    for settings, channels in [("group = 1", 4), ("group = 2", 2), ("group = 4", 1), ("dilations = [2, 2]", 4)]:
        yield _image(f"Conv<{window}, {settings}>(x, w, b)", f"float[4, {channels}, 3, 3] w, float[4] b")
        yield _image(f"ConvTranspose<{window}, {settings}>(x, w)", f"float[4, {channels}, 3, 3] w")
    yield _image("Conv<dilations = [1, 1], group = 1, kernel_shape = [1, 1]>(x, w)", "float[3, 4, 1, 1] w")
    yield _rows("Conv<kernel_shape = [3], pads = [1, 1]>(x, w, b)", "float[4, 5, 3] w, float[4] b")
    yield _rows("ConvTranspose<kernel_shape = [4], strides = [2]>(x, w, b)", "float[5, 4, 4] w, float[4] b")
    for pool in ("MaxPool", "AveragePool"):
        yield _image(f"{pool}<{window}, ceil_mode = 0>(x)")
    for mode, coordinates in [("nearest", "asymmetric"), ("linear", "half_pixel"), ("linear", "align_corners")]:
        settings = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}", nearest_mode = "floor"'
        yield _image(f'Resize<{settings}, cubic_coeff_a = -0.75>(x, "", scales)', scales=[1.0, 1, 2, 2])
        yield _image(f'Resize<{settings}>(x, "", "", sizes)', sizes=[2, 4, 12, 16])
    for form, shapes in [
        (_image, ["", "[1]", "[8]", "[4, 1, 1]", "[1, 4, 1, 1]", "[2, 4, 6, 8]"]),
        (_rows, ["[5, 8]"]),
    ]:
        for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Greater", "Less", "Equal"):
            yield from (form(f"{op}({pair})", f"float{shape} w") for shape in shapes for pair in ("x, w", "w, x"))
    for op in ("Add", "Sub", "Mul", "Div", "MatMul"):
        for left, right in [("2, 4, 6, 6", "2, 1, 6, 6"), ("2, 6, 6", "2, 6, 6"), ("2, 6, 6", "2, 6, 1")]:
            yield Example(18, f"(float[{left}] a, float[{right}] b) => (y) {{ y = {op}(a, b) }}")
    for form, count in [(_image, 4), (_rows, 3)]:
        yield from (
            form(f"MatMul({pair})", f"float[{s}] w") for pair, s in [("x, w", "8, 3"), ("w, x", f"3, {count + 2}")]
        )
        yield form("Pow(x, w)", w=2.0)
        yield form("Clip(x, low, high)", low=0.0, high=0.5)
        yield form("Reshape<allowzero = 0>(x, shape)", shape=[0, -1, 2, 2])
        yield form(f"Transpose<perm = {[0, *range(2, count), 1]}>(x)")
        yield form("Pad(x, pads)", pads=[0] * (count - 1) + [1] + [0] * (count - 1) + [2])
        for axis in (0, 1, -1):
            yield from (form(f"Gather<axis = {axis}>(x, at)", at=at) for at in (1, [1, 0, 1], [[1, 0], [0, 0]]))
            yield from (
                form(f"{op}(x, axes)", axes=[axis]) for op in ("ReduceMean", "ReduceSum", "ReduceMax", "Unsqueeze")
            )
            yield form("Slice(x, starts, ends, axes, steps)", starts=[1], ends=[2**63 - 1], axes=[axis], steps=[1])
            yield from (form(f"Concat<axis = {axis}>({parts})") for parts in ("x, x", "x, x, x"))
            yield form(f"Softmax<axis = {axis}>(x)")
    yield _rows("LayerNormalization<axis = -1, epsilon = 1e-6, stash_type = 1>(x, w, b)", "float[8] w, float[8] b")
    yield _image("PRelu(x, w)", "float[4, 1, 1] w")
    yield Example(18, "(int64[2, 5] at) => (y) <float[9, 8] w> { y = Gather(w, at) }")
    yield Example(18, "(bool[2, 1, 5] c, float[2, 4, 5] x) => (y) { y = Where(c, x, fill) }", fill=-9.0)
    yield Example(
        18, "(float[2, 8] x) => (y) <float[3, 8] w, float[3] b> { y = Gemm<transB = 1, beta = 1.0>(x, w, b) }"
    )


def cases() -> Iterator[Case]:
    """Each node test comes twice: with its parameters as constants, and as it is."""
    from onnx.backend.test.case.node import collect_testcases

    yield from (Case(example.model(), example.feeds()) for example in _common_forms())
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    for test in tests:
        if test.model and test.data_sets and not any(word in test.name for word in _LEFT_OUT):
            inputs, outputs = ([_array(item) for item in side] for side in test.data_sets[0])
            case = Case(
                test.model, dict(zip((one.name for one in test.model.graph.input), inputs, strict=False)), outputs
            )
            stored = _with_constant_parameters(case)
            yield from [stored, case] if len(stored.feed) < len(case.feed) else [case]


def retyped(case: Case) -> Iterator[Case]:
    """A case of one node, with one type constraint after another bound to each of its other types."""
    graph, opset = case.model.graph, next((one.version for one in case.model.opset_import if not one.domain), 0)
    if len(graph.node) != 1 or not (schema := schemas.standard_schema(graph.node[0].op_type, opset)):
        return
    groups: dict[str, list[str]] = {}
    for position, name in enumerate(graph.node[0].input):
        groups.setdefault(parameter_at(schema.inputs, position).type, []).extend(filter(None, [name]))
    for constraint, names in groups.items():
        for name in sorted(schema.constraints.get(constraint, frozenset()) & _PLAIN_TYPES.keys()) if names else ():
            yield _cast(case, names, _PLAIN_TYPES[name])


def conversions() -> Iterator[Case]:
    """The operators whose type an attribute sets: a ConstantOfShape of each type, and a Cast between each two."""
    for source in _PLAIN_TYPES:
        filling = f"(int64[2] x) => (y) {{ y = ConstantOfShape<value = {source}[1] {{1}}>(x) }}"
        yield Case(Example(20, filling).model(), {"x": np.array([2, 3], np.int64)})
        for result in _PLAIN_TYPES.values():
            code = onnx.helper.np_dtype_to_tensor_dtype(result)
            example = Example(13, f"({source}[2, 3] x) => (y) {{ y = Cast<to = {code}>(x) }}", x=[0, 1, 2, 3, 7, 100])
            yield Case(example.model(), example.feeds())


def _array(item: Any) -> Any:
    if isinstance(item, onnx.TensorProto):
        return onnx.numpy_helper.to_array(item)
    return np.asarray(item) if isinstance(item, np.generic) else item


def _with_constant_parameters(case: Case) -> Case:
    """An input stays an input if it is like the first one in type, rank and leading size."""

    def kind(item: Any) -> object:
        return (item.dtype, item.ndim, item.shape[:1]) if isinstance(item, np.ndarray) else None

    model, first = onnx.ModelProto.FromString(case.model.SerializeToString()), next(iter(case.feed.values()), None)
    feed = {name: item for name, item in case.feed.items() if kind(item) in (None, kind(first))}
    for given in [given for given in model.graph.input if given.name in case.feed.keys() - feed.keys()]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(case.feed[given.name], given.name))
        model.graph.input.remove(given)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS)
    return Case(model, feed, case.expected)


def _cast(case: Case, names: list[str], dtype: np.dtype[Any]) -> Case:
    """Floats become integers from 1 to 3, which neither overflow nor divide by zero."""

    def cast(array: Any) -> Any:
        is_to_integer = array.dtype.kind == "f" and dtype.kind in "iu"
        if is_to_integer and array.ndim:
            return (1 + np.floor(np.abs(np.nan_to_num(array, posinf=0, neginf=0)) * 3 % 3)).astype(dtype)
        return np.asarray(np.abs(array) if dtype.kind == "u" and array.dtype.kind == "i" else array).astype(dtype)

    model, feed = onnx.ModelProto.FromString(case.model.SerializeToString()), dict(case.feed)
    for given in (one for one in model.graph.input if one.name in names and isinstance(feed.get(one.name), np.ndarray)):
        given.type.tensor_type.elem_type, feed[given.name] = (
            onnx.helper.np_dtype_to_tensor_dtype(dtype),
            cast(feed[given.name]),
        )
    for weight in (one for one in model.graph.initializer if one.name in names):
        weight.CopyFrom(onnx.numpy_helper.from_array(cast(onnx.numpy_helper.to_array(weight)), weight.name))
    for output in model.graph.output:
        output.ClearField("type")
    return Case(model, feed)

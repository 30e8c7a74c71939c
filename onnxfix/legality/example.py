"""A small model that reproduces a quirk, in a notation short enough to write inside the quirk's definition."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

from onnxfix import schemas

_DOMAINS = {"com.microsoft": 1, "com.microsoft.nchwc": 1, "com.ms.internal.nhwc": 1, "ai.onnx.ml": 3}
_DYNAMIC_SIZE = 3


class Example:
    """`Example(13, "(float[n, 4] x) => (y) <float[4, 2] w> { y = MatMul(x, w) }", n=0)`: a graph in ONNX's text format.

    A keyword gives the values of an input, a weight or an output, or the size of a dynamic dimension. Inputs, and the
    weights that are declared between `<` and `>`, are otherwise random. Nothing is parsed until it is asked for.
    """

    def __init__(self, opset: int, text: str, /, **given: ArrayLike) -> None:
        self.opset, self.text, self.given = opset, text, given

    def model(self) -> onnx.ModelProto:
        model = onnx.parser.parse_model(f"{self._header()} example {self.text}")
        graph = model.graph
        computed = {name for node in graph.node for name in node.output}
        for info in [info for info in graph.value_info if info.name not in computed]:
            graph.initializer.append(onnx.numpy_helper.from_array(self._values(info), info.name))
            graph.value_info.remove(info)
        defined = computed | {info.name for info in graph.input} | {weight.name for weight in graph.initializer}
        for name in sorted({name for node in graph.node for name in node.input if name} - defined):
            graph.initializer.append(onnx.numpy_helper.from_array(_as_weight(self.given[name]), name))
        _type_outputs(model)
        return model

    def feeds(self) -> dict[str, NDArray[Any]]:
        return {info.name: self._values(info) for info in self.model().graph.input}

    def expected(self) -> list[NDArray[Any]] | None:
        """The outputs, if they are all given: for an example that ONNX's own evaluator gets wrong."""
        outputs = self.model().graph.output
        return [self._values(info) for info in outputs] if all(info.name in self.given for info in outputs) else None

    def _header(self) -> str:
        imports = {"": self.opset} | {
            domain: version for domain, version in _DOMAINS.items() if re.search(rf"{domain}\.[A-Z]", self.text)
        }
        listed = ", ".join(f'"{domain}": {version}' for domain, version in imports.items())
        ir_version = max(7, schemas.ir_of(self.opset))
        return f"<ir_version: {ir_version}, opset_import: [{listed}]>"

    def _values(self, info: onnx.ValueInfoProto) -> NDArray[Any]:
        """The given values, or else random ones: floats of both signs, or integers from 0 to 3."""
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        shape = list(self._sizes(info))
        if info.name in self.given:
            values = np.asarray(self.given[info.name]).astype(dtype)
            return values if _fits(values, info) else np.resize(values, shape)
        random = np.random.default_rng(list(info.name.encode()))
        if dtype.kind in "biu":
            return np.asarray(random.integers(0, 2 if dtype.kind == "b" else 4, shape)).astype(dtype)
        return np.asarray(random.standard_normal(shape)).astype(dtype)

    def _sizes(self, info: onnx.ValueInfoProto) -> Iterator[int]:
        for dim in info.type.tensor_type.shape.dim:
            given = self.given.get(dim.dim_param, _DYNAMIC_SIZE)
            yield dim.dim_value if dim.HasField("dim_value") else np.asarray(given).item()


def _fits(values: NDArray[Any], info: onnx.ValueInfoProto) -> bool:
    dims = info.type.tensor_type.shape.dim
    pairs = zip(dims, values.shape, strict=False)
    if not info.type.tensor_type.HasField("shape"):
        return True
    return values.ndim == len(dims) and all(dim.dim_value == size for dim, size in pairs if dim.HasField("dim_value"))


def _as_weight(given: ArrayLike) -> NDArray[Any]:
    """Python's numbers become float32 and int64."""
    values = np.asarray(given)
    if isinstance(given, np.ndarray | np.generic) or values.dtype.kind not in "fi":
        return values
    return values.astype(np.float32 if values.dtype.kind == "f" else np.int64)


def _type_outputs(model: onnx.ModelProto) -> None:
    """An output that is written without a type gets the inferred one, or else that of the first input."""
    inferred = onnx.shape_inference.infer_shapes(model).graph
    types = {info.name: info.type for info in itertools.chain(inferred.output, inferred.value_info)}
    for output in model.graph.output:
        if output.type.WhichOneof("value"):
            continue
        if (found := types[output.name]).WhichOneof("value"):
            output.type.CopyFrom(found)
        else:
            output.type.tensor_type.elem_type = model.graph.input[0].type.tensor_type.elem_type

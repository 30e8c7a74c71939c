"""One-node models of any operator, version and type, made from ONNX's node tests."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxfix import schemas
from onnxfix.graph.values import Array
from onnxfix.legality.example import Example
from onnxfix.signatures import Schema, parameter_at

_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "output_dtype")
_FORMER_NAMES = {"constant_value": "value", "K": "k", "input_mean": "mean", "input_var": "var"}  # of inputs
_BRANCH = "{name} = {name}_graph () => (float[2] {name}_y) {{ {name}_y = {op}(x) }}"

# Where the node tests have no case, or none that TensorRT could take.
_OWN = [
    Example(21, "(float[2, 4] x) => (y) { y = QuantizeLinear(x, s, z) }", s=0.5, z=np.int8(0)),
    Example(21, "(int8[2, 4] x) => (y) { y = DequantizeLinear(x, s, z) }", s=0.5, z=np.int8(0)),
    Example(21, "(float[1, 2, 4, 4] x) => (y) <float[2, 2, 3, 3] w, float[2] b> { y = Conv(x, w, b) }"),
    Example(21, "(float[1, 2, 4, 4] x) => (y) <float[2, 2, 3, 3] w, float[2] b> { y = ConvTranspose(x, w, b) }"),
    Example(21, "(float[1, 2, 4, 4] x) => (y) { y = GlobalLpPool(x) }"),
    Example(21, "(float[2, 4] x) => (y) { y = LpNormalization(x) }"),
    Example(21, "(float[1, 2, 4] x) => (y) <float[4] g, float[4] b> { y = LayerNormalization(x, g, b) }"),
    Example(21, "(float[2, 4] x) => (y) { y = RandomNormalLike<dtype = 1>(x) }"),
    Example(21, "(float[2, 4] x) => (y) { y = RandomUniformLike<dtype = 1>(x) }"),
    Example(21, "() => (y) { y = RandomNormal<dtype = 1, shape = [2]>() }"),
    Example(21, "() => (y) { y = RandomUniform<dtype = 1, shape = [2]>() }"),
    Example(21, "(float[2] x, float[2] z) => (y) { y = CastLike(x, z) }"),
    Example(21, "(float[2] x, float[2] z) => (y) { y = Mod<fmod = 1>(x, z) }"),
    Example(
        21, "(float[3, 1, 4] x) => (y) <float[1, 8, 4] w, float[1, 8, 2] r> { y = LSTM<hidden_size = 2>(x, w, r) }"
    ),
    Example(21, "(float[1, 16, 1] x) => (y) <float[8] w> { y = STFT(x, step, w, length) }", step=4, length=8),
    Example(21, "(float[2] x) => (y) { y = Dropout(x, ratio, training) }", ratio=0.5, training=False),
    Example(21, "() => (y) { y = Range(start, limit, delta) }", start=0, limit=3, delta=1),
    Example(
        21,
        """(int64 n, bool c, float[2] x) => (float[2] y) {
            y = Loop<body = g (int64 i, bool go, float[2] a) => (bool on, float[2] b) {
                on = Not(go) b = Abs(a)
            }>(n, c, x)
        }""",
    ),
    Example(21, "(float[1, 1, 2, 2] x) => (y) { y = Resize(x, , s) }", s=[1.0, 1, 2, 2]),
    Example(
        21,
        f"(bool c) => (y) <float[2] x> {{ y = If<{_BRANCH.format(name='then_branch', op='Abs')}, "
        f"{_BRANCH.format(name='else_branch', op='Neg')}>(c) }}",
    ),
]


@dataclass(frozen=True)
class Sample:
    """A node with values for its inputs, which are named as the schema names them."""

    op: str
    opset: int
    attributes: Mapping[str, onnx.AttributeProto]
    inputs: list[tuple[str, Array]]
    outputs: int
    weights: tuple[onnx.TensorProto, ...] = ()  # what only its subgraphs read

    @property
    def schema(self) -> Schema:
        found = schemas.standard_schema(self.op, self.opset)
        assert found
        return found

    def at(self, opset: int) -> "Sample":
        """The sample at another opset: unknown parts are dropped, and inputs may become attributes."""
        schema = replace(self, opset=opset).schema
        attributes = {name: found for name, found in self.attributes.items() if name in schema.attributes}
        formals, inputs = {formal.name for formal in schema.inputs}, []
        for position, (name, array) in enumerate(self.inputs):
            name = name if name in formals else _FORMER_NAMES.get(name, name)
            if formal := schema.attributes.get(name):
                content = array.ravel().tolist() if formal.type.endswith("S") else array.item()
                attributes[formal.name] = helper.make_attribute(formal.name, content)
            elif name in formals or not position:
                inputs.append((name if name in formals else schema.inputs[0].name, array))
        return replace(self, opset=opset, attributes=attributes, inputs=inputs)

    @property
    def constraints(self) -> list[str]:
        """The type constraints that `typed` can bind."""
        given = {name for name, _ in self.inputs}
        keys = [formal.type for formal in self.schema.inputs if formal.name in given and not self._has_graphs]
        keys += [self.schema.outputs[0].type] * bool(self._type_attribute)
        return [key for key in dict.fromkeys(keys) if key in self.schema.constraints]

    def typed(self, binding: Mapping[str, str]) -> "Sample":
        dtypes = {key: onnx.TensorProto.DataType.Value(name.upper()) for key, name in binding.items()}
        keys = {formal.name: formal.type for formal in self.schema.inputs}

        def cast(array: Array, key: str) -> Array:
            return array.astype(helper.tensor_dtype_to_np_dtype(dtypes[key])) if key in dtypes else array

        attributes, key = dict(self.attributes), self.schema.outputs[0].type
        if (name := self._type_attribute) and key in dtypes:
            content: Any = dtypes[key]
            if name == "value":
                content = numpy_helper.from_array(cast(numpy_helper.to_array(attributes[name].t), key))
            attributes[name] = helper.make_attribute(name, content)
        return replace(self, attributes=attributes, inputs=[(n, cast(array, keys[n])) for n, array in self.inputs])

    def model(self, constants: Collection[str]) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """A model with these inputs as weights, and a feed for the others. Raises `ValueError` if it is invalid."""
        values = {f"{name}_{position}": (name, array) for position, (name, array) in enumerate(self.inputs)}
        names = [
            value
            for formal in self.schema.inputs
            for value in [value for value, (name, _) in values.items() if name == formal.name] or [""]
        ]
        while names and not names[-1]:
            names.pop()
        node = helper.make_node(self.op, names, [f"result_{position}" for position in range(self.outputs)])
        node.attribute.extend(self.attributes.values())
        feed = {value: array for value, (name, array) in values.items() if name not in constants}
        graph = helper.make_graph(
            [node],
            "sample",
            [
                helper.make_tensor_value_info(value, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
                for value, array in feed.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in node.output],
            [*self.weights, *(numpy_helper.from_array(a, v) for v, (_, a) in values.items() if v not in feed)],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)])
        try:
            model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        except onnx.shape_inference.InferenceError as error:
            raise ValueError(error) from error
        for output in model.graph.output:  # the oldest versions infer nothing
            if not output.type.tensor_type.elem_type and self.inputs:
                output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(self.inputs[0][1].dtype)
        return model, {name: array for name, array in feed.items() if array.dtype.isbuiltin == 1}

    @property
    def _has_graphs(self) -> bool:
        return any(found.type == onnx.AttributeProto.GRAPH for found in self.attributes.values())

    @property
    def _type_attribute(self) -> str | None:
        if "value" in self.attributes and self.attributes["value"].HasField("t"):
            return "value"
        is_free = self.schema.outputs[0].type not in {formal.type for formal in self.schema.inputs}
        return next((name for name in _TYPE_ATTRIBUTES if name in self.schema.attributes and is_free), None)


def by_operator() -> dict[str, list[Sample]]:
    """Each operator's samples: ours first, then node tests by most inputs, fewest outputs and fewest attributes."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = [(case.model, case.data_sets[0][0]) for case in collect_testcases() if case.model and case.data_sets]
    tests = filter(None, (_sample(model, list(inputs)) for model, inputs in cases))
    ranked = sorted(tests, key=lambda one: (-len({name for name, _ in one.inputs}), one.outputs, len(one.attributes)))
    found = defaultdict(list)
    for sample in [*filter(None, (_sample(own.model(), list(own.feeds().values())) for own in _OWN)), *ranked]:
        found[sample.op].append(sample)
    return dict(found)


def _sample(model: onnx.ModelProto, inputs: list[Any]) -> Sample | None:
    (node, *others), graph, opset = model.graph.node, model.graph, model.opset_import[0].version
    schema = None if others or node.domain else schemas.standard_schema(node.op_type, opset)
    arrays = {info.name: item for info, item in zip(graph.input, inputs, strict=True)}
    arrays |= {weight.name: weight for weight in graph.initializer}
    arrays = {name: numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for name, x in arrays.items()}
    if schema is None or not all(isinstance(x, np.ndarray | np.generic) and x.size for x in arrays.values()):
        return None
    named = [
        (parameter_at(schema.inputs, position).name, np.asarray(arrays[name]))
        for position, name in enumerate(node.input)
        if name
    ]
    weights = tuple(weight for weight in graph.initializer if weight.name not in node.input)
    return Sample(node.op_type, opset, {a.name: a for a in node.attribute}, named, len(node.output), weights)

"""The small models that show a runtime's limits which belong to no node."""

from pathlib import Path

import numpy as np
import onnx

from onnxfix.legality.knowledge import Feature
from onnxfix.probing.probes import Probe

TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 double".split()

_X = np.array([[1, 2, 3], [4, 0, 2]], np.float32)
_FIXED = "(float[2, 3] x) => (float[2, 3] y)"
_DOUBLING = "{ y = Add(x, x) }"
_FUNCTION = '<domain: "local", opset_import: ["": OPSET]> Twice (a) => (b) { b = Add(a, a) }'

# Each model computes 2 * x.
_MODELS = {
    Feature.DYNAMIC_SIZES: f"(float[n, 3] x) => (float[n, 3] y) {_DOUBLING}",
    Feature.EXTERNAL_DATA: f"{_FIXED} <float[2, 3] w = {{1, 2, 3, 4, 0, 2}}> {{ y = Add(x, w) }}",
    Feature.LOCAL_FUNCTIONS: f"{_FIXED} {{ y = local.Twice(x) }} {_FUNCTION}",
    Feature.CONSTANT_FOLDING: f"""{_FIXED}
        <int64[2] front = {{0, 1}}, int64[2] one = {{1, 1}}, int64[2] zero = {{0, 0}}> {{
        shape = Shape(x)  sizes = Gather(shape, front)  same = Equal(sizes, zero)  chosen = Where(same, one, sizes)
        product = Mul(chosen, one)  reshaped = Reshape(x, product)  y = Add(reshaped, x) }}""",
    Feature.IF: f"""{_FIXED} <float zero = {{0}}> {{
        total = ReduceSum<keepdims = 0>(x)  positive = Greater(total, zero)
        y = If<then_branch = yes () => (float[2, 3] a) {{ a = Add(x, x) }},
               else_branch = no () => (float[2, 3] b) {{ b = Mul(x, x) }}>(positive) }}""",
    Feature.LOOP: f"""{_FIXED} <int64 once = {{1}}, bool always = {{1}}> {{
        y = Loop<body = step (int64 i, bool go, float[2, 3] a) => (bool on, float[2, 3] b) {{
            on = Identity(go)  b = Add(a, a) }}>(once, always, x) }}""",
    Feature.SCAN: f"""{_FIXED} <float[3] first = {{0, 0, 0}}> {{
        last, y = Scan<num_scan_inputs = 1, body = step (float[3] state, float[3] a) => (float[3] next, float[3] b) {{
            next = Add(state, a)  b = Add(a, a) }}>(first, x) }}""",
}


def addition(ir_version: int, opset: int) -> Probe:
    """What every runtime can do."""
    model = _parsed("(float[2, 3] x, float[2, 3] w) => (float[2, 3] y) { y = Add(x, w) }", ir_version, opset)
    return Probe(model, {"x": _X, "w": _X + 1}, [2 * _X + 1])


def company(ir_version: int, opset: int) -> Probe:
    """A little real work, so that a provider finds the model worth taking."""
    nodes = "a = Conv(x, w)  b = Relu(a)  c = Conv(b, w)  y = Relu(c)"
    text = f"(float[1, 1, 2, 3] x) => (float[1, 1, 2, 3] y) <float[1, 1, 1, 1] w = {{1}}> {{ {nodes} }}"
    return Probe(_parsed(text, ir_version, opset), {"x": _X[None, None]}, [_X[None, None]])


def probes_for(feature: str, ir_version: int, opset: int, folder: Path) -> list[Probe]:
    """The runtime has the feature if any of these works."""
    if feature == Feature.FLOAT32_PRECISION:  # float16 has no 2049, and its error there is beyond the tolerance
        large = np.full_like(_X, 2048)
        return [Probe(addition(ir_version, opset).model, {"x": large + 1, "w": 4 - large}, [np.full_like(_X, 5)])]
    if feature in TYPES:
        code = getattr(onnx.TensorProto, feature.upper())
        text = f"(float[2, 3] x) => ({feature}[2, 3] y) {{ y = Cast<to = {code}>(x) }}"
        typed = _X.astype(onnx.helper.tensor_dtype_to_np_dtype(code))
        return [Probe(_parsed(text, ir_version, opset), {"x": _X}, [typed])]
    if feature not in _MODELS:
        return []
    model = _parsed(_MODELS[Feature(feature)], ir_version, opset)
    if feature == Feature.EXTERNAL_DATA:
        (folder / "weights.data").write_bytes(_X.tobytes())
        (weight,) = model.graph.initializer
        weight.CopyFrom(onnx.numpy_helper.from_array(_X, weight.name))
        onnx.external_data_helper.set_external_data(weight, "weights.data", 0, _X.nbytes)
        weight.ClearField("raw_data")
    return [Probe(model, {"x": _X}, [2 * _X])]


def _parsed(text: str, ir_version: int, opset: int) -> onnx.ModelProto:
    imports = f'"": {opset}' + ', "local": 1' * ("local." in text)
    header = f"<ir_version: {ir_version}, opset_import: [{imports}]>"
    model = onnx.parser.parse_model(f"{header} probe {text.replace('OPSET', str(opset))}")
    for index, node in enumerate(model.graph.node):
        node.name = f"node_{index}"
    return model

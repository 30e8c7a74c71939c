"""Small float16 models, spelled as exporters do, and judged by running one node at a time."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxfix
from tests.helpers import parse, run, with_weights

RNG = np.random.default_rng(0)
NOISE = RNG.standard_normal((8, 64))
CONSTANTS = {
    "w": RNG.standard_normal((64, 64)) / 8,
    "gain": RNG.standard_normal(64),
    "frequencies": 1e4 ** -(np.arange(64) / 64),
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "small": 2.0**-6,
    "tiny": 2.0**-14,
    "large": 200.0,
    "last": np.array([-1]),
    "first": np.array(0),
    "steps": np.array(12),
    "many": np.array(60),
    "yes": np.array(True),
}
TYPES = {"float16": "float16", "float32": "float", "int64": "int64", "uint8": "uint8", "bool": "bool"}


def model_of(body, x, outputs="float16[?, ?] y", dtype=np.float16):
    """With float32, it is the same graph on the same rounded constants."""
    text = f"g ({TYPES[x.dtype.name]}{list(x.shape)} x) => ({outputs}) {{ {body.replace(';', ' ')} }}"
    if dtype == np.float32:
        text = text.replace("float16", "float").replace("to = 10", "to = 1")
    arrays = {name: np.asarray(value) for name, value in CONSTANTS.items() if name in body}
    arrays = {name: a.astype(np.float16).astype(dtype) if a.dtype.kind == "f" else a for name, a in arrays.items()}
    return with_weights(parse(text, com_microsoft=1), **arrays)


def node_by_node(model, graph, values):
    """A session for each node rounds each result to its own type, as a GPU does."""
    values = values | {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        bodies, given = {one.name: one.g for one in node.attribute}, [values.get(name) for name in node.input]
        if node.op_type == "If":
            results = node_by_node(model, bodies["then_branch" if given[0] else "else_branch"], values)
        elif node.op_type == "Loop":
            results, names = given[2:], [one.name for one in bodies["body"].input]
            for step in range(given[0]):
                state = dict(zip(names, [np.array(step), np.array(True), *results], strict=True))
                results = node_by_node(model, bodies["body"], values | state)[1:]
        elif node.op_type == "Scan":
            results, names = given[:1], [one.name for one in bodies["body"].input]
            for row in given[1]:
                results = node_by_node(model, bodies["body"], values | dict(zip(names, [*results, row], strict=True)))
        else:
            feed = {name: values[name] for name in node.input if name}
            kinds = {name: helper.np_dtype_to_tensor_dtype(a.dtype) for name, a in feed.items()}
            inputs = [helper.make_tensor_value_info(name, kinds[name], a.shape) for name, a in feed.items()]
            alone = helper.make_graph([node], "g", inputs, list(map(helper.make_empty_tensor_value_info, node.output)))
            results = run(helper.make_model(alone, opset_imports=model.opset_import, ir_version=8), feed)
        values |= dict(zip(node.output, results, strict=True))
    return [values[output.name] for output in graph.output]


def is_right(model, x, wanted):
    """Whether the first output is within 2% of its scale."""
    got = node_by_node(model, model.graph, {"x": x})[0]
    return np.abs(got.astype(float) - wanted).max() <= 0.02 * np.abs(wanted).max()


def repaired(model, tmp_path, **options):
    onnx.save(model, tmp_path / "in.onnx")
    result = onnxfix.repair(tmp_path / "in.onnx", target="cuda@1.32", prove=False, debug=True, **options)
    assert result.exit_code == 0
    result.save(tmp_path / "out.onnx")
    return onnx.load(tmp_path / "out.onnx"), result.changed


def cured(body, x, tmp_path, outputs="float16[?, ?] y", **options):
    wide = x.astype(np.float32) if x.dtype == np.float16 else x
    wanted = run(model_of(body, wide, outputs, np.float32), {"x": wide})[0]
    model = model_of(body, x, outputs)
    assert not is_right(model, x, wanted)
    model, _ = repaired(model, tmp_path, **options)
    assert is_right(model, x, wanted)
    return model


def noise(scale, offset=0):
    return (NOISE * scale + offset).astype(np.float16)


def types_read_by(model, op_type):
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {one.name: one.type.tensor_type.elem_type for one in (*graph.input, *graph.value_info)}
    return {types[node.input[0]] for node in graph.node if node.op_type == op_type}


NORMALIZED = "r = Sqrt(v); y = Div(x, r)"
ANGLES = "a = Mul(p, frequencies); y = Sin(a)"
PATTERNS = {
    "variance from two means": (
        """m = ReduceMean<axes = [-1]>(x); s = Mul(x, x); q = ReduceMean<axes = [-1]>(s); n = Mul(m, m); v = Sub(q, n)
        r = Sqrt(v); d = Sub(x, m); y = Div(d, r)""",
        noise(1, 40),
    ),
    "weighted squares": (f"s = Mul(x, x); q = Mul(s, small); v = ReduceSum(q, last); {NORMALIZED}", noise(300)),
    "ReduceSumSquare": (f"v = ReduceSumSquare<axes = [-1]>(x); {NORMALIZED}", noise(100)),
    "exponent behind CastLike": (
        f"e = CastLike(two, x); s = Pow(x, e); v = ReduceMean<axes = [-1]>(s); {NORMALIZED}",
        noise(300),
    ),
    "mean square as a sum and a factor": ("s = Mul(x, x); v = ReduceSum(s, last); y = Mul(v, small)", noise(100)),
    "softmax by a reciprocal": ("e = Exp(x); s = ReduceSum(e, last); r = Reciprocal(s); y = Mul(e, r)", noise(5)),
    "attention divided last": ("e = Exp(x); s = ReduceSum(e, last); o = MatMul(e, w); y = Div(o, s)", noise(6)),
    "sigmoid as a quotient of Exps": ("e = Exp(x); s = Add(e, one); y = Div(e, s)", noise(6)),
    "logarithm of a sigmoid": ("e = Exp(x); s = Add(e, one); r = Reciprocal(s); y = Log(r)", noise(6)),
    "float16 timestep": (f"p = Identity(x); {ANGLES}", np.float16([[981], [501]])),
    "float32 timestep": (f"h = Cast<to = 10>(x); p = Unsqueeze(h, last); {ANGLES}", np.float32([981.3, 501.2])),
    "positions counted from a mask": (
        f"h = Cast<to = 10>(x); p = CumSum(h, first); {ANGLES}",
        np.ones((3000, 1), bool),
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_is_cured_once_and_without_a_run(name, tmp_path):
    model = cured(*PATTERNS[name], tmp_path, verify=False)
    assert not repaired(model, tmp_path, verify=False)[1]


def test_distances_are_ranked_in_float32(tmp_path):
    body = "s = Mul(x, x); d = ReduceSum(s, last); y = ArgMax(d)"
    cured(body, noise(100), tmp_path, "int64[?, ?] y", verify=False)


def test_an_index_keeps_its_last_digits(tmp_path):
    x = np.array([[30011]])
    model = model_of("h = Cast<to = 10>(x); m = Mul(h, half); f = Floor(m); y = Cast<to = 7>(f)", x, "int64[?, ?] y")
    model, _ = repaired(model, tmp_path, verify=False)
    assert node_by_node(model, model.graph, {"x": x})[0].item() == 15005


CENTRED = "p = MatMul(v, w); m = ReduceMean<axes = [-1]>(p); y = Sub(p, m)"
HEALTHY = {
    "softmax as JAX spells it": """m = ReduceMax<axes = [-1], keepdims = 0>(x); c = Max(m, zero); u = Unsqueeze(c, last)
        d = Sub(x, u); e = Exp(d); s = ReduceSum(e, last); y = Div(e, s)""",
    "Gaussian kernel": "q = Mul(x, x); n = Neg(q); e = Exp(n); s = ReduceSum(e, last); y = Div(e, s)",
    "ELU before a layer": f"n = Min(x, zero); e = Exp(n); v = Sub(e, one); {CENTRED}",
    "SiLU": "n = Neg(x); e = Exp(n); s = Add(e, one); y = Div(x, s)",
    "sigmoid": "n = Neg(x); e = Exp(n); s = Add(one, e); r = Reciprocal(s); y = Mul(x, r)",
    "Snake": "s = Sin(x); q = Pow(s, two); v = Add(x, q); m = ReduceMean<axes = [-1]>(v); y = Sub(v, m)",
    "polynomial before a layer": f"q = Mul(x, x); v = Add(q, x); {CENTRED}",
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_is_unchanged(name, tmp_path):
    assert not repaired(model_of(HEALTHY[name], noise(1)), tmp_path, verify=False)[1]


CONTROL_FLOW = {
    "If": """u = If(yes) <then_branch = t () => (float16[8, 64] a) { a = Mul(x, large) },
        else_branch = e () => (float16[8, 64] b) { b = Tanh(x) }>""",
    "Loop": """u = Loop(steps, yes, x) <body = b (int64 i, bool c, float16[8, 64] v) => (bool d, float16[8, 64] o) {
        d = Identity(c); o = Add(v, x) }>""",
    "Scan": """u = Scan(x, x) <num_scan_inputs = 1, body = b (float16[8, 64] v, float16[64] r) => (float16[8, 64] o) {
        a = Abs(r); m = Mul(a, two); o = Add(v, m) }>""",
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_a_wide_tensor_leaves_a_subgraph_in_float32(name, tmp_path):
    x = noise(3000)
    cured(f"{CONTROL_FLOW[name]}; y = LayerNormalization(u, gain)", x, tmp_path, inputs={"x": x})


def test_a_sum_that_a_loop_carries_to_an_output_keeps_its_digits(tmp_path):
    body = """y = Loop(many, yes, x) <body = b (int64 i, bool c, float16[8, 64] v) => (bool d, float16[8, 64] o) {
        d = Identity(c); o = Add(v, half) }>"""
    x = noise(1, 1100)
    cured(body, x, tmp_path, inputs={"x": x})


def test_einsum_is_scaled_and_stays_float16(tmp_path):
    body, x = 's = Einsum<equation = "id,jd->ij">(x, x); t = Mul(s, tiny); y = Softmax(t)', noise(40)
    assert types_read_by(cured(body, x, tmp_path, inputs={"x": x}), "Einsum") == {onnx.TensorProto.FLOAT16}


def test_an_output_is_rounded_for_the_nodes_that_read_it(tmp_path):
    x = np.uint8([[255], [201]])
    body = "h = Cast<to = 10>(x); p = Mul(h, two); a = Mul(p, frequencies); y = Sin(a)"
    cured(body, x, tmp_path, "float16[?, ?] y, float16[?, ?] a", inputs={"x": x})

"""Building, running and comparing models, independently of onnxfix's own verification."""

import collections
import copy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import onnxfix
from onnxfix.runtimes.ort.tables import VERSIONS, table

FIXTURES = Path(__file__).parent.parent / "fixtures"
OLD, NEWEST = "1.17.1", table(VERSIONS[-1]).version  # the two real releases that tests install


def parse(graph, opset=17, ir_version=8, **domains):
    """A model from ONNX's text format, with or without a header. `com_microsoft=1` imports that domain."""
    if not graph.lstrip().startswith(("<", "#")):
        imports = {"": opset} | {name.replace("_", "."): version for name, version in domains.items()}
        listed = ", ".join(f'"{domain}": {version}' for domain, version in imports.items())
        graph = f"<ir_version: {ir_version}, opset_import: [{listed}]>\n{graph}"
    return onnx.parser.parse_model(graph)


def with_weights(model, **arrays):
    """Give the model these initializers, in place of any inputs of the same names."""
    kept = [info for info in model.graph.input if info.name not in arrays]
    del model.graph.input[:]
    model.graph.input.extend(kept)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in arrays.items())
    return model


def random_feeds(model, seed=0, **given):
    """Floats of both signs and small natural numbers. Each dynamic dimension gets a size of its own."""
    rng = np.random.default_rng(seed)
    sizes = collections.defaultdict(lambda: 2 + len(sizes))
    weights = {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for info in model.graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        shape = [
            d.dim_value if d.HasField("dim_value") else sizes[d.dim_param] for d in info.type.tensor_type.shape.dim
        ]
        if info.name in given:
            feeds[info.name] = np.asarray(given[info.name], dtype)
        elif info.name not in weights:
            drawn = (
                rng.standard_normal(shape)
                if dtype.kind == "f"
                else rng.integers(0, 2 if dtype.kind == "b" else 4, shape)
            )
            feeds[info.name] = np.asarray(drawn).astype(dtype)
    return feeds


def run(model, feeds, optimize=False):
    """The outputs on the installed ONNX Runtime's CPU provider."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def assert_same(got, want, tolerance=1e-5):
    """Equal types and shapes, and values within `tolerance` times the largest expected one."""
    assert len(got) == len(want)
    for actual, expected in zip(got, want, strict=True):
        if isinstance(expected, list):
            assert_same(actual, expected, tolerance)
            continue
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1e-3))
            share = max(tolerance, 5e-3) if expected.dtype == np.float16 else tolerance
            np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), rtol=0, atol=share * scale)
        else:
            np.testing.assert_array_equal(actual, expected)


def repaired(model, target, **options):
    """The repaired ModelProto, which must meet the target."""
    result = onnxfix.repair(model, target=target, verify=False, **options)
    assert result.ok, [(finding.message, finding.reason) for finding in result.remaining]
    return result.model


def refusal(model, target, **options):
    """Why the model cannot meet the target."""
    result = onnxfix.repair(model, target=target, verify=False, **options)
    assert not result.ok
    return " | ".join(f"{finding.message}: {finding.reason}" for finding in result.remaining)


def ops(model):
    """How often each operator occurs, in subgraphs and functions too."""

    def within(nodes):
        for node in nodes:
            yield node.op_type
            for attribute in node.attribute:
                yield from within(attribute.g.node)

    return collections.Counter(within([*model.graph.node, *(n for function in model.functions for n in function.node)]))


def opset(model):
    return next(entry.version for entry in model.opset_import if not entry.domain)


def load_case(name, folder="cases"):
    """The inputs and expected outputs in `fixtures/FOLDER/NAME.npz`."""
    with np.load(FIXTURES / folder / f"{name}.npz") as arrays:
        feeds = {key[3:]: arrays[key] for key in arrays if key.startswith("in:")}
        return feeds, [arrays[key] for key in arrays if key.startswith("out:")]


def saved(model, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(copy.deepcopy(model), path, **options)
    return path


def dense(ir_version=11, seed=0):
    """Two layers with weights that are large enough to stay on disk. IR 11 is too new for old releases."""
    rng = np.random.default_rng(seed)
    model = parse(
        "g (float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, a) r = Relu(h) y = MatMul(r, b) }", 13, ir_version
    )
    return with_weights(model, a=rng.standard_normal((64, 64), "f4"), b=rng.standard_normal((64, 64), "f4"))


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

"""One-node models from arrays, for comparing a rewrite with the kernel that it replaces."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.helpers import assert_same, repaired, run

rng = np.random.default_rng(0)


def reseed():
    """As a module's `setup_function`, gives each test the same numbers whichever tests ran before it."""
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


def codes(dtype, *shape):
    """Quantized values. int8 ones stay within 7 bits, where the CPU's AVX2 kernels cannot saturate."""
    low, high = (-60, 60) if np.dtype(dtype).kind == "i" else (0, 256)
    return np.asarray(rng.integers(low, high, shape)).astype(dtype)


def scales(*shape, about=0.02):
    return np.asarray(about * (0.5 + rng.random(shape)), np.float32)


def floats(*shape):
    return np.asarray(rng.standard_normal(shape), np.float32)


def single_node(op, operands, *, fed=(0,), outputs=1, opset=17, **attributes):
    """The model and its feeds. The operands at the positions `fed` are inputs; the others are initializers."""
    domain, _, op_type = op.rpartition("::")
    names = ["" if operand is None else f"in{position}" for position, operand in enumerate(operands)]
    arrays = {name: np.asarray(operand) for name, operand in zip(names, operands, strict=True) if name}
    feeds = {names[position]: arrays.pop(names[position]) for position in fed}
    results = [f"out{position}" for position in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        op_type,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    imports = [helper.make_opsetid("", opset), *([helper.make_opsetid(domain, 1)] if domain else [])]
    return helper.make_model(graph, opset_imports=imports, ir_version=8 if opset < 19 else 10), feeds


def with_outputs_like(model, arrays):
    for info, array in zip(model.graph.output, arrays, strict=True):
        info.type.CopyFrom(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape))
    return model


def assert_same_codes(got, want, tolerance=1e-5):
    """Like `assert_same`, but a few 8-bit values may lie on the other side of a rounding boundary."""
    for actual, expected in zip(got, want, strict=True):
        if expected.dtype in (np.int8, np.uint8):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            assert len(np.unique(expected)) > 2, "saturated outputs would hide a difference"
            steps = np.abs(actual.astype(int) - expected)
            assert steps.max() <= 1
            assert np.count_nonzero(steps) <= 1 + steps.size // 20
        else:
            assert_same([actual], [expected], tolerance)


def assert_rewritten(model, feeds, target, want=None, tolerance=1e-5, **options):
    """The repair changes the model, and computes `want`: by default, what ONNX Runtime's own kernel does."""
    want = run(model, feeds) if want is None else want
    fixed = repaired(with_outputs_like(model, want), target, **options)
    assert fixed.graph != model.graph
    if not any(node.domain for node in fixed.graph.node):
        onnx.checker.check_model(fixed, full_check=True)
    for optimize in (False, True):
        assert_same_codes(run(fixed, feeds, optimize), want, tolerance)
    return fixed

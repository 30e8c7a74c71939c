import numpy as np
import pytest

import onnxfix
from tests.helpers import assert_same, ops, opset, parse, random_feeds, repaired, run
from tests.passes.forms import RNG, Fixed, Node, floats

REDUCTIONS = ["none", "add", "mul", "max", "min"]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("spell", [Fixed, np.asarray])
def test_scatter_nd_with_repeated_and_negative_indices(reduction, depth, spell):
    data, indices = floats(3, 4, 5), RNG.integers(-3, 3, (2, 8, depth))
    updates = Fixed(floats(2, 8, *data.shape[depth:]))
    for dynamic in ([], [0] if reduction == "none" or spell is Fixed else []):
        Node("ScatterND", data, spell(indices), updates, reduction=reduction, dynamic=dynamic).check(
            "scatter-by-gather"
        )


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("spell", [Fixed, np.asarray])
def test_scatter_elements_into_a_larger_tensor(reduction, axis, spell):
    indices = spell(RNG.integers(-3, 3, (2, 3, 4)).astype(np.int32))
    for dynamic in ([], [0, 2] if reduction == "none" else []):
        node = Node(
            "ScatterElements",
            floats(3, 4, 5),
            indices,
            floats(2, 3, 4),
            axis=axis,
            reduction=reduction,
            dynamic=dynamic,
        )
        node.check("scatter-by-gather")


def test_every_update_goes_to_one_place():
    updates = np.arange(2**40, 2**40 + 8)
    node = Node("ScatterElements", np.array([5, 6]), np.ones(8, np.int64), updates, reduction="add")
    node.check("scatter-by-gather", np.array([5, 6 + updates.sum()]))


@pytest.mark.parametrize("dynamic", [[], [0]])
def test_no_updates(dynamic):
    data = floats(3, 4)
    node = Node("ScatterND", data, np.zeros((0, 1), np.int64), floats(0, 4), dynamic=dynamic)
    node.check("scatter-by-gather", data)


def test_a_scatter_stays_on_the_gpu_in_a_model_that_needs_opset_18():
    model = parse(
        """g (float[4, n] x, float[2, n] new, int64[1] axes) => (float[a, b] y) <int64[2, 1] at = {3, 1}> {
          written = ScatterND (x, at, new)
          y = ReduceMax (written, axes)
        }""",
        opset=18,
    )
    result, feeds = repaired(model, "cuda@1.17"), random_feeds(model, axes=[1])
    assert opset(result) == 18
    assert not ops(result).keys() & {"ScatterND", "TopK"}
    assert_same(run(result, feeds), run(model, feeds))


@pytest.mark.parametrize(("target", "is_right"), [("cuda@1.29", False), ("cuda@1.30", True), ("cpu@1.29", True)])
def test_integer_sums_are_not_left_to_a_kernel_that_adds_them_as_floats(target, is_right):
    ones = np.ones(3, np.int32)
    model = Node("ScatterElements", ones, ones, ones, reduction="add", opset=18).model
    assert onnxfix.check(model, target=target).ok == is_right


@pytest.mark.parametrize("kind", "Sum Prod Max Min L1 L2 SumSquare LogSum LogSumExp".split())
def test_reductions_over_nothing(kind):
    x = floats(2, 3) + 4 * (kind == "LogSum")
    for axes in (None, Fixed([], np.int64)):
        Node(f"Reduce{kind}", x, axes, noop_with_empty_axes=1, dynamic=[0]).check("reduce-nothing")
    for axes in (None, Fixed([1]), Fixed([-1]), [-2, 0]):
        for keepdims in (0, 1):
            Node(f"Reduce{kind}", floats(2, 0, 3), axes, keepdims=keepdims, dynamic=[2]).check("reduce-nothing")


@pytest.mark.parametrize(
    ("op_type", "extreme"),
    [
        ("ReduceMax", np.False_),
        ("ReduceMin", np.True_),
        ("ReduceMax", np.int8(-128)),
        ("ReduceMin", np.int64(2**63 - 1)),
    ],
)
def test_the_extreme_of_nothing_is_the_limit_of_the_type(op_type, extreme):
    node = Node(op_type, np.zeros((2, 0), extreme.dtype), Fixed([1]), opset=20)
    node.check("reduce-nothing", np.full((2, 1), extreme))
    assert not onnxfix.check(node.model, target="cpu@1.26").ok

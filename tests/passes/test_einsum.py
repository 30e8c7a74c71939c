"""An Einsum of one operand, which releases before 1.25 cannot always run."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import assert_same, ops, parse, random_feeds, repaired, run


def lone(equation, kind="float"):
    return parse(f'g ({kind}[2, 3, 4] x) => ({kind}[?, ?] y) {{ y = Einsum<equation = "{equation}">(x) }}')


@pytest.mark.parametrize("kind", ["float", "double", "int32"])
@pytest.mark.parametrize("equation", ["ijk->ki", "ijk->kj", "...jk->k...", "ij...->j..."])
def test_a_sum_over_an_inner_axis_is_spelled_out_where_the_rest_is_reordered(equation, kind):
    model = lone(equation, kind)
    feeds = random_feeds(model)
    result = repaired(model, "cpu@1.24")
    assert "Einsum" not in ops(result)
    assert_same(run(result, feeds), [np.einsum(equation, feeds["x"])])
    assert onnxfix.check(model, target="cpu@1.25").ok


@pytest.mark.parametrize("equation", ["ijk->ji", "ijk->ik", "i...k->...k"])
def test_the_other_sums_are_left_alone(equation):
    assert onnxfix.check(lone(equation), target="cpu@1.24").ok

"""A repair adds no copy between host and device that it could avoid."""

import pytest

import onnxfix
from tests.helpers import ops, parse, repaired
from tests.test_fixtures import REPAIRED, Fixture, each

UNAVOIDABLE = {
    "grouped-matmul-by-sorting/an-idle-group": "the data decides how many tokens each product has",
}


@each(REPAIRED)
def test_a_repair_adds_no_copy(path):
    fixture = Fixture(path)
    result = onnxfix.repair(fixture.model, target=["cuda@1.17", "cuda@1.32"], verify=False, **fixture.options)
    adds_copies = result.ok and len(result.copies_after) > len(result.copies_before)
    assert adds_copies == (f"{path.parent.name}/{path.stem}" in UNAVOIDABLE)


@onnxfix.rewrites("acme::Head", opset=13)
def head(op, node):
    """Keep as many columns as the largest count says, or as the counts have."""
    x, counts = node.inputs
    yield op.Slice(x, [0], op.ReduceMax(op.Reshape(counts, [-1])), [1])
    yield op.Slice(x, [0], op.Gather(op.Shape(counts), [1]), [1])


@pytest.mark.parametrize(("target", "reads_data"), [("cpu@1.17", True), ("cuda@1.17", False)])
def test_an_offer_that_reads_nothing_back_is_preferred(target, reads_data):
    model = parse("g (float[n, 8] x, int64[n, m] counts) => (float[n, k] y) { y = acme.Head(x, counts) }", 13, acme=1)
    assert ("ReduceMax" in ops(repaired(model, target, passes=[head]))) == reads_data

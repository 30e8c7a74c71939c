"""A quirk lies in its provider's package, and sees the constants that ONNX Runtime folds."""

import numpy as np
import pytest

from onnxfix import api
from onnxfix.legality import RUNTIMES
from onnxfix.legality.example import Example
from onnxfix.runtimes.runtime import quirks_in
from tests.helpers import assert_same, repaired, run


def test_no_quirk_of_one_provider_is_among_the_shared_ones():
    # cuda-graph has CUDA's kernels, so the two count as one provider.
    providers = [
        (quirk.message, {RUNTIMES[release.runtime].kernels for release in quirk.on})
        for quirk in quirks_in("onnxfix.runtimes.ort.quirks")
    ]
    assert providers
    assert not [(message, names) for message, names in providers if len(names) < 2]


@pytest.mark.parametrize(
    ("opset", "node", "scales", "target", "words"),
    [
        (13, 'Resize<mode = "linear">(x, "", scales)', [2, 1, 2, 2], "cpu@1.23", "only along the spatial axes"),
        (9, "Upsample(x, scales)", [1, 1, 1.5, 1.5], "cuda@1.23", "rounds its scales up"),
    ],
)
def test_scales_behind_a_cast_are_seen(opset, node, scales, target, words):
    signature = "(float[2, 2, 4, 4] x) => (y)"
    cast = Example(opset, f"{signature} {{ scales = Cast<to = 1>(half) y = {node} }}", half=np.float16(scales))
    assert any(words in finding.message for finding in api.check(cast.model(), target=target).remaining)
    plain = Example(opset, f"{signature} {{ y = {node} }}", scales=np.float32(scales))
    assert_same(run(repaired(cast.model(), target), cast.feeds()), run(repaired(plain.model(), target), cast.feeds()))


def test_a_mask_behind_a_cast_that_hides_nothing_is_no_fault():
    text = "(float[1, 2, 3, 8] q) => (y) { mask = Cast<to = 9>(ones) y = Attention(q, q, q, mask) }"
    assert not api.check(Example(23, text, ones=np.ones((3, 3), np.float32)).model(), target="cpu@1.23").remaining

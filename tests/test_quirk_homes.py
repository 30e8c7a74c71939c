"""A quirk lies in the package where someone would look for it."""

from onnxfix.legality import RUNTIMES
from onnxfix.runtimes.runtime import quirks_in


def test_no_quirk_of_one_provider_is_among_the_shared_ones():
    # cuda-graph has CUDA's kernels, so the two count as one provider.
    providers = [
        (quirk.message, {RUNTIMES[release.runtime].kernels for release in quirk.on})
        for quirk in quirks_in("onnxfix.runtimes.ort.quirks")
    ]
    assert providers
    assert not [(message, names) for message, names in providers if len(names) < 2]

"""In real releases, each founding failure exists before the repair and is gone after it."""

import pytest

import onnxfix
from onnxfix.runtimes import RunFailure
from tests.helpers import FIXTURES, NEWEST, OLD, assert_same, load_case

BOTH = (OLD, NEWEST)

# model, provider, releases, and what goes wrong: words of the error, or the operator that is stranded
FAILURES = [
    ("cases/fusedconv_no_activation", "cuda", BOTH, "No attribute with name:'activation'is defined"),
    ("cases/fusedconv_leakyrelu", "cuda", BOTH, "unsupported conv activation mode"),
    ("cases/scatternd_opset16", "cuda", [OLD], "ScatterND"),
    ("cases/gridsample_opset16", "cuda", [OLD], "GridSample"),
    ("cases/baked_memcpy", "cpu", [OLD], "Could not find an implementation for MemcpyToHost(1)"),
    ("cases/unused_opset_import", "cpu", [OLD], "Opset 5 is under development"),
    ("cases/ir_version_too_new", "cpu", [OLD], "Unsupported model IR version: 11"),
    ("networks/gpt", "cuda", [OLD], "ScatterND"),
    ("networks/gpt-saved-by-cuda-1.17", "cpu", [OLD], "Could not find an implementation for Memcpy"),
]


def trouble(runner, path, provider):
    try:
        return " ".join(runner.place(path, provider).stranded)
    except RunFailure as failure:
        return str(failure)


@pytest.mark.parametrize(("name", "provider", "versions", "words"), FAILURES)
def test_the_failure_exists_and_is_foreseen(release, name, provider, versions, words):
    path = FIXTURES / f"{name}.onnx"
    for version in versions:
        assert words in trouble(release(version), path, provider)
        assert not onnxfix.check(path, target=f"{provider}@{version}").ok


@pytest.mark.parametrize("version", BOTH)
@pytest.mark.parametrize("name", sorted({name for name, *_ in FAILURES}))
def test_the_failure_is_gone(release, tmp_path, name, version):
    result = onnxfix.repair(FIXTURES / f"{name}.onnx", verify=False)
    out = result.save(tmp_path / "out.onnx")
    folder, stem = name.split("/")
    feeds, expected = load_case(stem.split("-")[0], folder)

    assert result.ok and not result.remaining
    assert trouble(release(version), out, "cuda") == ""
    assert_same(release(version).run(out, [feeds])[0], expected, 5e-5)

import json

import pytest

import onnxfix
from onnxfix.legality import Target
from onnxfix.runtimes.ort import provider
from onnxfix.runtimes.ort.releases import releases
from onnxfix.runtimes.ort.tables import DATA, VERSIONS, Kernel, generate, table
from onnxfix.runtimes.versions import Version, spans
from tests.helpers import NEWEST, OLD, parse


def names(text):
    return spans(Target.parse(text).releases)


def test_each_minor_release_has_a_table():
    assert [release.minor for release in VERSIONS] == list(range(16, VERSIONS[-1].minor + 1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cuda@1.17", ["cuda 1.17"]),
        (" CPU@1.17.3", ["cpu 1.17"]),
        ("cuda@1.30+", [f"cuda 1.30-{VERSIONS[-1]}"]),
        (["cpu@1.16", "cpu@1.17,cpu@1.20", "onnx@17"], ["cpu 1.16-1.17", "cpu 1.20", "onnx"]),
        ("portable", [f"cpu 1.16-{VERSIONS[-1]}", f"cuda 1.16-{VERSIONS[-1]}"]),
    ],
)
def test_targets_name_runtimes(text, expected):
    assert names(text) == expected


@pytest.mark.parametrize("text", ["", "tpu", "cuda@", "cuda@1", "cuda@1.15", "cuda+", "onnx@x", "onnx@3", "cpu@1.17++"])
def test_bad_targets_are_refused(text):
    with pytest.raises(onnxfix.OnnxfixError, match="target"):
        Target.parse(text)


@pytest.mark.parametrize(("installed", "judged"), [("1.20.2", "1.20"), (None, VERSIONS[-1]), ("1.99.0", VERSIONS[-1])])
def test_a_bare_provider_means_the_installed_release(monkeypatch, installed, judged):
    monkeypatch.setattr(provider, "installed_version", lambda: installed)
    assert names("cuda") == [f"cuda {judged}"]
    assert any("newer than the tables" in note for note in Target.parse("cuda").notes) == (installed == "1.99.0")


def test_a_range_is_proved_at_its_two_ends():
    assert Target.parse("cuda@1.17.0+").range_ends == (("cuda", "1.17.0"), ("cuda", NEWEST))
    assert Target.parse("cpu@1.17").range_ends == (("cpu", OLD),)


def test_an_open_ended_kernel_serves_only_its_own_version():
    assert [Kernel(13, None, {}).serves(since) for since in (11, 13, 16)] == [False, True, False]
    assert [Kernel(13, 18, {}).serves(since) for since in (11, 13, 16, 19)] == [False, True, True, False]


def test_portable_tolerates_a_stranded_node_and_a_named_release_does_not():
    model = parse("g (float[3, 3] x) => (float y) { y = Det(x) }")
    everywhere = onnxfix.check(model)
    assert everywhere.ok and everywhere.before["cuda@1.17"].stranded == 1
    assert not onnxfix.check(model, target="cuda@1.17").ok
    assert onnxfix.check(model, target="cpu@1.17").remaining == ()


def test_a_node_that_is_folded_at_load_is_not_stranded():
    model = parse("g (float[2] x) => (float[2] y) <float[2, 2] m = {1, 2, 3, 4}> { d = Det(m) y = Mul(x, d) }")
    assert onnxfix.check(model, target="cuda@1.17").ok


def test_runtimes_select_by_provider_and_range():
    assert spans(releases("cuda", first="1.18", last="1.20")) == ["cuda 1.18-1.20", "cuda-graph 1.18-1.20"]


@pytest.mark.parametrize("version", [OLD, NEWEST])
def test_the_shipped_table_is_what_the_release_says(release, version):
    shipped = (DATA / f"{Version.parse(version)}.json").read_text()
    fresh = json.loads(generate.render(generate.read_table(release(version))))
    assert table(Version.parse(version)).version == version
    # The CPU's kernel list depends on the processor.
    assert [fresh[key] for key in ("ir", "opsets")] == [json.loads(shipped)[key] for key in ("ir", "opsets")]
    assert [fresh[key].keys() for key in ("cuda", "schemas")] == [
        json.loads(shipped)[key].keys() for key in ("cuda", "schemas")
    ]

"""With the quirks off, every fault is an unknown one: it has to be seen in the release, found, and repaired."""

import json

import numpy as np
import onnx
import pytest

import onnxfix
from benchmarks import rediscovery
from onnxfix.driver import experiments
from onnxfix.legality.quirk import quirks_of
from onnxfix.runtimes import RunFailure, Unavailable
from onnxfix.runtimes.install import environments
from tests.helpers import FIXTURES, NEWEST, OLD, assert_same, ops, parse, random_feeds, run, saved, with_weights

SHIELDED = FIXTURES / "passes" / "shield-pad-from-pooling" / "negative-maximum.onnxtxt"
SCATTER = FIXTURES / "cases" / "scatternd_opset16.onnx"
EVEN_LRN = parse("g (float[2, 6, 3, 3] x) => (float[2, 6, 3, 3] y) { a = Neg(x) b = LRN<size = 2>(a) y = Tanh(b) }")


@pytest.fixture(autouse=True)
def no_quirks(release):
    release(OLD)
    with rediscovery.without_quirks():
        yield


@pytest.mark.parametrize(
    "words",
    [
        "no recurrent layer takes layout=1",
        "keeps a last pooling window",
        "into the wrong axis of a MatMul",
        "CUDA has no kernel for select_last_index",
        "pooling works out SAME padding as if there were no dilations",
        "drops a Cast that truncates or wraps",  # wrong only beside its neighbour, and at every level
        "may move a Transpose across a Pad or Resize",  # no copy stops that
        "a reduction fails when the data leaves it no elements",
    ],
)
def test_a_known_fault_is_rediscovered_and_repaired(words):
    quirks = [quirk for quirk in quirks_of(*rediscovery.PORTABLE) if words in quirk.message][:1]
    assert [outcome for _, _, outcome, _ in rediscovery.outcomes(quirks, [OLD])] == ["repaired"]


@pytest.mark.parametrize(
    ("words", "outcome"),
    [
        ("ReduceSum rounds the caller's int64", "repaired"),  # another form sides with ONNX's reference
        ("takes every packed zero point for 8", "found"),  # only its decomposition disagrees
    ],
)
def test_a_release_that_agrees_with_itself_is_not_believed(words, outcome):
    quirks = [quirk for quirk in quirks_of(*rediscovery.PORTABLE) if words in quirk.message][:1]
    assert [found for _, _, found, _ in rediscovery.outcomes(quirks, [NEWEST])] == [outcome]


def test_an_optimizer_bug_gets_one_copy_where_its_nodes_meet(release, tmp_path):
    assert onnxfix.check(SHIELDED, "cpu@1.17").ok
    result = onnxfix.repair(model := parse(SHIELDED.read_text()), "cpu@1.17", prove=True)
    assert result.ok and "Pad then MaxPool" in result.fixed[0].message and result.fixed[0].upgrade is None
    assert ops(result.model) - ops(model) == {"Concat": 1}
    feeds = random_feeds(model)
    assert_same(release(OLD).run(result.save(tmp_path / "out.onnx"), [feeds])[0], run(model, feeds))


def test_a_fault_of_a_rewrites_own_node_is_listed_among_the_fixes():
    model = parse("""g (float[2, 3, n] x, float[1, 9, 3] r) => (float[1, 3, 3] y) <float[1, 9, 0] w = {}> {
        "", y = GRU<hidden_size = 3, linear_before_reset = 1>(x, w, r) }""")
    feed = {"x": np.zeros((2, 3, 0), "f4"), "r": np.ones((1, 9, 3), "f4")}
    result = onnxfix.repair(model, f"cuda@{OLD}", prove=True, inputs=feed, device="cpu")
    assert result.ok and {finding.message.split()[-1] for finding in result.fixed} >= {"GRU", "MatMul"}


def test_where_nothing_helps_the_report_names_the_node_the_error_and_the_reproducer(release, cli, tmp_path):
    flags = "-t", "cpu@1.17", "--skip", "lrn-by-slices", "--save-repro", tmp_path / "repro", "--format", "json"
    code, out, _ = cli("repair", saved(EVEN_LRN, tmp_path / "in.onnx"), tmp_path / "out.onnx", *flags)
    (finding,) = json.loads(out)["remaining"]
    assert code == 1 and finding["where"] == ["b"] and "% 2 == 1" in finding["error"]
    assert ops(onnx.load(tmp_path / "repro" / "fault.onnx")) == {"LRN": 1}
    with pytest.raises(RunFailure, match="% 2 == 1"):
        release(OLD).place(tmp_path / "repro" / "fault.onnx", "cpu")


def test_the_session_option_is_named_when_the_budget_is_spent(monkeypatch):
    monkeypatch.setattr(experiments, "MOST_TRIALS", 1)
    result = onnxfix.repair(SHIELDED, target="cpu@1.17", prove=True)
    (finding,) = result.remaining
    assert result.exit_code == 1 and "gave up" in finding.reason and '["Pad_Fusion"]' in finding.reason


def test_a_failure_is_presumed_in_every_release_until_one_is_tried():
    untried = onnxfix.repair(EVEN_LRN, skip=["lrn-by-slices"])
    assert untried.exit_code == 1 and {status.effect for status in untried.after.values()} == {"fails"}
    tried = onnxfix.check(SHIELDED, "cpu@1.17+", prove=True)
    assert [tried.before[f"cpu@{minor}"].effect for minor in ("1.17", "1.25", NEWEST[:4])] == ["wrong", "wrong", "ok"]


def test_a_dry_run_goes_on_past_a_read_back():
    model = parse(
        """g (int32[4, 3] x, bool[4] keep, int64[1, 1] at, int32[1, 3] new) => (int32[n, 3] y) {
        kept = Compress<axis = 0>(x, keep) y = ScatterND<reduction = "add">(kept, at, new) }""",
        18,
    )
    feeds = random_feeds(model, keep=[1, 0, 1, 1], at=[[1]])
    report = onnxfix.check(model, f"cuda@{NEWEST}", prove=True, inputs=feeds, device="cpu")
    (finding,) = report.remaining
    assert finding.where == ("y",) and "not implemented for ScatterND" in finding.error
    assert ("dry-run-cuda", False) in {(claim.kind, claim.holds) for claim in report.verification.claims}


def test_the_last_line_says_what_ok_is_worth(cli, tmp_path):
    def last_line(*flags):
        return cli("repair", SCATTER, tmp_path / "out.onnx", "--device", "cpu", *flags).out.splitlines()[-1]

    assert last_line("-t", "cpu@1.17").endswith(f"It was run in cpu@{OLD}. You can deploy it.")
    assert f"It was dry-run in cuda@{OLD}; run on the CPU of ORT {OLD}. Next, run it" in last_line("-t", "cuda@1.17")
    assert "It was judged by onnxfix's tables alone. Next, run it" in last_line("-t", "cpu@1.17", "--no-prove")


def test_offline_it_still_repairs_and_the_api_downloads_nothing(cli, tmp_path, monkeypatch):
    asked = []

    def offline(name, requirements, progress, **_):
        asked.append(requirements[0])
        raise Unavailable("no network")

    monkeypatch.setenv("ONNXFIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(environments, "install", offline)
    assert onnxfix.repair(SCATTER, "cuda@1.17.3").ok and not asked
    code, out, _ = cli("repair", SCATTER, tmp_path / "out.onnx", "-t", "cuda@1.17.3")
    assert code == 0 and "onnxruntime==1.17.3" in asked
    assert (
        "onnxruntime-gpu 1.17.3: no network" in out
        and "Could not try cuda@1.17.3. It was judged by onnxfix's tables alone." in out.splitlines()[-1]
    )
    assert cli("repair", SCATTER, tmp_path / "out.onnx", "-t", "cuda@1.17.3", "--prove").code == 2


def test_a_release_that_cannot_load_the_original_still_runs_the_result(release):
    model = with_weights(
        parse("g (float[n, 4] x) => (float[n, 4] y) { y = RMSNormalization(x, g) }", 23, 11), g=np.ones(4, "f4")
    )
    verification = onnxfix.repair(model, "cpu@1.17", python=release(OLD).environment.python, prove=False).verification
    assert verification.passed and f"outputs match on the CPU (ORT {OLD}" in verification.summary


def test_the_reference_implementation_is_not_asked_what_it_gets_wrong():
    model = parse(
        """g (float[3, 2, 1] x, float[1, 1, 1] w, int32[2] lengths) => (float[3, 1, 2, 1] y) {
        y = RNN<hidden_size = 1>(x, w, w, "", lengths) }""",
        14,
    )
    result = onnxfix.repair(model, f"cpu@{NEWEST}", prove=True, inputs=random_feeds(model, lengths=[3, 1]))
    assert result.ok and not result.changed and not result.verification.notes

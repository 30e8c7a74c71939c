"""`onnxfix explain` has to know what the real releases print."""

import ast
import re
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxfix
from onnxfix.explain import diagnose, explanations, kind_of_problem
from onnxfix.legality import RUNTIMES
from onnxfix.legality.kinds import KINDS
from onnxfix.legality.quirk import quirks_of
from onnxfix.passes import built_in
from onnxfix.runtimes import RunFailure
from tests.helpers import FIXTURES, NEWEST, OLD, parse, random_feeds, saved

# Fixtures that both releases refuse, and what the message should be recognised as.
BROKEN = {
    "rename-duplicate-nodes/in-a-function": "names",
    "rename-duplicate-values/each-is-read": "names",
    "copy-returned-values/outer-value": "wiring",
    "copy-returned-values/function-input": "wiring",
    "sort-nodes/subgraph": "wiring",
    "sort-nodes/cycle": "damaged",
    "name-missing-values/dangling-input": "damaged",
    "name-missing-values/no-producer": "damaged",
    "name-impossible-shapes/broadcast": "damaged",
    "name-impossible-shapes/batch-baked-into-reshape": "damaged",
    "name-impossible-shapes/convolution-channels": "damaged",
    "reshape-operands/scalars-and-vectors": "operand-rank",
    "add-missing-imports/none-at-all": "wrong-opset",
    "add-missing-imports/functions": "wrong-opset",
    "respell-for-opset/stamp-raised": "wrong-opset",
    "respell-for-opset/old-mode-name": "wrong-opset",
    "match-input-defaults/type": "element-type",
    "cast-mismatched-types/halved-scales": "element-type",
    "cast-mismatched-types/branches-differ": "element-type",
    "cast-mismatched-types/stale-cast-without-value-info": "element-type",
    "cast-mismatched-types/integer-times-float": "mixed-types",
    "correct-declarations/type": "element-type",
    "standardize-vendor-operators/grid-sampler": "unknown-operator",
    "unfuse-conv/literal-identity": "saved-optimized",
}
BROKEN_IN_OLD = {
    "ir-version/too-new": "ir-version",
    "opset-imports/unused-and-too-new": "opset",
    "shield-matmul-from-batch-norm/rank-3": "optimizer-bug",
    "shield-pad-from-pooling/wider-than-the-kernel": "optimizer-bug",
    "strip-device-copies/at-the-edges": "saved-optimized",
    "change-element-type/bool-where": "no-kernel",
}
# Those whose message has other causes too.
AMBIGUOUS = {
    "name-impossible-shapes/broadcast": "inference",
    "name-impossible-shapes/batch-baked-into-reshape": "shapes-clash",
    "name-impossible-shapes/convolution-channels": "shapes-clash",
    "shield-pad-from-pooling/wider-than-the-kernel": "pool-padding",
}
CASES = [(name, version) for name in BROKEN for version in (OLD, NEWEST)] + [(name, OLD) for name in BROKEN_IN_OLD]


def complaint(runner, path, feeds):
    try:
        (result,) = runner.run(path, [feeds])
    except RunFailure as failure:
        result = failure
    assert isinstance(result, RunFailure)
    return str(result)


@pytest.mark.parametrize(("name", "version"), CASES)
def test_a_real_message_is_recognised_as_what_check_finds(name, version, release, tmp_path):
    model = onnx.parser.parse_model((FIXTURES / "passes" / f"{name}.onnxtxt").read_text())
    onnx.save(model, tmp_path / "m.onnx")
    message = complaint(release(version), tmp_path / "m.onnx", random_feeds(model))
    kind = (BROKEN | BROKEN_IN_OLD)[name]

    assert kind_of_problem(message) == kind, message
    wrapped = textwrap.fill(message, 60, break_long_words=False, break_on_hyphens=False)
    assert diagnose(message) == diagnose(wrapped) == AMBIGUOUS.get(name, kind), message
    if name != "strip-device-copies/at-the-edges":
        assert kind in {finding.kind for finding in onnxfix.check(model, target=f"cpu@{version}").remaining}


MESSAGES = [line.split(" | ", 1) for line in (FIXTURES / "messages.txt").read_text().splitlines() if " | " in line]


@pytest.mark.parametrize(("expected", "message"), MESSAGES, ids=[name for name, _ in MESSAGES])
def test_a_recorded_message_is_explained(expected, message, cli):
    code, out, _ = cli("explain", message)
    assert code == 0 and out.startswith(f"{expected}: ")
    if "several causes:" in out:
        assert "onnxfix check" in out


def test_every_symptom_has_a_message():
    assert explanations().keys() - KINDS.keys() <= {name for name, _ in MESSAGES} | set(AMBIGUOUS.values())


def test_a_message_without_a_meaning_names_a_kind():
    assert {one.name for runtime in RUNTIMES.values() for one in runtime.messages() if not one.meaning} <= KINDS.keys()


@pytest.mark.parametrize("runtime", ["opencv", "openvino", "qnn"])
def test_every_sign_has_a_message(runtime):
    for one in RUNTIMES[runtime].messages():
        recorded = [message for name, message in MESSAGES if name == one.name]
        assert not [sign for sign in one.signs if not any(re.search(sign, text, re.I) for text in recorded)]
        assert not any(map(kind_of_problem, recorded)) or one.name == "qnn-context"  # a report calls that `compiled`


@pytest.mark.parametrize("feeds", [{"x": np.zeros(3, "f4")}, {"x": np.zeros((2, 1), "f4")}, {"x": np.zeros(2)}])
@pytest.mark.parametrize("version", [OLD, NEWEST])
def test_a_wrong_feed_is_not_blamed_on_the_model(feeds, version, release, tmp_path):
    path = saved(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"), tmp_path / "m.onnx")
    assert diagnose(complaint(release(version), path, feeds)) == "wrong-feed"


def test_a_file_that_is_no_model(release, tmp_path):
    (tmp_path / "m.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    assert kind_of_problem(complaint(release(NEWEST), tmp_path / "m.onnx", {})) == "unreadable"


@pytest.mark.parametrize(
    ("message", "option"),
    [
        ("Initializer w appears in graph inputs and will not be treated as constant value/weight.", "--freeze"),
        ("Conv node. Status Message: NCHWc Conv input and filter shapes do not match a supported", "--block-size"),
        ("(Mul) bound to different types (tensor(int64) and tensor(float) in node (Mul_0).", "--allow-lossy"),
    ],
)
def test_the_command_has_the_option_that_the_repair_needs(message, option):
    assert option in KINDS[kind_of_problem(message)].command


def test_what_a_quirk_prints_is_recognised():
    for quirk in (quirk for quirk in quirks_of(*RUNTIMES.values()) if quirk.error):
        assert KINDS[kind_of_problem(f"Status Message: {quirk.error}.")].command == KINDS[quirk.kind].command, (
            quirk.error
        )


def test_other_text_is_not_recognised():
    assert not any(map(diagnose, ["", "CUDA out of memory", *(found.name for found in built_in().passes)]))


def test_every_kind_in_the_source_has_an_entry():
    root = Path(__file__).parent.parent
    used = {quirk.kind for quirk in quirks_of(*RUNTIMES.values())}
    for path in (*root.glob("onnxfix/**/*.py"), *root.glob("passes/**/*.py")):
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Call) and getattr(call.func, "id", "") == "Problem" and call.args:
                used |= {node.value for node in ast.walk(call.args[0]) if isinstance(node, ast.Constant)}
    assert used <= KINDS.keys()

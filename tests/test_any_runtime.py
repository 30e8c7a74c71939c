"""Repairs for a runtime that onnxfix knows nothing about: a runner, a command or a provider."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxfix
from onnxfix.legality import RUNTIMES
from onnxfix.runtimes import Unavailable, script
from onnxfix.runtimes.custom.command import CommandRunner
from onnxfix.runtimes.install import cache, environments
from onnxfix.runtimes.install.environments import Environment
from tests.helpers import FIXTURES, assert_same, ops, opset, parse, random_feeds, run, saved, with_weights

MANUAL = (FIXTURES.parent / "docs" / "any-runtime.md").read_text(encoding="utf-8")
SOFTSIGN = "g (float[2, 4] x) => (float[2, 4] y) { h = Softsign(x) y = Relu(h) }"
THIRTY = """Celu Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Selu Softsign ThresholdedRelu Shrink Sign Round Tan Atan
    Sinh Cosh Asinh LogSoftmax Softmax Hardmax Mean Sum Trilu Dropout LpNormalization ReduceL1 ReduceL2 ReduceSumSquare
    ReduceLogSumExp""".split()


class Toy:
    def __init__(self, folder):
        self.folder, self.script = folder, folder / "toy runner.py"
        folder.mkdir()
        shutil.copy(Path(__file__).with_name("toy_runtime.py"), self.script)
        self.command = f"{shlex.join([sys.executable, str(self.script)])} --onnx={{model}}"

    def having(self, **faults):
        (self.folder / "faults.json").write_text(json.dumps(faults))
        return self.script

    def calls(self):
        """The name of the graph and the operators, for each call since the last time."""
        log = self.folder / "calls.txt"
        lines = log.read_text().splitlines()
        log.unlink()
        return [line.split() for line in lines]


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "folder", lambda: tmp_path / "cache")
    return Toy(tmp_path / "it's a toy")


def assert_repaired(result, model):
    assert result.ok and result.changed, [(finding.message, finding.reason) for finding in result.remaining]
    feeds = random_feeds(model)
    assert_same(run(result.model, feeds), ReferenceEvaluator(model).run(None, feeds), 1e-4)


def test_a_model_that_works_is_tried_once_and_left_alone(toy, cli, tmp_path):
    source = saved(parse(SOFTSIGN), tmp_path / "in.onnx")
    code, out, _ = cli("repair", source, tmp_path / "out.onnx", "--runner", toy.having(refuses=["Tanh"]))
    assert code == 0 and out.splitlines()[-1].endswith("It was run in toy runner.py. You can deploy it.")
    assert "meets the target runner as it is" in out
    assert (tmp_path / "out.onnx").read_bytes() == source.read_bytes()
    assert {call[0] for call in toy.calls()} == {"g"}


def test_a_repair_that_spoils_the_users_input_is_not_kept(toy):
    """Softsign loses its sign in this runtime, and each other form of the whole model is wrong on every input."""
    model = parse("g (float[4] x) => (float[4] y) { y = Softsign(x) }")
    runner = toy.folder / "spoiled.py"
    runner.write_text(
        "import numpy, onnx, onnx.reference\n"
        "def run(model_path, inputs):\n"
        "    model = onnx.load(model_path)\n"
        "    ops = [node.op_type for node in model.graph.node]\n"
        "    outputs = onnx.reference.ReferenceEvaluator(model).run(None, inputs)\n"
        "    if ops == ['Softsign']:\n"
        "        return [numpy.abs(outputs[0])]\n"
        "    return [y + 1 for y in outputs] if model.graph.name == 'g' else outputs\n"
    )
    result = onnxfix.repair(model, runner=runner, inputs={"x": np.ones(4, np.float32)})
    assert (result.exit_code, result.changed) == (1, False)
    assert "was not kept" in result.remaining[0].reason


def test_thirty_refused_operators_take_two_trials_and_are_asked_about_once(toy):
    outputs = ", ".join(f"float[?, ?] y{at}" for at in range(30))
    nodes = " ".join(f"y{at} = {op}(x)" for at, op in enumerate(THIRTY))
    model = parse(f"g (float[3, 4] x) => ({outputs}) {{ {nodes} }}", 20, 9)
    runner = toy.having(refuses=THIRTY, says="error 7")
    result = onnxfix.repair(model, runner=runner)
    assert_repaired(result, model)
    assert len(set(THIRTY)) == 30 and not ops(result.model).keys() & THIRTY
    assert len({tuple(call) for call in toy.calls() if call[0] == "g"}) == 2
    assert {finding.error for finding in result.fixed if finding.kind == "unsupported"} >= {"error 7"}
    assert_repaired(onnxfix.repair(model, runner=runner), model)
    assert [call for call in toy.calls() if call[0] == "probe"] == [["probe", "Add"]] * 2


def test_answers_are_forgotten_when_the_runner_changes(toy, cli):
    model = parse("g (float[2, 4] x) => (float[2, 4] y) { h = Softsign(x) y = Elu(h) }")
    assert ops(onnxfix.repair(model, runner=toy.having(refuses=["Softsign"])).model)["Elu"] == 1
    toy.script.write_text(toy.script.read_text() + "# a new release\n")
    assert ops(onnxfix.repair(model, runner=toy.having(refuses=["Elu"])).model)["Softsign"] == 1
    assert len(list((toy.folder.parent / "cache" / "learned-facts").glob("*.jsonl"))) == 1
    assert "learned-facts" in cli("cache", "--clear").out and "learned-facts" not in cli("cache").out


def test_a_stale_answer_is_asked_again_if_the_whole_model_fails(toy):
    model = parse("g (float[2, 4] x) => (float[2, 4] y) { h = Softsign(x) y = Elu(h) }")
    onnxfix.repair(model, runner=toy.having(refuses=["Softsign"]))
    result = onnxfix.repair(model, runner=toy.having(refuses=["Softsign", "Elu"]))
    assert_repaired(result, model)


@pytest.mark.parametrize("fault", [{"confuses": {"Softsign": "Tanh"}}, {"dies": ["Softsign"]}, {"hangs": ["Softsign"]}])
def test_wrong_numbers_crashes_and_hangs_count_as_refusals(toy, fault):
    model = parse(SOFTSIGN, 13)
    result = onnxfix.repair(model, runner=toy.having(opsets=[13, 13], **fault), timeout=4 if "hangs" in fault else 60)
    assert_repaired(result, model)
    assert "Softsign" not in ops(result.model)


def test_a_fault_that_needs_two_nodes_is_found_in_the_whole_model(toy):
    model = parse("g (float[2, 4] x) => (float[2, 4] y) { h = Neg(x) s = Softsign(h) y = Relu(s) }")
    result = onnxfix.repair(model, runner=toy.having(pair=["Neg", "Softsign"]))
    assert_repaired(result, model)


def test_a_nameless_node_does_not_take_the_name_of_another(toy):
    model = parse("g (float[2, 4] x) => (float[2, 4] y) { h = Neg(x)  y = Relu(h) }")
    model.graph.node[1].name = "h"
    assert_repaired(onnxfix.repair(model, runner=toy.having()), model)


def test_a_dead_end_hides_no_other_fault(toy):
    model = parse("g (float[2, 4] x) => (int64[2, ?] y, float[2, 4] z) { y = NonZero(x) z = Softsign(x) }")
    result = onnxfix.repair(model, runner=toy.having(refuses=["NonZero", "Softsign"]))
    assert result.exit_code == 1 and "Softsign" not in ops(result.model)
    (left,) = result.remaining
    assert (left.message, left.error) == ("toy runner.py refuses NonZero on float32", "no layer for NonZero")


@pytest.mark.parametrize(("opsets", "expected"), [([7, 12], 12), ([19, 23], 19)])
def test_the_opsets_and_ir_version_are_found(toy, opsets, expected):
    model = parse(SOFTSIGN, 17, 10)
    result = onnxfix.repair(model, runner=toy.having(opsets=opsets, ir=9))
    assert_repaired(result, model)
    assert (opset(result.model), result.model.ir_version) == (expected, 9)


def test_external_data_functions_and_defaults(toy, tmp_path):
    text = """g (float[2, 64] x) => (float[2, 64] y) { h = MatMul(x, w) y = local.Leaky(h) }
        <domain: "local", opset_import: ["": 17]> Leaky (a) => (b) { b = LeakyRelu(a) }"""
    model = with_weights(parse(text, local=1), w=np.random.default_rng(0).standard_normal((64, 64), np.float32))
    source = saved(model, tmp_path / "in.onnx", save_as_external_data=True, location="weights")
    result = onnxfix.repair(source, runner=toy.having(lacks=["external", "functions", "defaults"]))
    assert result.ok
    assert {name for finding in result.fixed for name in finding.fix.passes} == {
        "embed-weights",
        "inline-functions",
        "respell-defaults",
    }
    assert [path.name for path in result.save(tmp_path / "out" / "out.onnx").parent.iterdir()] == ["out.onnx"]
    feeds = random_feeds(model)
    assert_same(run(tmp_path / "out" / "out.onnx", feeds), run(model, feeds))


def test_a_runtime_that_needs_fixed_sizes_is_told_of_with_the_option(toy):
    model = parse("""g (float[batch, 4] x) => (float[batch, 4] y) {
        shape = Shape(x)  flat = Flatten<axis = 0>(x)  y = Reshape(flat, shape) }""")
    runner = toy.having(lacks=["dynamic"], refuses=["Shape"])
    result = onnxfix.repair(model, runner=runner)
    assert result.exit_code == 1 and any("--freeze-shape batch=N" in finding.reason for finding in result.remaining)
    assert_repaired(onnxfix.repair(model, runner=runner, freeze_shapes={"batch": 2}), model)


def test_constants_are_folded_for_a_runtime_that_refuses_their_nodes(toy):
    model = parse("""g (float[8] x) => (float[8] y) <int64 size = {8}, bool yes = {1}> {
        w = HannWindow(size)
        y = If<then_branch = a () => (float[8] p) { p = Mul(x, w) },
               else_branch = b () => (float[8] q) { q = Neg(x) }>(yes)
    }""")
    result = onnxfix.repair(model, runner=toy.having(refuses=["HannWindow", "If"]))
    assert_repaired(result, model)
    assert ops(result.model) == {"Mul": 1}


@pytest.mark.parametrize(
    "product",
    ["p = Mul(x, sum)  y = Mul(p, half)", "p = Mul(half, x)  y = Mul(sum, p)", "p = Mul(sum, half)  y = Mul(x, p)"],
)
def test_gelu_is_fused_for_a_runtime_that_has_no_erf(toy, product):
    model = parse(f"""g (float[2, 4] x) => (float[2, 4] y)
        <float root = {{1.4142135}}, float one = {{1}}, float half = {{0.5}}>
        {{ scaled = Div(x, root)  erf = Erf(scaled)  sum = Add(erf, one)  {product} }}""")
    result = onnxfix.repair(model, runner=toy.having(refuses=["Erf"]))
    assert_repaired(result, model)
    assert ops(result.model) == {"Gelu": 1}


def test_a_type_that_the_runtime_lacks_leaves_the_inside_of_a_model(toy):
    model = parse("""g (float[2, 4] x) => (float[2, 4] y) {
        wide = Cast<to = 11>(x)  square = Mul(wide, wide)  sum = Add(square, wide)  y = Cast<to = 1>(sum) }""")
    runner = toy.having(lacks=["double"])
    assert "--allow-lossy" in " ".join(finding.reason for finding in onnxfix.repair(model, runner=runner).remaining)
    result = onnxfix.repair(model, runner=runner, allow_lossy=True)
    assert_repaired(result, model)
    assert ops(result.model) == {"Mul": 1, "Add": 1}


def test_a_runtime_that_rounds_to_float16_needs_consent(toy):
    model, runner = parse(SOFTSIGN), toy.having(rounds=True)
    strict = onnxfix.repair(model, runner=runner)
    assert strict.exit_code == 1 and "--allow-lossy" in strict.remaining[0].reason
    lenient = onnxfix.repair(model, runner=runner, allow_lossy=True)
    assert lenient.ok and "at float16's tolerance" in lenient.verification.summary
    assert ops(lenient.model) == ops(model)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_runtime", "ModuleNotFoundError: No module named 'no_such_runtime'"),
        ("def predict(path, inputs): pass", "it defines no function run(model_path, inputs)"),
        ("def run(path, inputs):\n    return [inputs['image']]", "line 2, in run\n    return [inputs['image']]"),
        ("def run(path, inputs): return list(inputs.values())[:1]", "its output is off by up to"),
        ("def run(path, inputs): return inputs['x']", "run has to return a list or a dict"),
        ("import sys\ndef run(path, inputs): sys.exit(3)", "SystemExit: 3"),
    ],
)
def test_a_broken_runner_is_reported_and_never_learned_from(toy, cli, tmp_path, source, cause):
    toy.script.write_text(source)
    model = saved(parse(SOFTSIGN), tmp_path / "in.onnx")
    code, _, err = cli("repair", model, tmp_path / "out.onnx", "--runner", toy.script)
    assert code == 2 and cause in err
    assert not (tmp_path / "out.onnx").exists() and not list(tmp_path.glob("cache/*/*.jsonl"))


def test_a_runner_that_leaks_is_restarted(toy, monkeypatch):
    monkeypatch.setattr(script, "_MOST_GROWTH", 60 << 20)
    toy.script.write_text(
        "import numpy as np\nleaked = []\n"
        "def run(path, inputs):\n"
        "    leaked.append(np.ones(10 << 20, np.float32))\n"
        "    assert len(leaked) <= 2\n"
        "    return [-inputs['x']]\n"
    )
    assert onnxfix.repair(parse("g (float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }"), runner=toy.script).ok


def test_a_runner_needs_only_numpy_in_an_old_python(toy):
    """The files that the child runs must have the syntax and the library of Python 3.8."""
    if not (python := os.environ.get("ONNXFIX_TEST_OLD_PYTHON")):
        pytest.skip("needs ONNXFIX_TEST_OLD_PYTHON, a Python 3.8 with NumPy")
    toy.script.write_text("def run(path, inputs): return [-inputs['x']]")
    model = parse("g (float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }")
    assert onnxfix.repair(model, runner=toy.script, python=python).verification.passed


def test_check_and_batch_take_a_runner(toy, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXFIX_CACHE", str(cache.folder()))  # for the workers
    source, runner = saved(parse(SOFTSIGN), tmp_path / "zoo" / "a.onnx"), toy.having(refuses=["Softsign"])
    code, out, _ = cli("check", source, "--runner", runner)
    assert code == 1 and "repairable  toy runner.py refuses Softsign" in out
    assert cli("batch", source.parent, tmp_path / "out", "--runner", runner, "-j", 1).code == 0
    assert cli("check", tmp_path / "out" / "a.onnx", "--runner", runner).code == 0
    toy.script.write_text(toy.script.read_text() + "# a new release\n")
    assert cli("batch", source.parent, tmp_path / "out", "--runner", toy.having(), "-j", 1).code == 0
    assert (tmp_path / "out" / "a.onnx").read_bytes() == source.read_bytes()


def test_a_command_is_asked_about_many_nodes_at_once(toy, cli, tmp_path):
    harmless = "Abs Neg Sin Cos Tanh Sigmoid Relu Floor Ceil Erf Atan Sinh Sign Round Softplus Elu".split()
    nodes = " ".join(f"t{at + 1} = {op}(t{at})" for at, op in enumerate(harmless))
    model = parse(f"g (float[2, 4] t0) => (float[2, 4] y) {{ {nodes} y = Softsign(t{len(harmless)}) }}", 23, 11)
    source = saved(model, tmp_path / "a b" / "$(in).onnx")
    toy.having(refuses=["Softsign"], ir=99, opsets=[1, 23])
    code, out, _ = cli("repair", source, tmp_path / "out.onnx", "--command", toy.command)
    assert code == 0 and "the numbers were compared on the CPU" in out and "no layer for Softsign" in out
    assert onnx.load(source) == model and "Softsign" not in ops(onnx.load(tmp_path / "out.onnx"))
    assert (
        len([call for call in toy.calls() if call[0].startswith("probe") and call[1:] != ["Add"]])
        < len(harmless) * 2 // 3
    )


def test_a_repair_for_one_runtime_is_held_to_the_other(toy, tmp_path):
    other = Toy(tmp_path / "other")
    other.having(refuses=["HardSwish"], ir=99)
    model = parse("g (float[2, 4] x) => (float[2, 4] y) { y = HardSwish(x) }", 14)
    result = onnxfix.repair(model, runner=toy.having(confuses={"HardSigmoid": "Elu"}), command=other.command)
    assert_repaired(result, model)
    assert not ops(result.model).keys() & {"HardSwish", "HardSigmoid"}


def test_a_commands_identity_follows_its_script_and_not_its_output(tmp_path):
    (script := tmp_path / "convert.py").write_text("import sys; open(sys.argv[2], 'a').write('x')")
    words, model = (
        [sys.executable, "-S", str(script), "{model}", str(tmp_path / "engine")],
        FIXTURES / "cases" / "where_bool.onnx",
    )

    def identity():
        (runner := CommandRunner(RUNTIMES["command"], words, 60)).run(model, [])
        assert str(runner) == "convert.py"
        return runner.identity()

    first = identity()
    assert identity() == first
    script.write_text(script.read_text() + " # edited")
    assert identity() != first


@pytest.mark.parametrize(
    "text",
    [
        "g (float[2] x) => (bfloat16[2] y) { y = Cast<to = 16>(x) }",
        "g (bfloat16[2] x) => (float[2] y) { y = Cast<to = 1>(x) }",
    ],
)
def test_a_copy_with_other_types_does_not_pass_the_file(toy, text):
    assert not onnxfix.repair(parse(text), runner=toy.having()).ok


def test_a_runner_may_draw_other_random_numbers(toy):
    model = parse("g (float[2, 4] x) => (float[2, 4] y) { r = RandomNormalLike(x)  s = Add(x, r)  y = Softsign(s) }")
    result = onnxfix.repair(model, runner=toy.having(refuses=["Softsign"]))
    assert result.ok and ops(result.model)["RandomNormalLike"] == 1


def test_at_the_time_limit_the_report_says_what_is_left(toy):
    result = onnxfix.repair(parse(SOFTSIGN), runner=toy.having(refuses=["Softsign"]), time_limit=0)
    assert result.exit_code == 1 and "2 forms of node were left untried" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--runner", "absent.py"], "--runner absent.py: there is no such file"),
        (["--runner", "a.py", "--runner", "b.py"], "--runner can be given once"),
        (["--command", "true"], "--command needs {model}"),
        (["--command", "no-such-tool {model}"], "there is no program no-such-tool"),
        (["--command", "tool '{model}"], "no closing quotation"),
        (["--command", "tool {model} > log"], "runs without a shell"),
        (["--command", "tool {model}", "--no-verify"], "--no-verify leaves nothing to judge"),
        (["--target", "runner"], "the target runner is given as --runner FILE.py"),
        (["--target", "DmlExecutionProvider"], "has no DmlExecutionProvider, only "),
    ],
)
def test_mistakes_are_named(cli, tmp_path, flags, cause):
    code, _, err = cli("repair", saved(parse(SOFTSIGN), tmp_path / "in.onnx"), tmp_path / "out.onnx", *flags)
    assert code == 2 and cause in err


def test_a_provider_is_named_in_any_case(toy):
    model = parse("g (int16[2, 4] x) => (int16[2, 4] y) { y = Relu(x) }", 14)
    result = onnxfix.repair(model, target="cpuexecutionprovider")
    assert_repaired(result, model)
    assert result.verification.worth.startswith("run in CPUExecutionProvider 1.")


def installed(name, *requirements) -> Environment:
    try:
        return environments.install(name, [*requirements, "numpy"], print)
    except Unavailable as obstacle:
        pytest.skip(f"cannot install {name}: {obstacle}")


@pytest.mark.releases
def test_the_manuals_runner_for_tract(tmp_path):
    python = installed("tract-0.23.9", "tract==0.23.9").python
    (runner := tmp_path / "tract_runner.py").write_text(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1])
    model = parse("""g (float[1, 2, 4, 4] x) => (float[1, 2, 1, 1] y) <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
        padded = Pad<mode = "wrap">(x, pads)  y = LpPool<kernel_shape = [6, 6]>(padded) }""", 19, 9)  # fmt: skip
    result = onnxfix.repair(model, runner=runner, python=python)
    assert_repaired(result, model)
    assert "LpPool" not in ops(result.model)


@pytest.mark.releases
def test_the_manuals_provider():
    python = installed("onnxruntime-openvino-1.23.0", "onnxruntime-openvino==1.23.0").python
    model = parse("""g (float[1, 2, 4, 4] x) => (float[1, 2, 3, 3] y) {
        pooled = LpPool<kernel_shape = [2, 2]>(x)  y = Relu(pooled) }""", 18)  # fmt: skip
    target = re.search(r"--target (\w+ExecutionProvider) --python", MANUAL)[1]
    assert "leaves LpPool on float32 on the CPU" in onnxfix.check(model, target, python=python).remaining[0].message
    assert_repaired(onnxfix.repair(model, target, python=python), model)

"""The promises of `onnxfix.repair`, `check` and `verify`."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnx_ir as ir
import pytest
from onnxscript.rewriter import RewriteRule

import onnxfix
from tests.helpers import FIXTURES, assert_same, dense, load_case, ops, opset, parse, random_feeds, repaired, run, saved

GPT = FIXTURES / "networks" / "gpt.onnx"
FUSED = FIXTURES / "cases" / "fusedconv_no_activation.onnx"

KINDS = {
    "proto": (onnx.load, lambda model: model, onnx.ModelProto),
    "ir": (ir.load, ir.to_proto, ir.Model),
    "graphsurgeon": (lambda path: gs.import_onnx(onnx.load(path)), gs.export_onnx, gs.Graph),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("target", ["cuda@1.17", "cpu@1.17"])
def test_each_kind_of_model_comes_back_as_that_kind_and_is_not_mutated(kind, target, tmp_path):
    load, to_proto, expected_type = KINDS[kind]
    model = load(GPT)
    before = to_proto(model).SerializeToString()
    result = onnxfix.repair(model, target=target)
    feeds, expected = load_case("gpt", "networks")

    assert result.ok and result.verification.passed and result.changed == (target == "cuda@1.17")
    assert isinstance(result.model, expected_type) and result.model is not model
    assert to_proto(model).SerializeToString() == before
    assert_same(run(to_proto(result.model), feeds), expected, 5e-5)
    assert_same(run(result.save(tmp_path / "out.onnx"), feeds), expected, 5e-5)


def test_a_path_gives_an_ir_model_that_serializes_whole():
    model = onnxfix.repair(str(GPT), verify=False).model
    feeds, expected = load_case("gpt", "networks")
    assert isinstance(model, ir.Model)
    assert_same(run(ir.to_proto(model), feeds), expected, 5e-5)


def test_findings_are_grouped_by_cause():
    (scatter,) = (f for f in onnxfix.check(GPT, target="cuda@1.17").remaining if "ScatterND" in f.message)
    assert len(scatter.where) == 4
    assert (scatter.kind, scatter.effect, scatter.affects) == ("no-cuda-kernel", "stranded", ("cuda@1.17",))
    assert scatter.upgrade == "1.18" and scatter.blocking and not scatter.fix.lossy


def test_nothing_to_repair_means_byte_for_byte_and_a_second_repair_changes_nothing(tmp_path):
    untouched = onnxfix.repair(GPT, target="cuda@1.18+", verify=False).save(tmp_path / "a.onnx")
    once = onnxfix.repair(GPT, verify=False).save(tmp_path / "b.onnx")
    twice = onnxfix.repair(once, verify=False).save(tmp_path / "c.onnx")
    assert untouched.read_bytes() == GPT.read_bytes() != once.read_bytes() == twice.read_bytes()


def test_a_fusion_that_the_target_runs_stays():
    model = onnx.load(FIXTURES / "cases" / "fusedconv_leakyrelu.onnx")
    assert ops(repaired(model, "cpu@1.17")) == {"FusedConv": 1}
    assert ops(repaired(model, "cuda@1.17")) == {"Conv": 1, "LeakyRelu": 1}


def test_metadata_and_the_interface_are_kept():
    model = onnx.load(FUSED)
    model.doc_string, model.producer_name, model.model_version = "about", "maker", 7
    model.graph.doc_string, model.graph.node[0].doc_string, model.graph.output[0].doc_string = "graph", "node", "output"
    for holder in (model, model.graph, model.graph.node[0], model.graph.initializer[0], model.graph.initializer[1]):
        holder.metadata_props.add(key="k", value="v")
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.shape.dim[0].dim_param = "batch"
    result = repaired(model, "cuda@1.17")

    assert (result.doc_string, result.producer_name, result.model_version) == ("about", "maker", 7)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert result.graph.initializer == model.graph.initializer
    assert result.metadata_props == result.graph.metadata_props == model.metadata_props
    last = result.graph.node[-1]
    assert (last.name, last.doc_string, last.metadata_props) == ("FusedConv_0", "node", model.metadata_props)


def test_an_unrepairable_node_is_a_finding_and_the_rest_is_still_repaired():
    model = parse("g (float[2] x) => (float[2] y) { a = MemcpyToHost(x) y = acme.Magic(a) }", acme=1)
    result = onnxfix.repair(model)
    assert not result.ok and result.exit_code == 1 and ops(result.model) == {"Magic": 1}
    assert "library" in result.remaining[0].reason
    assert result.verification.verdict == "unverified"


def test_a_lossy_repair_needs_consent():
    model = parse("g (double[4] x) => (double[4] y) { y = Cos(x) }")
    assert "--allow-lossy" in onnxfix.repair(model, target="cpu@1.17", verify=False).remaining[0].reason
    result = onnxfix.repair(model, target="cpu@1.17", allow_lossy=True)
    assert result.ok and result.fixed[0].fix.lossy


def test_scatter_with_a_reduction_keeps_its_meaning():
    model = parse(
        """g (float[4] x, int64[3, 1] at, float[3] add) => (float[4] y) {
        y = ScatterND <reduction = "add"> (x, at, add) }""",
        16,
    )
    result = onnxfix.repair(model, target="cuda@1.17", verify=False)
    feeds = random_feeds(model, at=[[1], [1], [3]])
    assert opset(result.model) >= 16 or "ScatterND" not in ops(result.model)
    assert_same(run(result.model, feeds), run(model, feeds))


@pytest.mark.parametrize("given", [7, b"\x08\x08", onnx.GraphProto(), onnx.ModelProto(), "no/such/file.onnx"])
def test_unreadable_input_raises(given):
    with pytest.raises(onnxfix.OnnxfixError):
        onnxfix.repair(given)


def test_misspelt_and_contradictory_options_are_refused():
    with pytest.raises(TypeError, match="alow_lossy"):
        onnxfix.repair(FUSED, alow_lossy=True)
    with pytest.raises(onnxfix.OnnxfixError, match="contradicts"):
        onnxfix.repair(FUSED, verify=False, require_verified=True)
    with pytest.raises(onnxfix.OnnxfixError, match="no pass named"):
        onnxfix.repair(FUSED, skip=["nonsense"])


def test_a_skipped_pass_does_not_run():
    assert not onnxfix.repair(FUSED, target="cuda@1.17", verify=False, skip=["unfuse-conv"]).ok


def test_a_users_pass_repairs_a_custom_operator_and_chains():
    @onnxfix.rewrites("acme::Smooth", opset=20)
    def smooth(op, node):
        """Write Smooth as Gelu."""
        return op.Gelu(node.inputs[0])

    model = parse("g (float[n] x) => (float[n] y) { y = acme.Smooth(x) }", 13, acme=1)
    reference = parse("g (float[n] x) => (float[n] y) { y = Gelu(x) }", 20)
    result = onnxfix.repair(model, target="onnx@13", passes=[smooth], reference=reference)
    assert result.ok and result.verification.passed
    assert result.fixed[0].fix.description == "Write Smooth as Gelu." and ops(result.model)["Erf"] == 1


def test_a_wrong_pass_is_caught_and_named_and_nothing_is_written(tmp_path):
    @onnxfix.rewrites("com.microsoft::FusedConv", opset=13)
    def forgets_the_residual(op, node):
        return op.Conv(*node.inputs[:3], pads=[1, 1, 1, 1])

    result = onnxfix.repair(FUSED, passes=[forgets_the_residual])
    assert not result.ok and result.exit_code == 3
    assert (result.verification.divergence.tensor, result.verification.divergence.author) == (
        "y",
        "forgets-the-residual",
    )
    with pytest.raises(onnxfix.MismatchError):
        result.save(tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


NEGATIONS = """g (float[n] x) => (float[n] y, float[n] z) {
    a = Neg(x) y = Neg(a) two = Constant<value_float = 2.0>() z = Mul(x, two) }"""


def test_onnxscript_rules_are_applied_and_keep_the_interface():
    model = parse(NEGATIONS)
    cancel = RewriteRule(lambda op, x: op.Neg(op.Neg(x)), lambda op, x: x, name="cancel")
    double = RewriteRule(lambda op, x: op.Mul(x, 2.0), lambda op, x: op.Add(x, x))
    result = onnxfix.repair(model, passes=[cancel, double])
    assert result.ok and result.verification.passed
    assert ops(result.model) == {"Identity": 1, "Add": 1}
    assert (result.model.graph.input, result.model.graph.output) == (model.graph.input, model.graph.output)


def test_a_wrong_rule_that_matches_its_own_output_ends_and_is_caught():
    endless = RewriteRule(lambda op, x: op.Neg(x), lambda op, x: op.Neg(op.Abs(x)), name="endless")
    assert onnxfix.repair(parse(NEGATIONS), passes=[endless]).verification.divergence.author == "endless"


def test_the_result_outlives_a_repair_in_place(tmp_path):
    path = saved(dense(), tmp_path / "m.onnx")
    result = onnxfix.repair(path, verify=False)
    result.save(path)
    copy = result.save(tmp_path / "copy.onnx")
    feeds = random_feeds(dense())
    assert onnx.load(copy).ir_version == result.model.ir_version == 9
    assert_same(run(copy, feeds), run(dense(), feeds))


def test_a_chain_of_many_nodes_needs_no_recursion():
    count = 5000
    nodes = [
        onnx.helper.make_node("IsNaN" if i == count - 1 else "Neg", [f"v{i}"], [f"v{i + 1}"]) for i in range(count)
    ]
    model = parse(f"g (float[2] v0) => (bool[2] v{count}) {{}}", 13)
    model.graph.node.extend(nodes)
    result = repaired(model, "cuda@1.17")
    assert run(result, {"v0": np.array([1, np.nan], "f4")})[0].tolist() == [False, True]


@pytest.mark.parametrize(
    "options",
    [{"target": 17}, {"skip": None}, {"passes": None}, {"shapes": None}, {"seed": 1.5}, {"inputs": (np.ones(3),)}],
    ids=lambda options: next(iter(options)),
)
def test_an_option_of_the_wrong_type_is_refused(options):
    with pytest.raises(onnxfix.OnnxfixError, match=next(iter(options))):
        onnxfix.repair(FUSED, **options)


def test_a_skipped_model_pass_still_reports_its_problem():
    result = onnxfix.repair(dense(11), target="cpu@1.17", verify=False, skip=["ir-version"])
    assert not result.changed and [finding.reason for finding in result.remaining] == ["the pass ir-version is skipped"]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda op, node: op.Cast(node.inputs[0], to=7),
        lambda op, node: op.Relu(node.outputs[0]),
        lambda op, node: op.MatMul(node.inputs[0], np.ones((3, 3), "f4")),
    ],
    ids=["type", "cycle", "shape"],
)
def test_a_pass_that_breaks_the_model_is_not_ok(rewrite):
    model = parse("g (float[n, 4] x) => (float[n, 4] y) { y = acme.Smooth(x) }", acme=1)
    assert not onnxfix.repair(model, "cuda@1.17", passes=[onnxfix.rewrites("acme::Smooth", opset=17)(rewrite)]).ok


def test_check_reports_what_a_rule_would_repair():
    model = parse("g (float[n, 4] x) => (float[n, 4] y) { y = acme.Smooth(x) }", acme=1)
    rule = RewriteRule(lambda op, x: op.Smooth(x, _domain="acme"), lambda op, x: op.Relu(x))
    assert onnxfix.check(model, "cpu", passes=[rule]).outcome == "repairable"
    assert onnxfix.repair(model, "cpu", passes=[rule]).ok


def test_later_edits_to_the_given_model_do_not_reach_the_result():
    result = onnxfix.repair(model := dense(8), verify=False)
    model.graph.name = "edited"
    assert result.model == dense(8)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("edit", ["node", "weight"])
@pytest.mark.parametrize("ir_version", [8, 10])
def test_edits_to_the_result_are_saved(kind, edit, ir_version, tmp_path):
    source = parse("g (float[2000] x) => (float[2000] y) { y = Add(x, w) }", 13, ir_version)
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2000, np.float32), "w"))
    result = onnxfix.repair(KINDS[kind][0](saved(source, tmp_path / "m.onnx")), "cpu@1.17", verify=False)
    model, weight = result.model, np.full(2000, -1, np.float32)
    match kind, edit:
        case "proto", "node":
            model.graph.node[0].op_type = "Sub"
        case "proto", "weight":
            model.graph.initializer[0].raw_data = weight.tobytes()
        case "ir", "node":
            model.graph[0].op_type = "Sub"
        case "ir", "weight":
            model.graph.initializers["w"].const_value = ir.tensor(weight, name="w")
        case "graphsurgeon", "node":
            model.nodes[0].op = "Sub"
        case "graphsurgeon", "weight":
            model.tensors()["w"].values = weight
    assert_same(run(result.save(tmp_path / "out.onnx"), {"x": np.zeros(2000, np.float32)}), [weight])


@pytest.mark.parametrize("external", [False, True])
def test_a_file_is_copied_until_it_is_edited(external, tmp_path):
    path = saved(dense(), tmp_path / "in" / "m.onnx", save_as_external_data=external, location="weights")
    result, feeds = onnxfix.repair(path, "cpu@1.32", verify=False), random_feeds(dense())
    model = result.model
    assert result.save(tmp_path / "same" / "m.onnx").read_bytes() == path.read_bytes()
    model.metadata_props["edited"] = "yes"
    for out in (tmp_path / "edited" / "m.onnx", path, tmp_path / "again.onnx"):
        written = onnx.load(result.save(out), load_external_data=False)
        assert written.metadata_props[0].key == "edited"
        assert bool(written.graph.initializer[0].external_data) == external
        assert_same(run(out, feeds), run(dense(), feeds))

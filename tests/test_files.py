"""Awkward files just work, bad ones get one clear message, and nothing is ever lost."""

import errno
import gzip
import io
import os
import pickle
import signal
import subprocess
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest
from onnx import helper, numpy_helper

import onnxfix
from onnxfix.files import writing
from onnxfix.files.tensors import DataFile
from onnxfix.runtimes import RunFailure
from tests.helpers import OLD, assert_same, dense, parse, random_feeds, repaired, run, saved, snapshot

FEEDS = random_feeds(dense())
EXPECTED = run(dense(), FEEDS)
BROKEN_OR_SOUND = pytest.mark.parametrize("ir_version", [11, 8], ids=["repaired", "unchanged"])


def external(path, ir_version=11, location="weights.bin", **options):
    return saved(dense(ir_version), path, save_as_external_data=True, location=location, **options)


def edit_entries(path, **changes):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        entries = {entry.key: entry.value for entry in tensor.external_data} | changes
        del tensor.external_data[:]
        for key, value in entries.items():
            if value is not None:
                tensor.external_data.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())
    return path


def hugging_face_cache(folder, ir_version):
    real = external(folder / "real" / "model.onnx", ir_version)
    (folder / "blobs").mkdir()
    (folder / "snapshots" / "main").mkdir(parents=True)
    for index, file in enumerate(sorted(real.parent.iterdir())):
        file.rename(folder / "blobs" / f"{index}")
        (folder / "snapshots" / "main" / file.name).symlink_to(f"../../blobs/{index}")
    return folder / "snapshots" / "main" / "model.onnx"


def hard_linked(folder, ir_version):
    path = external(folder / "m.onnx", ir_version)
    os.link(folder / "weights.bin", folder / "twin.bin")
    return path


def with_backslashes(folder, ir_version):
    (folder / "sub").mkdir(parents=True)
    return edit_entries(external(folder / "m.onnx", ir_version, "sub/w.bin"), location="sub\\w.bin")


def inside_a_function(folder, ir_version):
    model = dense(ir_version)
    constants = [helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer]
    model.functions.append(
        helper.make_function("local", "Net", ["x"], ["y"], [*constants, *model.graph.node], model.opset_import)
    )
    del model.graph.node[:], model.graph.initializer[:]
    model.graph.node.append(helper.make_node("Net", ["x"], ["y"], domain="local"))
    model.opset_import.add(domain="local", version=1)
    path = saved(model, folder / "m.onnx", save_as_external_data=True, location="w.bin", convert_attribute=True)
    assert (folder / "w.bin").exists()
    return path


def with_typed_fields(folder, ir_version):
    model = dense(ir_version)
    for tensor in model.graph.initializer:
        tensor.float_data.extend(numpy_helper.to_array(tensor).flat)
        tensor.ClearField("raw_data")
    return saved(model, folder / "m.onnx")


FORMS = {
    "inline": lambda folder, v: saved(dense(v), folder / "m.onnx"),
    "external": lambda folder, v: external(folder / "m.onnx", v),
    "hugging-face-cache": hugging_face_cache,
    "hard-links": hard_linked,
    "backslashes": with_backslashes,
    "several-data-files": lambda folder, v: external(folder / "m.onnx", v, None, all_tensors_to_one_file=False),
    "no-length": lambda folder, v: edit_entries(external(folder / "m.onnx", v), length=None),
    "inside-a-function": inside_a_function,
    "typed-fields": with_typed_fields,
    "non-ascii": lambda folder, v: external(folder / "модели 模型" / "é.onnx", v, "веса.bin"),
    "upper-case": lambda folder, v: saved(dense(v), folder / "M.ONNX"),
    "no-suffix": lambda folder, v: saved(dense(v), folder / "model"),
    "textproto": lambda folder, v: saved(dense(v), folder / "m.textproto"),
    "json": lambda folder, v: saved(dense(v), folder / "m.json"),
    "onnxtxt": lambda folder, v: saved(dense(v), folder / "m.onnxtxt"),
}


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@BROKEN_OR_SOUND
@pytest.mark.parametrize("form", FORMS)
def test_a_form_is_repaired_into_a_new_folder(cli, tmp_path, form, ir_version):
    source = FORMS[form](tmp_path / "in", ir_version)
    before = snapshot(tmp_path / "in")
    out = tmp_path / "yet" / "to be made" / "out.onnx"
    code, text, _ = cli("repair", source, out, "--require-verified")
    assert code == 0, text
    assert snapshot(tmp_path / "in") == before
    (tmp_path / "in").rename(tmp_path / "gone")
    assert onnx.load(out).ir_version <= 9
    assert_same(run(out, FEEDS), EXPECTED)


@BROKEN_OR_SOUND
@pytest.mark.parametrize("form", ["inline", "external", "hugging-face-cache", "hard-links", "backslashes"])
@pytest.mark.parametrize("name", [None, "beside.onnx"], ids=["in-place", "beside"])
def test_a_form_is_repaired_in_its_own_folder(tmp_path, form, ir_version, name):
    source = FORMS[form](tmp_path, ir_version)
    out = source.with_name(name or source.name)
    others = {key: content for key, content in snapshot(tmp_path).items() if tmp_path / key != out}
    onnxfix.repair(source, verify=False).save(out)
    assert others.items() <= snapshot(tmp_path).items()
    assert_same(run(out, FEEDS), EXPECTED)


def test_a_sibling_that_shares_the_data_file_stays_intact(tmp_path):
    source = external(tmp_path / "m.onnx", location="m.onnx.data")
    sibling = tmp_path / "sibling.onnx"
    sibling.write_bytes(source.read_bytes())
    model = onnx.load(source, load_external_data=False)
    model.graph.initializer.reverse()  # so that the new data file has another layout
    source.write_bytes(model.SerializeToString())
    onnxfix.repair(source, verify=False).save(source)
    for path in (source, sibling):
        assert_same(run(path, FEEDS), EXPECTED)


def test_an_unchanged_model_is_copied_with_its_data_and_repeats_leave_no_litter(tmp_path):
    source = external(tmp_path / "in" / "m.onnx", 8)
    for _ in range(2):
        onnxfix.repair(source, verify=False).save(f"{tmp_path}/same/")
        onnxfix.repair(source, verify=False, target="onnx@12").save(tmp_path / "changed" / "m.onnx")
    assert snapshot(tmp_path / "same") == snapshot(tmp_path / "in")
    assert snapshot(tmp_path / "changed").keys() == {"m.onnx", "m.onnx.data"}


def test_another_models_data_file_in_the_output_folder_is_left_alone(tmp_path):
    neighbour = saved(
        dense(8, seed=1), tmp_path / "out" / "other.onnx", save_as_external_data=True, location="weights.bin"
    )
    out = onnxfix.repair(external(tmp_path / "in" / "m.onnx", 8), verify=False).save(tmp_path / "out")
    assert_same(run(out, FEEDS), EXPECTED)
    assert_same(run(neighbour, FEEDS), run(dense(8, seed=1), FEEDS))


def test_out_may_not_be_the_sources_data_and_is_never_written_through(cli, tmp_path):
    source = external(tmp_path / "m.onnx")
    (tmp_path / "precious").write_text("precious")
    (tmp_path / "link.onnx").symlink_to("precious")
    code, _, err = cli("repair", source, tmp_path / "weights.bin")
    assert code == 2 and "holds the weights" in err
    assert cli("repair", source, tmp_path / "link.onnx").code == 0
    assert (tmp_path / "precious").read_text() == "precious"
    assert cli("repair", source, tmp_path / "precious" / "out.onnx").code == 2


@pytest.mark.parametrize("suffix", [".textproto", ".json"])
def test_the_output_format_follows_its_name(tmp_path, suffix):
    out = onnxfix.repair(dense(), verify=False).save(tmp_path / f"out{suffix}")
    assert out.read_text().isascii() and onnx.load(out).graph.initializer == dense().graph.initializer


def test_sparse_tensors_stay_sparse():
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { c = Constant() a = Add(x, w) y = Mul(a, c) }", 13, 11)
    for name in "wc":
        values, at = numpy_helper.from_array(np.array([5, 7], "f4"), name), numpy_helper.from_array(np.array([1, 4]))
        sparse = helper.make_sparse_tensor(values, at, [2, 3])
        if name == "w":
            model.graph.sparse_initializer.append(sparse)
        else:
            model.graph.node[0].attribute.append(helper.make_attribute("sparse_value", sparse))
    result = onnxfix.repair(model)
    assert result.changed and result.verification.passed
    assert (
        result.model.graph.sparse_initializer == model.graph.sparse_initializer and not result.model.graph.initializer
    )
    assert result.model.graph.node[0].attribute == model.graph.node[0].attribute


def test_zipmap_keeps_its_type():
    model = parse(
        """g (float[n, 2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 5]> (x) }""",
        13,
        11,
        ai_onnx_ml=1,
    )
    model.graph.output[0].type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    result = onnxfix.repair(model)
    assert result.changed and result.verification.passed and result.model.graph == model.graph


def test_training_info_is_kept_with_the_opset_that_it_is_written_for():
    model = dense()
    info = model.training_info.add(
        algorithm=onnx.parser.parse_graph("step () => (float[64, 64] next) { next = Neg(a) }")
    )
    info.update_binding.add(key="a", value="next")
    assert repaired(model, "cpu@1.17").training_info == model.training_info
    assert "training" in onnxfix.repair(model, target="onnx@12", verify=False).remaining[0].reason


def test_a_result_that_outgrows_protobuf_moves_to_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "PROTOBUF_LIMIT", (1 << 20) + 20_000)
    out = onnxfix.repair(saved(dense(), tmp_path / "in.onnx"), verify=False).save(tmp_path / "out.onnx")
    assert out.stat().st_size < 1000 < (tmp_path / "out.onnx.data").stat().st_size
    assert_same(run(out, FEEDS), EXPECTED)


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"content")
    return buffer.getvalue()


def tarred():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("m.onnx"))
    return buffer.getvalue()


def nested(depth):
    model = onnx.ModelProto(ir_version=8)
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    graph.name = "innermost"
    return model.SerializeToString()


def calling(callees):
    """`callees[i]` are the functions that function i calls."""
    model = parse("g (float x) => (float y) { y = local.F0(x) }", local=1)
    for index, called in enumerate(callees):
        nodes = [helper.make_node(f"F{callee}", ["x"], [f"v{n}"], domain="local") for n, callee in enumerate(called)]
        model.functions.append(helper.make_function("local", f"F{index}", ["x"], ["v0"], nodes, model.opset_import))
    return model.SerializeToString()


def with_wrong_shape():
    model = dense()
    model.graph.initializer[0].dims[0] = 1 << 40
    return model.SerializeToString()


WHOLE = dense().SerializeToString()
BAD_FILES = {
    "is empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "HTML page": b"\n<!DOCTYPE html><html></html>",
    "truncated": WHOLE[: len(WHOLE) // 2],
    "zip archive": zipped("m.onnx"),
    "compressed archive": gzip.compress(WHOLE),
    "tar archive": tarred(),
    ".ort format": b"\x14\0\0\0ORTM" + bytes(40),
    "PyTorch file": zipped("archive/data.pkl"),
    "PyTorch checkpoint": pickle.dumps({}, protocol=2),
    "safetensors": (30).to_bytes(8, "little") + b'{"w": {"dtype": "F32"}}',
    "not an ONNX model": b"Entry not found",
    "holds no graph": WHOLE[:2],
    "not UTF-8": WHOLE.replace(b"Relu", b"Re\xff\xfe"),
    "does not hold the data": with_wrong_shape(),
    "deeper than protobuf allows": nested(60),
    "call themselves": calling([[1], [0]]),
    "nested more than 64 deep": calling([[i + 1] for i in range(70)]),
    "more than 5,000,000 nodes": calling([[i + 1] * 2 for i in range(40)]),
}


def assert_refused(cli, source, words, *flags):
    out = source.parent / "refused" / "out.onnx"
    code, text, err = cli("repair", source, out, *flags)
    assert (code, text, err.count("\n")) == (2, "", 1) and words in err and source.name in err
    assert not out.parent.exists()


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_is_named_for_what_it_is(cli, tmp_path, words):
    (tmp_path / "m.onnx").write_bytes(BAD_FILES[words])
    assert_refused(cli, tmp_path / "m.onnx", words)


def test_missing_and_short_files_are_named(cli, tmp_path):
    assert_refused(cli, tmp_path / "m.onnx", "does not exist")
    assert_refused(cli, tmp_path, "is a folder")
    source = external(tmp_path / "m.onnx")
    os.truncate(tmp_path / "weights.bin", 20_000)
    assert_refused(cli, source, "weights.bin is too short")
    (tmp_path / "weights.bin").unlink()
    assert_refused(cli, source, "weights.bin is missing")
    (tmp_path / "m.json").write_text('{"model_type": "bert"}')
    assert_refused(cli, tmp_path / "m.json", "json format")


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_data_outside_the_folder_needs_the_users_word(cli, tmp_path, way):
    source = external(tmp_path / "in" / "m.onnx", 8)
    outside = (tmp_path / "in" / "weights.bin").rename(tmp_path / "weights.bin")
    if way == "link":
        (tmp_path / "in" / "weights.bin").symlink_to(outside)
    else:
        edit_entries(source, location="../weights.bin" if way == "parent" else str(outside))
    assert_refused(cli, source, "outside the model's folder")
    assert_refused(cli, source, "outside the model's folder", "--data-root", tmp_path / "elsewhere")
    assert cli("repair", source, tmp_path / "out" / "m.onnx", "--data-root", tmp_path, "--require-verified").code == 0
    assert_same(run(tmp_path / "out" / "m.onnx", FEEDS), EXPECTED)


def test_a_source_that_changes_before_the_save_is_noticed(tmp_path):
    result = onnxfix.repair(saved(dense(), tmp_path / "m.onnx"), verify=False)
    (tmp_path / "m.onnx").write_bytes(WHOLE + WHOLE)
    with pytest.raises(onnxfix.OnnxfixError, match="has changed"):
        result.save(tmp_path / "out.onnx")


@pytest.fixture
def earlier_out(tmp_path):
    """A source, and an earlier result with other weights under the names that a new one would take."""
    out = saved(dense(8, seed=1), tmp_path / "out.onnx", save_as_external_data=True, location="out.onnx.data")
    return external(tmp_path / "m.onnx"), out


@pytest.mark.parametrize("mishap", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_full_disk_or_ctrl_c_leaves_everything_as_it_was(cli, tmp_path, monkeypatch, earlier_out, mishap):
    def fail(descriptor):
        raise mishap

    before = snapshot(tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    code, _, err = cli("repair", *earlier_out)
    assert (code, "No space left" in err) == ((2, True) if isinstance(mishap, OSError) else (130, False))
    assert snapshot(tmp_path) == before


def test_a_disk_that_fails_once_in_mid_write_is_an_error(cli, tmp_path, monkeypatch, earlier_out):
    has_failed, copy = threading.Event(), DataFile.copy_to

    def fail_once(descriptor):
        if not has_failed.is_set():
            has_failed.set()
            raise OSError(errno.EIO, "Input/output error")

    def copy_after_the_failure(*arguments):
        assert has_failed.wait(60)
        copy(*arguments)

    before = snapshot(tmp_path)
    monkeypatch.setattr(os, "fsync", fail_once)
    monkeypatch.setattr(DataFile, "copy_to", copy_after_the_failure)
    code, _, err = cli("repair", *earlier_out, "--no-verify")
    assert (code, "Input/output error" in err, snapshot(tmp_path)) == (2, True, before)


KILLED_AT_A_RENAME = """
import os, pathlib, signal, sys, onnxfix
real, left = pathlib.Path.replace, [int(sys.argv[3])]
def replace(self, target):
    left[0] -= 1
    return real(self, target) if left[0] >= 0 else os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.replace = replace
onnxfix.repair(sys.argv[1], verify=False).save(sys.argv[2])
"""


@pytest.mark.parametrize("renames", range(4))
def test_a_kill_at_any_step_leaves_a_whole_model(earlier_out, renames):
    source, out = earlier_out
    done = subprocess.run([sys.executable, "-c", KILLED_AT_A_RENAME, source, out, str(renames)], cwd=Path(out).parent)
    finished = renames == 3
    assert done.returncode == (0 if finished else -signal.SIGKILL)
    assert_same(run(source, FEEDS), EXPECTED)
    assert_same(run(out, FEEDS), EXPECTED if finished else run(dense(8, seed=1), FEEDS))


@pytest.mark.parametrize(("name", "words"), [("", "is empty"), ("model.ort", "ORT format")])
def test_an_unusable_name_for_the_result_is_refused(name, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, before = onnxfix.repair(saved(dense(), tmp_path / "m.onnx"), verify=False), snapshot(tmp_path)
    with pytest.raises(onnxfix.OnnxfixError, match=words):
        result.save(name)
    assert snapshot(tmp_path) == before


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse such names")
def test_a_name_that_is_not_utf8(cli, tmp_path):
    source = saved(dense(), tmp_path / "m.onnx", save_as_external_data=True)
    out = tmp_path / os.fsdecode(b"caf\xe9.onnx")
    assert cli("repair", source, out, "--require-verified").code == 0 and onnxfix.verify(source, out).passed


def test_the_text_syntax_is_refused_where_it_would_lose_something(tmp_path):
    model = dense()
    model.graph.node[0].doc_string = "kept"
    result = onnxfix.repair(model, verify=False)
    with pytest.raises(onnxfix.OnnxfixError, match="doc strings"):
        result.save(tmp_path / "m.onnxtxt")
    assert onnx.load(result.save(tmp_path / "m.textproto")).graph.node[0].doc_string == "kept"


def test_hard_linked_data_meets_the_standard(tmp_path):
    source = saved(dense(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    os.link(tmp_path / "w.bin", tmp_path / "twin.bin")
    assert onnxfix.repair(source, target="onnx").ok


def test_the_data_of_an_ir_model_is_protected_and_checked(tmp_path):
    model = onnx_ir.load(saved(dense(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin"))
    with pytest.raises(onnxfix.OnnxfixError, match="holds the weights"):
        onnxfix.repair(model, verify=False).save(tmp_path / "w.bin")
    (tmp_path / "w.bin").unlink()
    with pytest.raises(onnxfix.OnnxfixError, match=r"w\.bin is missing"):
        onnxfix.check(model)


def with_data_key(folder, key, value):
    path = saved(dense(8), folder / "m.onnx", save_as_external_data=True, location="data")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(("key", "value"), [("basepath", "/elsewhere"), ("checksum", ""), ("prepacked_0", "k|0;4;0")])
def test_a_data_key_that_a_release_refuses_is_dropped(tmp_path, release, key, value):
    path = with_data_key(tmp_path, key, value)
    with pytest.raises(RunFailure, match="model format error"):
        release(OLD).place(path, "cpu")
    result = onnxfix.repair(path, target=f"cpu@{OLD}", verify=False)
    result.save(tmp_path / "out.onnx")
    feeds = random_feeds(dense(8))
    assert result.changed and result.ok
    assert_same(release(OLD).run(tmp_path / "out.onnx", [feeds])[0], run(dense(8), feeds))


def test_an_unknown_data_key_is_not_ignored(tmp_path):
    with pytest.raises(onnxfix.OnnxfixError, match="unknown key 'compression'"):
        onnxfix.check(with_data_key(tmp_path, "compression", "zstd"))

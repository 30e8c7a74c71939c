import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx
import pytest

import onnxfix
from onnxfix.batch import local, state
from onnxfix.batch.task import Task, Worker
from onnxfix.options import RepairOptions
from tests.helpers import FIXTURES, assert_same, dense, parse, random_feeds, run, saved, snapshot


@pytest.fixture
def zoo(tmp_path):
    root = tmp_path / "zoo"
    saved(dense(), root / "a" / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    saved(dense(8), root / "b" / "sound.ONNX")
    (root / "a" / "config.json").write_text("{}")
    (root / "b" / "loop").symlink_to(root)
    return root


def outcomes(reports):
    return {report.source: report.outcome for report in reports}


def redone(*arguments, **options):
    names = []
    onnxfix.repair_many(
        *arguments, verify=False, jobs=1, on_progress=lambda report, *_: names.append(report.source), **options
    )
    return sorted(names)


def visible(folder):
    return sorted(name for name in snapshot(folder) if not name.startswith(".onnxfix/"))


def test_the_output_is_a_usable_zoo_and_a_bad_model_is_a_row(cli, zoo):
    (zoo / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    out = zoo / "repaired"
    code, text, progress = cli("batch", zoo, out, "--jobs", 2)
    assert code == 2 and "Git LFS pointer" in text and "[3/3]" in progress
    assert [line.split()[1:3] for line in text.splitlines()[1:3]] == [["repaired", "passed"], ["ok", "passed"]]
    assert visible(out) == ["a/config.json", "a/model.onnx", "a/model.onnx.data", "b/sound.ONNX"]
    assert (out / "b" / "sound.ONNX").read_bytes() == (zoo / "b" / "sound.ONNX").read_bytes()
    feeds = random_feeds(dense())
    assert_same(run(out / "a" / "model.onnx", feeds), run(dense(), feeds))


def test_a_rerun_redoes_only_what_changed(zoo, tmp_path, monkeypatch):
    out, both = tmp_path / "out", ["a/model.onnx", "b/sound.ONNX"]
    first = onnxfix.repair_many(zoo, out, verify=False)
    assert redone(zoo, out) == [] and onnxfix.repair_many(zoo, out, verify=False) == first

    other = saved(dense(seed=1), tmp_path / "other" / "m.onnx", save_as_external_data=True, location="data")
    shutil.copy(other.with_name("data"), zoo / "a" / "model.onnx_data")
    (zoo / "a" / "config.json").write_text("{ }")
    assert redone(zoo, out) == both[:1]
    feeds = random_feeds(dense())
    assert_same(run(out / "a" / "model.onnx", feeds), run(dense(seed=1), feeds))
    assert visible(out / "a") == ["config.json", "model.onnx", "model.onnx.1.data"]
    assert (out / "a" / "config.json").read_text() == "{ }"

    (out / "b" / "sound.ONNX").unlink()
    assert redone(zoo, out) == both[1:]
    assert redone(zoo, out, target="onnx") == both
    monkeypatch.setattr(state, "__version__", "next")
    assert redone(zoo, out, target="onnx") == both


def trapped(folder, names):
    """Models of one custom operator each, which the pass below reacts to."""
    for name in names:
        saved(parse(f"g (float[2] x) => (float[2] y) {{ y = acme.{name}(x) }}", acme=1), folder / f"{name}.onnx")

    @onnxfix.rewrites(*(f"acme::{name}" for name in names), opset=13)
    def trap(op, node):
        if node.op_type == "Crash":
            os.kill(os.getpid(), signal.SIGKILL)
        while node.op_type == "Hang":
            time.sleep(1)
        return op.Neg(node.inputs[0])

    return trap


def test_a_crash_or_a_hang_stops_nothing(tmp_path):
    trap = trapped(tmp_path / "in", ["Crash", "Fine", "Hang"])
    crash, fine, hang = onnxfix.repair_many(
        tmp_path / "in", tmp_path / "out", verify=False, jobs=2, time_limit=20, passes=[trap]
    )
    assert "SIGKILL" in crash.error and "within 20 s" in hang.error and fine.ok
    assert visible(tmp_path / "out") == ["Fine.onnx"]


def test_a_killed_run_resumes(tmp_path):
    for index in range(6):
        shutil.copy(FIXTURES / "networks" / "gpt.onnx", saved(dense(), tmp_path / "in" / f"{index}.onnx"))
    command = [
        sys.executable,
        "-m",
        "onnxfix",
        "batch",
        "--no-verify",
        "--jobs",
        "1",
        tmp_path / "in",
        tmp_path / "out",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        finished = process.stderr.readline().split()[1].rstrip(":")
        process.kill()
    again = redone(tmp_path / "in", tmp_path / "out")
    assert again and finished not in again
    assert visible(tmp_path / "out") == [f"{index}.onnx" for index in range(6)]


@pytest.mark.parametrize(("tasks_that_fit", "workers_used"), [(0.5, 1), (1.5, 1), (2, 2), (9, 3)])
def test_workers_are_reused_and_limited_by_jobs_and_memory(monkeypatch, tmp_path, tasks_that_fit, workers_used):
    used = set()
    monkeypatch.setattr(Worker, "handle", lambda worker, task: used.add(worker) or task.name)
    tasks = [Task(f"{index}", tmp_path, tmp_path, RepairOptions(), None, 1, 0) for index in range(8)]
    done = [name for _, name in local.run(tasks, jobs=3, memory=int(tasks_that_fit * tasks[0].memory))]
    assert sorted(done) == [task.name for task in tasks] and len(used) == workers_used


def test_bad_usage_is_refused_before_any_work(cli, zoo, tmp_path):
    (tmp_path / "empty").mkdir()
    for arguments in (
        [zoo, zoo],
        [zoo / "a", zoo],
        [tmp_path / "empty", tmp_path / "out"],
        [zoo / "a" / "model.onnx", tmp_path / "out"],
        [zoo, tmp_path / "out", "--jobs", 0],
        [zoo, tmp_path / "out", "-t", "tpu"],
        [zoo, tmp_path / "out", "--skip", "x"],
    ):
        assert cli("batch", *arguments).code == 2
    assert not (tmp_path / "out").exists()


def test_a_record_of_format_1_still_counts(tmp_path):
    record = json.loads((FIXTURES / "formats" / "batch-record-1.json").read_text())
    for root, key in ((tmp_path / "in", "read"), (tmp_path / "out", "written")):
        for name, (size, modified) in record[key].items():
            (root / ".onnxfix").mkdir(parents=True)
            (root / name).write_bytes(bytes(size))
            os.utime(root / name, ns=(modified, modified))
    shutil.copy(
        FIXTURES / "formats" / "batch-record-1.json",
        tmp_path / "out" / ".onnxfix" / "d7c4b743081e6ccdf263598ab3a94f5d.json",
    )
    task = Task(
        "model.onnx", tmp_path / "in" / "model.onnx", tmp_path / "out" / "model.onnx", RepairOptions(), None, 1, 0
    )
    assert (
        state.State(tmp_path / "in", tmp_path / "out", record["settings"]).finished(task).report.outcome == "repaired"
    )


def test_a_dask_cluster_finishes_although_a_worker_is_killed_midway(tmp_path):
    from distributed import Client, LocalCluster

    names = [f"Op{index}" for index in range(6)]
    trapped(tmp_path / "in", names)
    killed = tmp_path / "killed"

    @onnxfix.rewrites(*(f"acme::{name}" for name in names), opset=13)
    def kills_its_dask_worker_once(op, node):
        if node.op_type == "Op3" and not killed.exists():
            killed.write_text(str(os.getppid()))
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(30)
        return op.Neg(node.inputs[0])

    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        with Client(cluster) as client:
            workers = client.run(os.getpid).values()
        options = {"scheduler": cluster.scheduler_address, "passes": [kills_its_dask_worker_once]}
        reports = onnxfix.repair_many(tmp_path / "in", tmp_path / "out", verify=False, **options)
    assert int(killed.read_text()) in workers
    assert outcomes(reports) == {f"{name}.onnx": "repaired" for name in names}
    assert {onnx.load(tmp_path / "out" / f"{name}.onnx").graph.node[0].op_type for name in names} == {"Neg"}


@pytest.mark.parametrize("fate", ["leaves", "fails"])
def test_an_earlier_result_keeps_its_weights(fate, tmp_path):
    root, out, feeds = tmp_path / "zoo", tmp_path / "out", random_feeds(dense())
    model = saved(dense(), root / "m.onnx", save_as_external_data=True, location="m.onnx.data")
    saved(dense(8), root / "other.onnx")
    redone(root, out)
    (root / "m.onnx.data").write_bytes(bytes(2 * 64 * 64 * 4))
    if fate == "leaves":
        model.unlink()
    else:
        model.write_text("damaged")
        shutil.rmtree(out / ".onnxfix")
    redone(root, out)
    assert_same(run(out / "m.onnx", feeds), run(dense(), feeds))


def test_the_output_may_not_be_a_part_of_the_input(zoo, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "a").symlink_to(zoo / "a")
    before = snapshot(zoo / "a")
    for out in (zoo / "a", tmp_path / "out"):
        with pytest.raises(onnxfix.OnnxfixError, match="a part of the input"):
            redone(zoo, out)
    assert snapshot(zoo / "a") == before


def test_a_missing_python_is_one_message(zoo, tmp_path):
    with pytest.raises(onnxfix.OnnxfixError, match="no such interpreter"):
        onnxfix.repair_many(zoo, tmp_path / "out", python=tmp_path / "nothing")
    assert not (tmp_path / "out").exists()


def test_a_killed_worker_leaves_no_temporary_files(tmp_path, monkeypatch):
    @onnxfix.rewrites("acme::Crash", opset=13)
    def litter(op, node):
        (tmp_path / "litter").write_text(tempfile.mkdtemp())
        os._exit(1)

    trapped(tmp_path / "in", ["Crash"])
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    earlier = tmp_path / "out" / ".onnxfix-scratch" / "of-a-killed-run"
    earlier.mkdir(parents=True)
    seen = []
    options = {"verify": False, "passes": [litter], "on_progress": lambda *_: seen.append(earlier.exists())}
    onnxfix.repair_many(tmp_path / "in", tmp_path / "out", **options)
    assert seen == [False] and not Path((tmp_path / "litter").read_text()).exists()


def test_a_full_disk_leaves_a_true_summary(cli, zoo, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copy2", full)
    monkeypatch.setattr(state.State, "record", full)
    code, text, _ = cli("batch", zoo, tmp_path / "out", "--no-verify", "--jobs", 1, "--report", tmp_path / "r.html")
    assert code == 2 and "2 models: 1 repaired, 1 ok; 1 other file not copied" in text
    assert "3 models" not in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("failure", ["error", "mismatch", "time limit"])
@pytest.mark.parametrize("changed", [None, "m.onnx", "m.onnx.data"])
def test_a_model_that_now_fails_loses_only_onnxfixs_own_output(failure, changed, tmp_path):
    root, out = tmp_path / "zoo", tmp_path / "out"
    model = saved(dense(), root / "m.onnx", save_as_external_data=True, location="weights")
    redone(root, out)
    if changed:
        os.utime(out / changed, (1, 1))
    options = {"time_limit": 0.01}
    if failure == "error":
        model.write_text("damaged")
        options = {}
    elif failure == "mismatch":
        reference = dense()
        reference.graph.initializer[0].raw_data = bytes(len(reference.graph.initializer[0].raw_data))
        options = {"reference": reference, "prove": False}
    (report,) = onnxfix.repair_many(root, out, **options)
    assert report.outcome == failure.replace("time limit", "error")
    assert [(out / name).exists() for name in ("m.onnx", "m.onnx.data")] == [bool(changed)] * 2
    assert ("It stays" if changed else "was removed") in report.notes[-1]
    assert len(list(out.glob(".onnxfix/*.json"))) == (failure == "mismatch")


def test_the_summary_says_that_an_earlier_output_was_removed(cli, zoo, tmp_path):
    redone(zoo, tmp_path / "out")
    (zoo / "b" / "sound.ONNX").write_text("damaged")
    assert "b/sound.ONNX: The earlier result" in cli("batch", zoo, tmp_path / "out", "--no-verify").out


def test_a_dask_scheduler_without_workers_is_not_waited_for_in_silence(tmp_path):
    from distributed import LocalCluster

    saved(dense(), tmp_path / "in" / "model.onnx")
    notices = []
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        options = {"scheduler": cluster.scheduler_address, "time_limit": 1, "progress": notices.append}
        with pytest.raises(onnxfix.OnnxfixError, match="has had no workers"):
            onnxfix.repair_many(tmp_path / "in", tmp_path / "out", verify=False, **options)
    assert ["has no workers" in notice for notice in notices] == [True]

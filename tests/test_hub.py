"""`hf://` inputs, against a folder that stands in for the Hub."""

import fnmatch
import shutil

import huggingface_hub
import onnx
import pytest

import onnxfix
from onnxfix.runtimes import RunFailure
from tests.helpers import NEWEST, OLD, assert_same, dense, random_feeds, run, saved, snapshot


@pytest.fixture
def cache(tmp_path, monkeypatch):
    remote, local = tmp_path / "remote", tmp_path / "cache"
    saved(dense(), remote / "onnx" / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    saved(dense(8), remote / "other" / "small.onnx")
    for name in ("config.json", "model.safetensors"):
        (remote / name).write_text("{}")

    def list_repo_files(repo_id, repo_type, revision):
        if (repo_id, repo_type) != ("owner/repo", "model") or revision not in (None, "v1", "refs/pr/3", "a/b"):
            raise OSError("404 Repository Not Found")
        return sorted(snapshot(remote))

    def hf_hub_download(filename, **repo):
        (local / filename).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / filename, local / filename)

    def snapshot_download(ignore_patterns, allow_patterns=None, local_files_only=False, **repo):
        if local_files_only:
            raise FileNotFoundError("not cached")
        for name in list_repo_files(**repo):
            allowed, ignored = (
                any(fnmatch.fnmatch(name, p) for p in group) for group in (allow_patterns or ["*"], ignore_patterns)
            )
            if allowed and not ignored:
                hf_hub_download(name)
        return local

    for function in (list_repo_files, hf_hub_download, snapshot_download):
        monkeypatch.setattr(huggingface_hub, function.__name__, function)
    return local


@pytest.mark.parametrize(
    "address",
    [
        "hf://owner/repo/onnx/model.onnx",
        "hf://owner/repo@v1/onnx/",
        "hf://owner/repo@refs/pr/3/onnx/model.onnx",
        "hf://owner/repo@a%2Fb/onnx",
        "hf://models/owner/repo/onnx",
    ],
)
def test_one_model_comes_with_its_data_and_nothing_else(cache, address):
    assert onnxfix.repair(address, verify=False).changed
    assert sorted(snapshot(cache)) == ["onnx/model.onnx", "onnx/model.onnx_data"]


def test_a_repository_is_a_zoo(cache, cli, tmp_path):
    assert "2 models: 1 repairable, 1 ok" in cli("check", "hf://owner/repo", "-t", "cpu@1.17").out
    assert cli("batch", "hf://owner/repo", tmp_path / "out", "--no-verify", "--jobs", 1).code == 0
    assert (tmp_path / "out" / "config.json").exists() and not (cache / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("hf://owner/repo", "Name one of"),
        ("hf://owner/repo/x.onnx", "no models"),
        ("hf://owner/gone", "404"),
        ("hf://owner", "form"),
        ("hf://owner/repo/../x.onnx", "form"),
        ("hf://buckets/owner/repo", "form"),
    ],
)
def test_a_bad_address_is_explained(cache, address, words):
    with pytest.raises(onnxfix.OnnxfixError, match=words):
        onnxfix.repair(address)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """A model in the layout of huggingface_hub's default cache, with the Hub out of reach."""
    cache, commit = tmp_path / "hub", "c" * 40
    repository = cache / "models--owner--repo"
    model = repository / "snapshots" / commit / "onnx" / "model.onnx"
    saved(dense(8), model, save_as_external_data=True, location="model.onnx_data")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    (repository / "blobs").mkdir()
    for file, digest in ((model, "a" * 64), (model.with_name("model.onnx_data"), "b" * 64)):
        shared = cache / "blobs" / digest[:2] / digest
        shared.parent.mkdir(parents=True)
        (repository / "blobs" / digest).symlink_to(file.rename(shared))
        file.symlink_to(repository / "blobs" / digest)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return model


@pytest.mark.parametrize("address", ["hf://owner/repo/onnx/model.onnx", "hf://owner/repo/onnx", "hf://owner/repo"])
def test_a_model_in_shared_blobs_is_repaired_offline(cached, cli, tmp_path, address):
    assert cli("check", address, "-t", "cpu@1.17").code == 0
    assert cli("repair", address, tmp_path / "out.onnx", "--no-verify").code == 0
    feeds = random_feeds(dense(8))
    assert_same(run(onnx.load(tmp_path / "out.onnx"), feeds), run(dense(8), feeds))


def test_only_new_releases_refuse_shared_blobs(cached, release):
    release(OLD).place(cached, "cpu")
    with pytest.raises(RunFailure, match="escapes"):
        release(NEWEST).place(cached, "cpu")
    assert [onnxfix.check(cached, target=f"cpu@{version}").ok for version in (OLD, NEWEST)] == [True, False]


def test_a_model_cannot_name_the_blob_of_another(cached):
    model = onnx.load(cached, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = f"../../../../blobs/bb/{'b' * 64}"
    cached.write_bytes(model.SerializeToString())
    with pytest.raises(onnxfix.OnnxfixError, match="outside the model's folder"):
        onnxfix.check(cached)


def test_a_folder_brings_the_safetensors_that_a_model_names(cache, cli, tmp_path):
    model = tmp_path / "remote" / "other" / "odd.onnx"
    saved(dense(), model, save_as_external_data=True, location="weights.safetensors")
    assert cli("batch", "hf://owner/repo", tmp_path / "out", "--no-verify", "--jobs", 1).code == 0
    assert (cache / "other" / "weights.safetensors").exists() and not (cache / "model.safetensors").exists()

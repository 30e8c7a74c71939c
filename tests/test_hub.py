"""`hf://` inputs, against a folder that stands in for the Hub."""

import fnmatch
import shutil

import huggingface_hub
import pytest

import onnxfix
from tests.helpers import dense, saved, snapshot


@pytest.fixture
def cache(tmp_path, monkeypatch):
    remote, local = tmp_path / "remote", tmp_path / "cache"
    saved(dense(), remote / "onnx" / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    saved(dense(8), remote / "other" / "small.onnx")
    for name in ("config.json", "model.safetensors"):
        (remote / name).write_text("{}")

    def list_repo_files(repo_id, revision):
        if (repo_id, revision) not in (("owner/repo", None), ("owner/repo", "v1")):
            raise OSError("404 Repository Not Found")
        return sorted(snapshot(remote))

    def hf_hub_download(filename, **repo):
        (local / filename).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / filename, local / filename)

    def snapshot_download(allow_patterns, ignore_patterns, **repo):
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


@pytest.mark.parametrize("address", ["hf://owner/repo/onnx/model.onnx", "hf://owner/repo@v1/onnx/"])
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
    ],
)
def test_a_bad_address_is_explained(cache, address, words):
    with pytest.raises(onnxfix.OnnxfixError, match=words):
        onnxfix.repair(address)

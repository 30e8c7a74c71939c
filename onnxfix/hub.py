"""`hf://owner/repo[@revision][/path]` as an input, through huggingface_hub's cache."""

import contextlib
import glob
import posixpath
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from onnxfix import folders
from onnxfix.errors import OnnxfixError

_OTHER_FRAMEWORKS = "*.safetensors *pytorch_model*.bin *.pt *.pth *.ckpt *.h5 *.msgpack *.ot *.gguf *.tflite".split()


def is_address(given: object) -> bool:
    return isinstance(given, str) and given.startswith("hf://")


def fetch_model(address: str, data_locations: Callable[[Path], set[str]]) -> Path:
    """Download one model and the data files that it names."""
    with _repository(address) as (hub, repo, path):
        listed = _files_of(hub, repo)
        inside = [
            name for name in listed if name.startswith(f"{path}/" if path else "") and folders.is_model(Path(name))
        ]
        candidates = [path] if path in listed else inside
        if len(candidates) != 1:
            choice = f"Name one of: {', '.join(candidates[:8])}" if candidates else "Check the path"
            raise OnnxfixError(f"{address} holds {len(candidates) or 'no'} models. {choice}")
        model = Path(hub.hf_hub_download(filename=candidates[0], **repo))
        for name in _beside(candidates[0], data_locations(model)).intersection(listed):
            hub.hf_hub_download(filename=name, **repo)
        return model


def _beside(model: str, locations: Iterable[str]) -> set[str]:
    return {posixpath.normpath(posixpath.join(posixpath.dirname(model), one.replace("\\", "/"))) for one in locations}


def fetch_folder(address: str, data_locations: Callable[[Path], set[str]]) -> Path:
    """Download a repository or a folder of it, without the weights that none of its ONNX models names."""
    with _repository(address) as (hub, repo, path):
        wanted = [f"{glob.escape(path)}/*"] if path else None
        root = Path(hub.snapshot_download(allow_patterns=wanted, ignore_patterns=_OTHER_FRAMEWORKS, **repo))
        named: set[str] = set()
        for model in (Path(path, name) for name in folders.walk(root / path) if folders.is_model(name)):
            with contextlib.suppress(OnnxfixError):  # the model's own report says why it is unreadable
                named |= _beside(model.as_posix(), data_locations(root / model))
        missing = {name for name in named if not (root / name).exists()}
        for name in missing.intersection(_files_of(hub, repo) if missing else ()):
            hub.hf_hub_download(filename=name, **repo)
        return root / path


def blob_folders(folder: Path) -> list[Path]:
    """The blob folders that links in a folder of the Hub's cache lead to: the repository's own, and the shared one."""
    for snapshots in folder.parents:
        if snapshots.name == "snapshots" and "--" in snapshots.parent.name:
            return [snapshots.parent / "blobs", snapshots.parent.parent / "blobs"]
    return []


def _files_of(hub: Any, repo: dict[str, Any]) -> list[str]:
    """The repository's files or, if the Hub does not answer, those that are cached."""
    try:
        return list(hub.list_repo_files(**repo))
    except Exception as unanswered:
        try:
            cached = Path(hub.snapshot_download(local_files_only=True, ignore_patterns="*", **repo))
        except FileNotFoundError:
            raise unanswered from None
        return [name.as_posix() for name in folders.walk(cached)]


@contextlib.contextmanager
def _repository(address: str) -> Iterator[tuple[Any, dict[str, Any], str]]:
    try:
        import huggingface_hub
        from huggingface_hub import parse_hf_uri
    except ImportError as error:
        raise OnnxfixError("hf:// needs a recent huggingface_hub. Install onnxfix with its [hub] extra") from error
    malformed = f"{address} is not of the form hf://owner/repo[@revision][/path]"
    try:
        uri = parse_hf_uri(address.rstrip("/"))
    except ValueError as error:
        raise OnnxfixError(malformed) from error
    if uri.is_bucket or ".." in PureWindowsPath(uri.path_in_repo).parts:
        raise OnnxfixError(malformed)
    try:
        yield huggingface_hub, {"repo_id": uri.id, "repo_type": uri.type, "revision": uri.revision}, uri.path_in_repo
    except OnnxfixError:
        raise
    except Exception as error:  # huggingface_hub's errors and its HTTP library's share no base class
        raise OnnxfixError(f"cannot download {address}: {' '.join(str(error).split())[:300]}") from error

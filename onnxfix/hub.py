"""`hf://owner/repo[@revision][/path]` as an input, through huggingface_hub's cache."""

import contextlib
import glob
import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from onnxfix import folders
from onnxfix.errors import OnnxfixError

_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<path>.*?))?/*")
_OTHER_FRAMEWORKS = "*.safetensors *pytorch_model*.bin *.pt *.pth *.ckpt *.h5 *.msgpack *.ot *.gguf *.tflite".split()


def is_address(given: object) -> bool:
    return isinstance(given, str) and given.startswith("hf://")


def fetch_model(address: str, data_locations: Callable[[Path], set[str]]) -> Path:
    """Download one model and the data files that it names."""
    with _repository(address) as (hub, repo, path):
        listed = hub.list_repo_files(**repo)
        inside = [
            name for name in listed if name.startswith(f"{path}/" if path else "") and folders.is_model(Path(name))
        ]
        candidates = [path] if path in listed else inside
        if len(candidates) != 1:
            choice = f"Name one of: {', '.join(candidates[:8])}" if candidates else "Check the path"
            raise OnnxfixError(f"{address} holds {len(candidates) or 'no'} models. {choice}")
        model = Path(hub.hf_hub_download(filename=candidates[0], **repo))
        for location in data_locations(model):
            name = posixpath.normpath(posixpath.join(posixpath.dirname(candidates[0]), location.replace("\\", "/")))
            if name in listed:
                hub.hf_hub_download(filename=name, **repo)
        return model


def fetch_folder(address: str) -> Path:
    """Download a repository or a folder of it, without the weights for other frameworks."""
    with _repository(address) as (hub, repo, path):
        wanted = [f"{glob.escape(path)}/*"] if path else None
        return Path(hub.snapshot_download(allow_patterns=wanted, ignore_patterns=_OTHER_FRAMEWORKS, **repo)) / path


@contextlib.contextmanager
def _repository(address: str) -> Iterator[tuple[Any, dict[str, Any], str]]:
    match = _ADDRESS.fullmatch(address)
    if not match or ".." in (match["path"] or "").split("/"):
        raise OnnxfixError(f"{address} is not of the form hf://owner/repo[@revision][/path]")
    try:
        import huggingface_hub
    except ImportError as error:
        raise OnnxfixError("hf:// needs huggingface_hub. Install onnxfix with its [hub] extra") from error
    try:
        yield huggingface_hub, {"repo_id": match["repo"], "revision": match["revision"]}, match["path"] or ""
    except OnnxfixError:
        raise
    except Exception as error:  # its HTTP library's errors share no base class with its own
        raise OnnxfixError(f"cannot download {address}: {' '.join(str(error).split())[:300]}") from error

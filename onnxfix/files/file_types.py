"""Says what a file is, when it is not an ONNX model."""

import re
from pathlib import Path

_HEAD_BYTES = 1024
_EXPORT = "Export the model with torch.onnx.export first"
_UNPACK = "Unpack it and pass the .onnx file inside"

# The first match wins.
_SIGNATURES = (
    (rb"\A\Z", "is empty. The download or export that made it did not finish; repeat it"),
    (rb"\Aversion https://git-lfs", "is a Git LFS pointer, not the model. Run `git lfs pull` to fetch it"),
    (
        rb"(?i)\A(\xef\xbb\xbf)?\s*(<!doctype|<html|<head|<\?xml|<!--)",
        "is an HTML page, not a model. Download the raw file (on Hugging Face: /resolve/, not /blob/)",
    ),
    (
        rb"(?s)\A.{4}ORTM",
        "is in ONNX Runtime's .ort format, which cannot be turned back. Pass the .onnx it was made from",
    ),
    (rb"(?s)\A.{4}TFL3", "is a TensorFlow Lite model. Convert it to ONNX first"),
    (rb"\AGGUF", "is a GGUF file. Export the original model to ONNX first"),
    (rb"\A\x89HDF", "is an HDF5 (Keras) file. Convert it to ONNX first"),
    (rb'(?s)\A.{4}\0\0\0\0\{\s*"', f"is a safetensors file, which holds weights but no graph. {_EXPORT}"),
    (rb"(?s)\APK\x03\x04.*(data\.pkl|/\.data/|/archive_format)", f"is a PyTorch file. {_EXPORT}"),
    (rb"\A\x80[\x02-\x05]", f"is a pickle, such as a PyTorch checkpoint. {_EXPORT}"),
    (rb"\APK(\x03\x04|\x05\x06)", f"is a zip archive. {_UNPACK}"),
    (rb"\A(\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!)", f"is a compressed archive. {_UNPACK}"),
    (rb"(?s)\A.{257}ustar", f"is a tar archive. {_UNPACK}"),
)


def what_it_is(path: Path) -> str | None:
    """What the file is, as the rest of a sentence that begins with its name. None if no signature matches."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return next((verdict for signature, verdict in _SIGNATURES if re.match(signature, head)), None)

"""Builds the null device: stubs of NVIDIA's libraries, with which the real CUDA provider loads without a GPU."""

import hashlib
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from onnxfix.runtimes.install.cache import READY

_SOURCE = Path(__file__).with_name("null_device.c")
_TOOLS = ("gcc", "nm", "readelf")
_OPENED_LAZILY = ("libcuda.so.1", "libcudnn.so.9", "libcudnn.so")
_NVIDIA_SYMBOL = re.compile(r"(__)?cu|nvrtc|nccl|create(Infer|NvOnnx)|getInferLib|getPluginReg|initLibNv")


def obstacle() -> str | None:
    """Why the null device cannot be built here, if it cannot."""
    if sys.platform != "linux":
        return "the null device needs Linux"
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        return f"the null device needs gcc and binutils ({', '.join(missing)} not found)"
    return None


def provider_libraries(package: Path) -> list[Path]:
    # Listing the kernels loads the TensorRT provider too.
    paths = [package / "capi" / f"libonnxruntime_providers_{name}.so" for name in ("cuda", "tensorrt")]
    return [path for path in paths if path.exists()]


def fingerprint(runtimes: list[Path]) -> str:
    identity = [(str(path), path.stat().st_size) for path in runtimes]
    return hashlib.sha256(repr(identity).encode() + _SOURCE.read_bytes()).hexdigest()[:16]


def is_sound(folder: Path) -> bool:
    """Whether the libraries are as `build` left them."""
    try:
        return (folder / READY).read_bytes() == _digest(folder)
    except OSError:
        return False


def _digest(folder: Path) -> bytes:
    libraries = b"".join(path.name.encode() + path.read_bytes() for path in sorted(folder.glob("lib*")))
    return hashlib.sha256(libraries).hexdigest().encode()


def build(runtimes: list[Path], folder: Path, execute: Callable[..., str]) -> None:
    """Write one library for each that the providers link or open. Calls that the C file lacks return success."""
    libraries, symbols = set(_OPENED_LAZILY), set[str]()
    for runtime in runtimes:
        libraries.update(re.findall(r"\[(lib(?:cu|nv)[^\]]*)\]", execute("readelf", "-d", runtime)))
        imported = (line.split()[-1].split("@")[0] for line in execute("nm", "-Du", runtime).splitlines())
        symbols.update(filter(_NVIDIA_SYMBOL.match, imported))
        constants = execute("readelf", "-p", ".rodata", runtime)
        symbols.update(re.findall(r"\]  (cu(?:dnn)?[A-Z]\w+)$", constants, re.MULTILINE))
    cuda_major = next(name for name in libraries if name.startswith("libcudart")).split(".")[2]

    folder.mkdir()
    generated = folder / "generated.c"
    generated.write_text("".join(f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n" for name in symbols))
    objects = []
    for source in (_SOURCE, generated):
        objects.append(folder / f"{source.stem}.o")
        execute("gcc", "-c", "-fPIC", f"-DCUDA_MAJOR={cuda_major}", source, "-o", objects[-1])
    for name in libraries:
        execute("gcc", "-shared", *objects, f"-Wl,-soname,{name},--default-symver", "-o", folder / name)
    (folder / READY).write_bytes(_digest(folder))

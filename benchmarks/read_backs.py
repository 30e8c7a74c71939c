"""Counts the values that a real WebGPU session reads back in mid-graph, before and after a repair.

usage: python -m benchmarks.read_backs [MODEL]...    (default: all-MiniLM-L6-v2, plain and quantized; needs an adapter)
"""

import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

import onnxfix
from onnxfix.runtimes.ort.process import OrtProcess
from onnxfix.runtimes.ort.webgpu import adapters

RELEASE = "1.32.0"
REPOSITORY, FILES = "Xenova/all-MiniLM-L6-v2", ["onnx/model.onnx", "onnx/model_quantized.onnx"]


def main(paths):
    with OrtProcess(adapters.install(RELEASE, print)) as runner, tempfile.TemporaryDirectory() as folder:
        for path in map(Path, paths or [hf_hub_download(REPOSITORY, name) for name in FILES]):
            result = onnxfix.repair(path, "webgpu", allow_lossy=True)
            models = path, result.save(Path(folder, path.name))
            before, after = (len(runner.place(model, adapters.WEBGPU).read_backs) for model in models)
            print(f"{path.name}: {before} read-backs before, {after} after; {result.verification.summary}")


if __name__ == "__main__":
    main(sys.argv[1:])

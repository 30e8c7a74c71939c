"""Times networks on a GPU as exported, repaired, exported again at an older opset, and repaired as a CUDA graph.

usage: python -m benchmarks.gpu_latency [--only WORD] [--release VERSION] [--tiny] [--device cpu]

It needs torch, transformers, scipy and onnxscript, and each release's CUDA and cuDNN on the library path.
`--tiny --device cpu` tries the benchmark itself without a GPU. Why a cell failed goes to stderr.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import onnxfix
from benchmarks import gpu_networks as networks
from onnxfix.runtimes.ort.wheels import install_release

FIRST_DYNAMO_OPSET = 18  # older ones take the TorchScript exporter


class Row(NamedTuple):
    title: str
    network: Callable
    opset: int
    releases: list[str]
    older_opset: int | None = None


ROWS = [
    Row("GPT step", networks.gpt, 17, ["1.17.1"], 15),
    Row("RT-DETR", networks.rt_detr, 17, ["1.17.1"]),
    Row("BERT-base", networks.bert, 17, ["1.17.1"]),
    Row("Mask2Former", networks.mask2former, 17, ["1.17.1", "1.32.0"]),
    Row("ResNet-50", networks.resnet, 22, ["1.23.2", "1.32.0"], 17),
    Row("RT-DETR", networks.rt_detr, 23, ["1.32.0"], 17),
    Row("Llama", networks.llama, 23, ["1.17.1", "1.32.0"], 18),
]


def export(module, inputs, opset, folder):
    path = folder / f"opset{opset}.onnx"
    with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
        dynamo = opset >= FIRST_DYNAMO_OPSET
        torch.onnx.export(
            module, tuple(inputs.values()), path, input_names=[*inputs], opset_version=opset, dynamo=dynamo
        )
    return path


def latency(model, version, mode):
    environment = install_release(version, lambda step: print(step, file=sys.stderr))
    script = Path(__file__).with_name("timed_runs.py")
    command = [environment.python, script, model, model.with_name("inputs.npz"), mode]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment.variables, check=False)
    if done.returncode:
        print(f"{model.name}, {mode}@{version}: {done.stderr.strip()[-300:]}", file=sys.stderr)
    return "fails" if done.returncode else done.stdout.split()[-1]


def repair(model, version):
    """The model to time, and a remark on it."""
    result = onnxfix.repair(model, target=f"cuda@{version}", verify=False)
    path = result.save(model.with_suffix(f".for-{version}.onnx")) if result.changed else model
    return path, ", problems remain" if not result.ok else "" if result.changed else ", unchanged"


def cells(original, older, version, device):
    repaired, remark = repair(original, version)
    yield latency(original, version, device)
    yield latency(repaired, version, device) + remark
    if older and (again := latency(older, version, device)) == "fails":
        again = latency(repair(older, version)[0], version, device) + ", repaired too"
    yield again if older else ""
    yield latency(repaired, version, "cuda-graph") if device == "cuda" else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="WORD", help="only the networks with this in their name")
    parser.add_argument("--release", metavar="VERSION", help="in place of each row's own releases")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    print("| Model | ORT | Original | Repaired | Exported again at an older opset | Repaired, as a CUDA graph |")
    print("|---" * 6 + "|")
    for row in (row for row in ROWS if args.only.lower() in row.title.lower()):
        torch.manual_seed(0)
        module, tensors = row.network(args.tiny)
        inputs = {f"input{position}": tensor for position, tensor in enumerate(tensors)}
        with tempfile.TemporaryDirectory() as folder:
            np.savez(Path(folder, "inputs.npz"), **{name: tensor.numpy() for name, tensor in inputs.items()})
            original, older = (
                o and export(module.eval(), inputs, o, Path(folder)) for o in (row.opset, row.older_opset)
            )
            for version in [args.release] if args.release else row.releases:
                columns = [f"{row.title}, opset {row.opset}", version, *cells(original, older, version, args.device)]
                print(f"| {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()

"""Repairs ONNX's own node tests for a target, and judges each result in that real release.

usage: python -m benchmarks.conformance [--only WORD] [--every N] [--verbose] [TARGET]...

A model is healthy if it loads, has no node stranded on the CPU, and gives the expected outputs on that release's CPU
provider. CUDA sessions are created on the null device, so nothing is computed on CUDA. The target webgpu@1.32.0
needs an adapter: there, the outputs come from WebGPU, and only integer arithmetic on inputs may stay on the CPU.
"""

import argparse
import collections
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.case.node import collect_testcases

import onnxfix
from onnxfix.runtimes import RunFailure, outputs_of
from onnxfix.runtimes.ort.process import HOST, OrtProcess
from onnxfix.runtimes.ort.webgpu import adapters
from onnxfix.runtimes.ort.webgpu.adapters import WEBGPU
from onnxfix.runtimes.ort.wheels import install_release, on_null_device
from onnxfix.runtimes.runner import WHOLE_MODEL

TARGETS = ["cpu@1.17.1", "cuda@1.17.1", "cpu@1.32.0", "cuda@1.32.0"]
LEFT_OUT = ("_expanded", "bernoulli", "random", "training_dropout")
TOLERANCE, FLOAT16_TOLERANCE = 5e-4, 2e-2  # shares of the largest expected value


def cases():
    """Those with plain numeric tensors and a deterministic result."""
    with warnings.catch_warnings(action="ignore"):
        collected = collect_testcases(None)
    for case in collected:
        inputs, outputs = case.data_sets[0]
        arrays = [*inputs, *outputs]
        plain = all(
            isinstance(a, np.ndarray | np.generic) and a.dtype.kind in "fiub" and a.dtype.isbuiltin == 1 for a in arrays
        )
        standard = all(entry.domain in ("", "ai.onnx.ml") for entry in case.model.opset_import)
        if plain and standard and not any(word in case.name for word in LEFT_OUT):
            feed = {info.name: np.asarray(array) for info, array in zip(case.model.graph.input, inputs, strict=False)}
            yield case.name, case.model, feed, [np.asarray(array) for array in outputs]


def with_stored_parameters(model, feed):
    """As in a real model: only the first input, and those like it in type, rank and leading size, are fed."""

    def kind(info):
        return feed[info.name].dtype, feed[info.name].ndim, feed[info.name].shape[:1]

    for info in [info for info in model.graph.input[1:] if kind(info) != kind(model.graph.input[0])]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(info.name), info.name))
        model.graph.input.remove(info)
    model.ir_version = max(model.ir_version, 4)
    return model


def same(got, want, least_share=0):
    if not isinstance(got, np.ndarray) or (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if want.dtype.kind != "f":
        return np.array_equal(got, want)
    scale = np.abs(want[np.isfinite(want)].astype("f8")).max(initial=1e-3)
    share = max(least_share, FLOAT16_TOLERANCE if want.dtype == np.float16 else TOLERANCE)
    return np.allclose(got.astype("f8"), want.astype("f8"), rtol=0, atol=share * scale, equal_nan=True)


def stranded_on_webgpu(runner, path):
    """Judged in the graph that the session saves: the read-backs, and the nodes on the CPU that see a float input."""
    placement = runner.place(path, WEBGPU, save_as=(optimized := path.with_name("optimized.onnx")))
    graph, on_cpu = onnx.load(optimized).graph, {op for op, _ in (*placement.refused, *placement.chosen)}
    data = {info.name for info in graph.input if ir.DataType(info.type.tensor_type.elem_type).is_floating_point()}
    names = {name for _, name in (*placement.refused, *placement.chosen)}
    found = [op for op, _ in placement.read_backs]
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and data.intersection(node.input):
            data.update(node.output)
            found += [node.op_type] * (WHOLE_MODEL in on_cpu or (node.op_type in on_cpu and node.name in names))
    return dict(collections.Counter(found))


def fault(runner, provider, path, feed, expected):
    try:
        stranded = (
            stranded_on_webgpu(runner, path) if provider == WEBGPU.name else runner.place(path, provider).stranded
        )
        outputs = outputs_of(runner.run(path, [feed], WEBGPU if provider == WEBGPU.name else HOST)[0])
    except RunFailure as failure:
        return str(failure)[-120:]
    if len(outputs) != len(expected) or not all(map(same, outputs, expected)):
        return "wrong numbers"
    return f"stranded: {stranded}" if stranded else None


def score(target, chosen, folder, verbose):
    provider, version = target.split("@")
    is_web = provider == WEBGPU.name
    environment = adapters.install(version, print) if is_web else install_release(version, print)
    targets = [target] if is_web else [target, f"cpu@{version}"]
    tally = collections.Counter()
    with OrtProcess(on_null_device(environment) if provider == "cuda" else environment) as runner:
        for name, model, feed, expected in chosen:
            onnx.save(model, original := folder / "original.onnx")
            result = onnxfix.repair(original, targets, verify=False, allow_lossy=True)
            before = fault(runner, provider, original, feed, expected)
            after = (
                fault(runner, provider, result.save(folder / "repaired.onnx"), feed, expected)
                if result.changed
                else before
            )
            false_claim, harmed = bool(after and result.ok), bool(after and not before)
            tally.update(broken=bool(before), repaired=bool(before and not after), false=false_claim, harmed=harmed)
            if after and (verbose or false_claim or harmed):
                print(f"{target} {name}: {'CLAIMED OK, ' * false_claim}{'HARMED, ' * harmed}{after}")
    print(
        f"{target}: repaired {tally['repaired']} of {tally['broken']} broken "
        f"({tally['repaired'] / max(1, tally['broken']):.1%}) among {len(chosen)}; "
        f"{tally['false']} false claims, {tally['harmed']} harmed"
    )
    return tally["false"] + tally["harmed"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", default=TARGETS)
    parser.add_argument("--only", default="")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--verbose", action="store_true")
    given = parser.parse_args()
    chosen = [case for case in cases() if given.only in case[0]][:: given.every]
    with tempfile.TemporaryDirectory() as folder:
        return sum(score(target, chosen, Path(folder), given.verbose) for target in given.targets) > 0


if __name__ == "__main__":
    sys.exit(main())

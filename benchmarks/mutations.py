"""Plants faults in real architectures, and counts how many verification catches with its own inputs.

usage: python -m benchmarks.mutations [MODEL.onnx INPUTS.npz]...    (default: the networks in fixtures/)
"""

import collections
import copy
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxfix.driver import commands
from onnxfix.options import RepairOptions, VerifyOptions
from onnxfix.runtimes import RunFailure, outputs_of
from onnxfix.runtimes.ort.process import OrtProcess
from onnxfix.runtimes.pool import Pool

NETWORKS = Path(__file__).parent.parent / "fixtures" / "networks"
BUNDLED = [(NETWORKS / f"{name}.onnx", NETWORKS / f"{name}.npz") for name in ("bert", "gpt", "resnet")]
VISIBLE = 1e-5  # a fault counts if it moves an output by this share of its largest value, on the expected inputs
MOST_OF_A_KIND = 12


def _bypass(node, position=0):
    node.CopyFrom(helper.make_node("Identity", [node.input[position]], node.output[:1]))


def _set(node, name, value):
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute(name, value)])


def _transpose_weight(model, node):
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[1])
    array = numpy_helper.to_array(weight)
    weight.CopyFrom(numpy_helper.from_array(array.swapaxes(-1, -2).reshape(array.shape), weight.name))


def _mask_additions(model):
    """Where a mask meets the scores: the Add or Where in front of a Softmax."""
    logits = {node.input[0] for node in model.graph.node if node.op_type == "Softmax"}
    return lambda node: node.op_type in ("Add", "Where") and node.output[0] in logits


def faults(model):
    """By kind: which nodes it applies to, and how it damages one."""
    weights = {tensor.name for tensor in model.graph.initializer}

    def among(ops):
        return lambda node: node.op_type in ops.split()

    return {
        "dropped activation": (among("Relu Erf Tanh Sigmoid Gelu"), lambda _, node: _bypass(node)),
        "dropped mask": (_mask_additions(model), lambda _, node: _bypass(node, int(node.op_type == "Where"))),
        "dropped ScatterND": (among("ScatterND"), lambda _, node: _bypass(node)),
        "swapped operands": (among("Sub Div Concat Where LessOrEqual"), lambda _, node: _swap(node)),
        "wrong axis": (among("Softmax"), lambda _, node: _set(node, "axis", -2)),
        "wrong normalization axis": (among("LayerNormalization"), lambda _, node: _set(node, "axis", -2)),
        "transposed weight": (
            lambda node: among("MatMul Conv Gemm")(node) and node.input[1] in weights,
            _transpose_weight,
        ),
        "wrong epsilon": (
            among("LayerNormalization InstanceNormalization"),
            lambda _, node: _set(node, "epsilon", 1e-4),
        ),
    }


def _swap(node):
    node.input[-2:] = reversed(node.input[-2:])


def mutants(model, most=MOST_OF_A_KIND):
    for kind, (applies, damage) in faults(model).items():
        sites = [index for index, node in enumerate(model.graph.node) if applies(node)]
        for index in random.Random(0).sample(sites, min(most, len(sites))):
            mutant = copy.deepcopy(model)
            damage(mutant, mutant.graph.node[index])
            yield kind, model.graph.node[index].name, mutant


def _is_visible(got, want):
    return any(
        a.shape != b.shape or not np.abs(a - b).max() <= VISIBLE * np.abs(b).max()
        for a, b in zip(got, want, strict=True)
    )


def trials(path, inputs, most=MOST_OF_A_KIND):
    """(kind, node, verdict) for each fault that still runs on the expected inputs, and changes the outputs there."""
    with np.load(inputs) as arrays:
        feed = {key[3:]: arrays[key] for key in arrays if key.startswith("in:")}
    with OrtProcess() as runner, Pool(VerifyOptions(device="cpu")) as pool, tempfile.TemporaryDirectory() as folder:
        expected = outputs_of(runner.run(path, [feed], level="none")[0])
        for kind, name, mutant in mutants(onnx.load(path), most):
            onnx.save(mutant, file := Path(folder) / "mutant.onnx")
            try:
                visible = _is_visible(outputs_of(runner.run(file, [feed], level="none")[0]), expected)
            except RunFailure:
                continue
            if visible:
                report = commands.verify(path, file, RepairOptions(), pool)
                yield kind, name, report.verification.verdict


def main(arguments):
    planted, caught = collections.Counter(), collections.Counter()
    for path, inputs in zip(arguments[::2], arguments[1::2], strict=True) if arguments else BUNDLED:
        for kind, name, verdict in trials(Path(path), inputs):
            planted[kind] += 1
            caught[kind] += verdict == "failed"
            if verdict != "failed":
                print(f"missed: {kind} at {name} in {Path(path).name} ({verdict})")
    for kind in planted:
        print(f"{kind:26} {caught[kind]} of {planted[kind]}")
    print(f"caught {caught.total()} of {planted.total()} ({caught.total() / planted.total():.1%})")


if __name__ == "__main__":
    main(sys.argv[1:])

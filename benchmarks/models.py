"""Synthetic models for the speed benchmarks. Each needs a repair for the default target.

usage: python -m benchmarks.models wide PATH LAYERS | deep PATH NODES
"""

import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH = 4096  # so that a layer's weight is 64 MiB
INLINE_LAYERS = 30


def _model(nodes, initializers, width):
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width]) for name in ("v0", nodes[-1].output[0])
    )
    graph = helper.make_graph(nodes, "benchmark", [x], [y])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    for tensor in initializers:
        model.graph.initializer.add().CopyFrom(tensor)
    return model


def wide(path, layers):
    rng = np.random.default_rng(0)
    weights = (numpy_helper.from_array(rng.standard_normal((WIDTH, WIDTH), "f4") / 40, f"w{i}") for i in range(layers))
    nodes = []
    for i in range(layers):
        nodes += [
            helper.make_node("MatMul", [f"v{i}", f"w{i}"], [f"m{i}"]),
            helper.make_node("Gelu", [f"m{i}"], [f"v{i + 1}"]),
        ]
    onnx.save(_model(nodes, weights, WIDTH), path, save_as_external_data=layers > INLINE_LAYERS, location="weights.bin")


def deep(path, count):
    """A chain in which every tenth node is rewritten."""
    block = ["Add", "Relu", "Mul", "Tanh", "Add", "Softmax", "Neg", "Sigmoid", "Sub", "Gelu"]
    nodes = []
    for i in range(count):
        op = block[i % len(block)]
        nodes.append(
            helper.make_node(op, [f"v{i}", *(["w"] if op in ("Add", "Mul", "Sub") else [])], [f"v{i + 1}"], f"n{i}")
        )
    onnx.save(_model(nodes, [numpy_helper.from_array(np.ones(8, "f4"), "w")], 8), path)


if __name__ == "__main__":
    {"wide": wide, "deep": deep}[sys.argv[1]](sys.argv[2], int(sys.argv[3]))

"""Synthetic models for the speed benchmarks. Each needs a repair.

usage: python -m benchmarks.models wide PATH LAYERS | chain|weighted|fan PATH NODES OPERATOR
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


def _layers(count, rewritten, source, weight):
    """Every tenth node is `rewritten`. `source` and `weight` name a node's operands by its position."""
    block = ["Add", "Mul", "Sub", "Div", "Add", "Mul", "Sub", "Div", "Add", rewritten]
    for i in range(count):
        op = block[i % len(block)]
        yield helper.make_node(op, [source(i), *[weight(i)] * (op != "Hardmax")], [f"v{i + 1}"], f"n{i}")


def _save(path, nodes, outputs):
    names = dict.fromkeys(node.input[1] for node in nodes if len(node.input) > 1)
    weights = [numpy_helper.from_array(np.full(8, 1 + i / len(names), "f4"), name) for i, name in enumerate(names)]
    model = _model(nodes, weights, 8)
    model.ir_version, model.opset_import[0].version = 8, 17
    model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 8]) for name in outputs)
    onnx.save(model, path)


def chain(path, count, rewritten):
    _save(path, list(_layers(count, rewritten, lambda i: f"v{i}", lambda i: "w")), [])


def weighted(path, count, rewritten):
    """A chain with a weight for each node."""
    _save(path, list(_layers(count, rewritten, lambda i: f"v{i}", lambda i: f"w{i}")), [])


def fan(path, count, rewritten):
    """One input that every node reads, and each node an output."""
    _save(path, list(_layers(count, rewritten, lambda i: "v0", lambda i: "w")), [f"v{i}" for i in range(1, count)])


if __name__ == "__main__":
    build = {function.__name__: function for function in (wide, chain, weighted, fan)}[sys.argv[1]]
    build(sys.argv[2], int(sys.argv[3]), *sys.argv[4:])

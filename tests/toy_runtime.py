"""A weak runtime for the tests: ONNX Runtime behind a list of faults. It serves as a runner and as a command."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

FAULTS = json.loads(Path(__file__).with_name("faults.json").read_text())


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def load(path):
    model = onnx.load(path, load_external_data=False)
    nodes = list(nodes_of(model.graph))
    ops = [node.op_type for node in nodes]
    with Path(__file__).with_name("calls.txt").open("a") as calls:
        print(model.graph.name, *ops, file=calls)
    opset = next(one.version for one in model.opset_import if not one.domain)
    oldest, newest = FAULTS.get("opsets", (1, 23))
    require(oldest <= opset <= newest and model.ir_version <= FAULTS.get("ir", 11), "cannot parse the file")
    for op in ops:
        require(op not in FAULTS.get("refuses", ()), FAULTS.get("says", f"no layer for {op}"))
        if op in FAULTS.get("dies", ()):
            os.abort()
        if op in FAULTS.get("hangs", ()):
            time.sleep(60)
    require(FAULTS.get("pair") not in [ops[at : at + 2] for at in range(len(ops))], "internal error")
    names = [node.name or node.output[0] for node in nodes]
    require(len(set(names)) == len(names), "duplicate name")
    lacks = FAULTS.get("lacks", ())
    dims = [dim for given in model.graph.input for dim in given.type.tensor_type.shape.dim]
    require("dynamic" not in lacks or all(dim.HasField("dim_value") for dim in dims), "bad shape")
    require("external" not in lacks or not any(weight.external_data for weight in model.graph.initializer), "no data")
    require("functions" not in lacks or not model.functions, "unknown layer")
    require("defaults" not in lacks or all(node.attribute for node in nodes if node.op_type == "LeakyRelu"), "no alpha")
    types = [info.type.tensor_type.elem_type for info in onnx.shape_inference.infer_shapes(model).graph.value_info]
    types += [info.type.tensor_type.elem_type for info in (*model.graph.input, *model.graph.output)]
    require("double" not in lacks or onnx.TensorProto.DOUBLE not in types, "bad type")
    model = onnx.load(path)
    for node in model.graph.node:
        node.op_type = FAULTS.get("confuses", {}).get(node.op_type, node.op_type)
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(model.SerializeToString(), options)


def run(model_path, inputs):
    print("chatter on standard output")
    session = load(model_path)
    outputs = session.run(None, inputs)
    Path(model_path).write_text("runners may write over their input")
    if FAULTS.get("rounds"):
        rounded = {name: x.astype(np.float16).astype(x.dtype) for name, x in inputs.items()}
        outputs = [y.astype(np.float16).astype(y.dtype) for y in session.run(None, rounded)]
    return {output.name: array for output, array in zip(session.get_outputs(), outputs, strict=True)}


if __name__ == "__main__":
    (argument,) = sys.argv[1:]
    load(argument.removeprefix("--onnx="))
    Path(argument.removeprefix("--onnx=")).write_text("converters may write over their input")

"""A runner for Alibaba's MNN (`pip install MNN onnx`). onnxfix was never tuned on it."""

import _tools
import MNN
import numpy as np
import onnx

TYPES = {"f": (np.float32, MNN.expr.float), "i": (np.int32, MNN.expr.int), "u": (np.uint8, MNN.expr.uint8)}


def variable(array):
    dtype, code = TYPES["u" if array.dtype == np.uint8 else "f" if array.dtype.kind == "f" else "i"]
    return MNN.expr.const(np.array(array, dtype, order="C"), list(array.shape), MNN.expr.NCHW, code)


def run(model_path, inputs, output_names):
    converted = f"{model_path}.mnn"
    _tools.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", model_path, "--MNNModel", converted])
    open(converted).close()  # noqa: PTH123, since the converter reports a refusal only by writing nothing
    module = MNN.nn.load_module_from_file(converted, list(inputs), output_names)
    results = module.forward([variable(array) for array in inputs.values()])
    declared = onnx.load(model_path, load_external_data=False).graph.output
    types = (onnx.helper.tensor_dtype_to_np_dtype(output.type.tensor_type.elem_type) for output in declared)
    plain = (MNN.expr.convert(result, MNN.expr.NCHW) for result in results)
    return [np.array(x.read()).reshape(x.shape).astype(dtype) for x, dtype in zip(plain, types, strict=True)]

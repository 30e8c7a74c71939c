"""What WebGPU's kernels for standard operators refuse."""

import onnx_ir as ir

from onnxfix.graph import attribute, constant, dims, rank, same_size, type_name
from onnxfix.graph.axes import aligned
from onnxfix.legality.conditions.empty import is_empty
from onnxfix.legality.conditions.operands import operand
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.ort.quirks.quantized import has_scale_unlike_output
from onnxfix.runtimes.ort.releases import releases

_WEBGPU = releases("webgpu")
_NO_SHADER = "raw_hash_map<>::at"  # all that is said of a shader that does not compile
_NORMS = "LayerNormalization RMSNormalization SimplifiedLayerNormalization"
_GATES = "(float[3, 1, 2] x) => (y) <float[1, 6, 2] w>"


def _broadcasts_weights(norm: ir.Node) -> bool:
    if not (normalized := (dims(norm.inputs[0]) or ())[attribute(norm, "axis", -1) :]):
        return False
    weights = (aligned([shape, normalized]) for shape in map(dims, norm.inputs[1:]) if shape is not None)
    return any((own == 1) != (size == 1) for pair in weights for own, size in zip(*pair, strict=True))


def _mixes_floats(node: ir.Node) -> bool:
    return len({type_name(value) for value in node.inputs if value is not None}) > 1


def _broadcasts_truth_values(where: ir.Node) -> bool:
    first, *others = map(dims, where.inputs)
    is_plain = first is not None and all(
        other is not None and len(other) == len(first) and all(map(same_size, first, other)) for other in others
    )
    return type_name(where.inputs[1]) == "bool" and not is_plain


def _has_far_diagonal(trilu: ir.Node) -> bool:
    known = constant(operand(trilu, 1))
    return known is not None and bool((abs(known.astype(float)) >= 2**31).any())


QUIRKS = [
    Quirk(
        "BatchNormalization",
        "WebGPU's BatchNormalization has no training mode",
        Effect.FAILS,
        _WEBGPU,
        lambda node: attribute(node, "training_mode"),
        "trainingMode is not supported yet",
        example=Example(
            15,
            "(float[2, 3, 2] x) => (y) <float[3] g> { y, m, v = BatchNormalization<training_mode = 1>(x, g, g, g, g) }",
        ),
    ),
    Quirk(
        f"BatchNormalization {_NORMS}",
        "WebGPU's normalizations want their weights in the type of their input",
        Effect.FAILS,
        _WEBGPU,
        _mixes_floats,
        _NO_SHADER,
        example=Example(15, "(float16[2, 3, 2] x) => (y) <float[3] g> { y = BatchNormalization(x, g, g, g, g) }", g=2),
    ),
    Quirk(
        _NORMS,
        "WebGPU's normalizations do not broadcast their weights",
        Effect.FAILS,
        _WEBGPU,
        _broadcasts_weights,
        "Size of scale and bias (if provided) must match this",
        example=Example(17, "(float[2, 3, 4] x) => (y) <float[4] g> { y = LayerNormalization<axis = 1>(x, g) }"),
    ),
    Quirk(
        "MaxPool",
        "WebGPU's MaxPool returns no indices, and takes no order for them",
        Effect.FAILS,
        _WEBGPU,
        lambda node: len(node.outputs) > 1 or attribute(node, "storage_order"),
        "The Indices output is not supported yet",
        example=Example(13, "(float[1, 1, 4, 4] x) => (y, i) { y, i = MaxPool<kernel_shape = [2, 2]>(x) }"),
    ),
    Quirk(
        "Conv com.microsoft::FusedConv",
        "WebGPU convolves a volume only without groups",
        Effect.FAILS,
        _WEBGPU,
        lambda node: rank(node.inputs[1]) == 5 and attribute(node, "group", 1) > 1,
        "Conv3D does not support grouped convolution",
        example=Example(13, "(float[1, 4, 3, 3, 3] x) => (y) <float[2, 2, 2, 2, 2] w> { y = Conv<group = 2>(x, w) }"),
    ),
    Quirk(
        "Conv com.microsoft::FusedConv",
        "WebGPU convolves along at most three axes",
        Effect.FAILS,
        _WEBGPU,
        lambda node: (rank(node.inputs[1]) or 0) > 5,
        "Only Conv1d, Conv2d, and Conv3d are supported",
        example=Example(13, "(float[1, 1, 2, 2, 2, 2] x) => (y) <float[1, 1, 2, 2, 2, 2] w> { y = Conv(x, w) }"),
    ),
    Quirk(
        "DequantizeLinear",
        "WebGPU's DequantizeLinear needs a scale of the output's type",
        Effect.FAILS,
        _WEBGPU,
        has_scale_unlike_output,
        _NO_SHADER,
        example=Example(23, "(int8[4] x) => (y) { y = DequantizeLinear<output_dtype = 10>(x, s) }", s=0.5),
    ),
    Quirk(
        "ConvTranspose",
        "WebGPU's ConvTranspose takes no volume",
        Effect.FAILS,
        _WEBGPU,
        lambda node: (rank(node.inputs[1]) or 0) > 4,
        "Only Conv2d or Conv1d are supported",
        example=Example(13, "(float[1, 2, 2, 2, 2] x) => (y) <float[2, 1, 2, 2, 2] w> { y = ConvTranspose(x, w) }"),
    ),
    Quirk(
        "Resize",
        "WebGPU's Resize has no antialiasing",
        Effect.FAILS,
        _WEBGPU,
        lambda node: attribute(node, "antialias"),
        "The antialias attribute of Resize operator is NOT implemented",
        example=Example(
            18,
            '(float[1, 1, 6, 6] x) => (y) { y = Resize<mode = "linear", antialias = 1>(x, "", s) }',
            s=[1, 1, 0.5, 0.5],
        ),
    ),
    Quirk(
        "Resize",
        "WebGPU's Resize takes two to five axes",
        Effect.FAILS,
        _WEBGPU,
        lambda node: rank(node.inputs[0]) not in (None, 2, 3, 4, 5),
        "Only bilinear/trilinear and bicubic modes are supported",
        example=Example(13, '(float[3] x) => (y) { y = Resize(x, "", s) }', s=[2.0]),
    ),
    Quirk(
        "Resize",
        "WebGPU's cubic Resize takes no float16",
        Effect.FAILS,
        _WEBGPU,
        lambda node: attribute(node, "mode") == "cubic" and type_name(node.inputs[0]) == "float16",
        _NO_SHADER,
        example=Example(13, '(float16[3, 3] x) => (y) { y = Resize<mode = "cubic">(x, "", s) }', s=[2.0, 2.0]),
    ),
    Quirk(
        "ScatterND",
        "WebGPU's ScatterND reduces no float16",
        Effect.FAILS,
        _WEBGPU,
        lambda node: type_name(node.inputs[0]) == "float16" and attribute(node, "reduction", "none") != "none",
        "Reduction is not supported for data type",
        example=Example(
            16, '(float16[4] x, float16[1] u) => (y) { y = ScatterND<reduction = "add">(x, i, u) }', i=[[1]]
        ),
    ),
    Quirk(
        "Where",
        "WebGPU's Where does not broadcast when it picks among truth values",
        Effect.FAILS,
        _WEBGPU,
        _broadcasts_truth_values,
        _NO_SHADER,
        example=Example(16, "(bool[3] c, bool a, bool[3] b) => (y) { y = Where(c, a, b) }"),
    ),
    Quirk(
        "Trilu",
        "WebGPU's Trilu takes no diagonal beyond int32",
        Effect.FAILS,
        _WEBGPU,
        _has_far_diagonal,
        "k is out of range for WebGPU Trilu",
        example=Example(14, "(float[2, 3] x) => (y) { y = Trilu<upper = 0>(x, k) }", k=2**40),
    ),
    Quirk(
        "GRU LSTM",
        "WebGPU's recurrent layers know only Sigmoid, Tanh and Relu",
        Effect.FAILS,
        _WEBGPU,
        lambda node: {name.lower() for name in attribute(node, "activations", ())} - {"sigmoid", "tanh", "relu"},
        "activation for WebGPU",
        example=Example(14, f'{_GATES} {{ y = GRU<hidden_size = 2, activations = ["Sigmoid", "Softsign"]>(x, w, w) }}'),
    ),
    Quirk(
        "AveragePool Conv ConvTranspose Einsum GlobalAveragePool GlobalMaxPool InstanceNormalization MatMul MaxPool "
        "ReduceMax ReduceMin Softmax",
        "WebGPU's kernel takes no empty tensor",
        Effect.FAILS,
        _WEBGPU,
        lambda node: any(map(is_empty, node.inputs[: 1 if node.op_type.startswith("Reduce") else None])),
        "Invalid dispatch group size",
        example=Example(13, "(float[0, 2] x) => (y) { y = Softmax(x) }"),
    ),
]

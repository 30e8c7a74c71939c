"""What TensorRT's error messages mean. The most specific come first."""

from onnxfix.legality.kinds import Kind, several_causes
from onnxfix.runtimes.runtime import Message

_BUILD = "onnxfix check model.onnx --target tensorrt --prove"

MESSAGES = [
    Message(
        "no-tactic",
        [r"Could not find any implementation for node", r"has no runners that implement it", r"MyelinCheckException"],
        several_causes(
            "TensorRT parsed the model, and its builder found no kernel for a layer.",
            "It lacks this type, size or fusion on this GPU, as with Attention of most head sizes.",
            "The workspace is too small for every kernel that it has: raise the memory pool's limit.",
            "A QuantizeLinear or DequantizeLinear stands where it cannot fuse one.",
            command=_BUILD,
        ),
    ),
    Message(
        "no-shape",
        [r"has no shape specified"],
        several_causes(
            "ONNX Runtime's TensorRT provider has cut the model into pieces, and a tensor between two has no known "
            "shape.",
            "TensorRT refuses a node, which causes the cut. A model that builds into one engine needs none.",
            "An input of the model has no shape. --freeze-shape gives it one.",
            command=_BUILD,
        ),
    ),
    Message(
        "no-profile",
        [r"no optimization profile has been defined"],
        Kind(
            "The model has dynamic sizes, and TensorRT was given no range for them. Pass an optimization profile, as "
            "with trtexec's --minShapes, --optShapes and --maxShapes, or fix the sizes in the model.",
            "onnxfix repair model.onnx repaired.onnx --target tensorrt --freeze-shape NAME=1x3x224x224",
        ),
    ),
    Message(
        "needs-constant",
        [
            r"must be (an )?initializer!|is_weights\(\).*must be (an )?initializer",
            r"is required to be an initializer for",
            r"must resolve to a build-time constant",
            r"input as an initializer",
            r"which is not an initializer",
        ],
    ),
    Message(
        "quantized-form",
        [
            r"only supports symmetric",
            r"shiftIsAllZeros",
            r"Non-zero zero point is not supported",
            r"TensorRT only allows FP8, INT8",
            r"Scale coefficients must all be positive",
            r"has type Int32 but must have type FP8",
            r"only activation (data)?types allowed as input",
        ],
    ),
    Message(
        "lacking-type",
        [
            r"Unsupported ONNX data type|Unsupported data type for the Cast operator",
            r"Failed to convert ONNX dat[ae] type",
            r"Found unsupported (datatype|input type)",
            r"does not support UINT8 types",
            r"Quantized constant .* is only allowed before DQ",
        ],
    ),
    Message(
        "uneven-branches",
        [
            r"IIfConditionalOutputLayer inputs must have the same",
            r"ConditionalOutputLayer.*Must have inputs with equal ranks",
        ],
    ),
    Message(
        "needs-plugin",
        [
            r"No importer registered for op",
            r"Plugin not found, are the plugin name",
            r"[Pp]lugin.* not found in (the )?plugin registry",
            r"getPluginCreator could not find plugin",
            r"ScatterND with reduction is not supported",
        ],
    ),
]

"""What TensorRT's error messages mean. The most specific come first."""

from onnxfix.legality.kinds import Kind, several_causes
from onnxfix.runtimes.runtime import Message

_REPAIR = "onnxfix repair model.onnx repaired.onnx --target tensorrt"
_FREEZE = f"{_REPAIR} --freeze-shape NAME=1x3x224x224"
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
        [r"no optimization profile has been defined", r"provide all the dynamic shape inputs with associated profiles"],
        Kind(
            "The model has dynamic sizes, and TensorRT was given no range for them. Pass an optimization profile, as "
            "with trtexec's --minShapes, --optShapes and --maxShapes, or fix the sizes in the model.",
            _FREEZE,
        ),
    ),
    Message(
        "needs-constant",
        [
            r"must be (an )?initializer!|is_weights\(\).*must be (an )?initializer",
            r"is required to be an initializer for",
            r"must resolve to a build-time constant",
            r"input (K )?as an initializer",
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
    Message(
        "tensorrt-engine",
        [
            r"(Version|Magic) tag does not match|Serialization assertion",
            r"engine plan file is (generated on an incompatible|not compatible with this version)",
            r"Engine deserialization failed|expected size of serialized engine",
        ],
        Kind(
            "TensorRT cannot load the engine. It was built by another release or for another GPU, or the file is not "
            "a bare engine. Build it again from the ONNX model, with the TensorRT and the GPU that will run it.",
            None,
        ),
    ),
    Message(
        "tensorrt-setup",
        [
            r"CUDA initialization failure with error|Cuda Runtime \((CUDA driver version|no CUDA-capable)",
            r"(nvinfer|nvonnxparser)\S*: cannot open shared object",
            r"Failed to create TensorrtExecutionProvider|(Load ?Library|Error loading) .*_providers_tensorrt",
            r"Please install TensorRT libraries",
            r"Unsupported SM\b|SM \d+ is not supported by this TensorRT",
        ],
        Kind(
            "TensorRT cannot start. The model is not at fault. Its libraries are off the search path or of another "
            "major version, the driver is missing or too old, or this release does not support the GPU.",
            None,
        ),
    ),
    Message(
        "tensorrt-memory",
        [r"Error Code \d+: (OutOfMemory|Cuda Runtime \([^)]*out of memory)", r"Requested amount of GPU memory \("],
        Kind(
            "TensorRT ran out of GPU memory. Lower the profile's largest shapes or the precision, and see what else "
            "holds the memory.",
            None,
        ),
    ),
    Message(
        "tensorrt-crash",
        [r"Error Code \d+: Cuda (Runtime|Driver)", r"\(\d+\) - Cu(da|DNN|BLAS) Error in"],
        Kind(
            "A CUDA call failed inside TensorRT. Check that each buffer is on the GPU and large enough for its "
            "tensor's shape and type, that one CUDA context is used throughout, and any plugin. If trtexec fails too, "
            "try a newer release.",
            None,
        ),
    ),
    Message(
        "tensorrt-feed",
        [r"does not satisfy any optimization profile", r"Supplied binding dimension", r"Static dimension mismatch"],
        Kind(
            "An input's shape is outside the range that the engine was built for. Change what you feed, or build with "
            "wider --minShapes and --maxShapes. An axis that the model fixes needs a new export.",
            None,
        ),
    ),
    Message(
        "tensorrt-file",
        [r"(WeightsContext|onnx2trt_utils)\.cpp:\d+: Failed to open file", r"Could not open file \S*\.onnx"],
        Kind(
            "TensorRT cannot open the model or its external data. Check the path, and use parse_from_file: given "
            "bytes, the parser looks for the data in the working directory. This command tells whether any is missing.",
            "onnxfix check model.onnx",
        ),
    ),
    Message(
        "tensorrt-calibration",
        [r"Calibration failure occurr?ed with no scaling factors"],
        Kind(
            "The engine is to use int8, and TensorRT has no scales for it. Give it a calibrator, quantize the model "
            "with QuantizeLinear and DequantizeLinear, or build without int8.",
            None,
        ),
    ),
    Message(
        "tensorrt-types",
        [r"(has|have) incompatible (input )?types \w+ and", r"must have same input types", r"differs from input \d's"],
        several_causes(
            "One of TensorRT's layers gets operands of different types.",
            "The model mixes them, as after int64 was rewritten as int32 for TensorRT 8, or a conversion to float16 "
            "missed a Cast.",
            "TensorRT's parser or the builder's precision flags changed one of them.",
            command=_BUILD,
        ),
    ),
    Message(
        "tensorrt-dynamic",
        [
            r"cannot be used to compute a shape tensor",
            r"applied to shape tensor must have 0 or 1",
            r"layer must not be dynamic",
        ],
        Kind(
            "TensorRT has to know this size when it builds, or cannot compute it with these operators. Once the "
            "inputs' sizes are fixed, onnxfix folds the arithmetic on them. A size that depends on the data stays.",
            _FREEZE,
        ),
    ),
    Message(
        "tensorrt-limit",
        [r"inputs to IRecurrenceLayer have different dimensions", r"K exceeds the maximum value allowed"],
        Kind(
            "TensorRT has no Loop whose state changes its shape, and no TopK of more than 3840. Run the loop outside "
            "the model, or export it with a smaller K.",
            None,
        ),
    ),
    Message(
        "tensorrt-shapes",
        [
            r"reshape (would change|changes) volume|reshape (wildcard|dimension of) -1 has",
            r"dimensions not compatible for|dimensions must be conformable",
            r"concat input tensors must have the same dimensions",
            r"violate shape constraints",
            r"Dimensions with name \S+ must be equal",
            r"no shapes were provided\. Automatically overriding",
        ],
        several_causes(
            "The shapes that reach one of TensorRT's layers do not fit together.",
            "The profile allows sizes that the model does not. Without --optShapes, trtexec makes dynamic sizes 1.",
            "The export fixed a size inside the model, such as the batch size in a Reshape.",
            "Two axes of the inputs have one name, so TensorRT takes them as equal.",
            command=_BUILD,
        ),
    ),
    Message(
        "tensorrt-parser",
        [
            r"\b(UNSUPPORTED|INVALID)_NODE(_\w+)?:|Invalid Node - ",
            r"While parsing node number",
            r"ERROR: \S*(ModelImporter|_importers|OpImporters|onnx2trt_utils|importerUtils)\.cpp",
            r"This version of TensorRT (only supports|does not support)",
            r"Assertion failed: (convert_?onnx_?weights|\S*tensors\S*\.count\()",
            r"Failed to parse (the )?onnx (file|model from file)",
            r"Network must have at least one output",
        ],
        Kind(
            "TensorRT's parser refused the model; `parser.get_error` tells why. Mostly it takes only some forms of an "
            "operator. onnxfix looks for such nodes, and rewrites those that it can. It judges by TensorRT for RTX, "
            "and TensorRT 8 refuses more, so upgrade that too.",
            _REPAIR,
        ),
        is_last_resort=True,
    ),
    Message(
        "tensorrt-api",
        [r"Error Code 3: API Usage Error"],
        Kind(
            "A call into TensorRT broke the condition that the message quotes. Before a run, each dynamic input needs "
            "its shape set, and each input and output its address.",
            None,
        ),
        is_last_resort=True,
    ),
    Message(
        "tensorrt-builder",
        [
            r"Error Code \d+: (Internal Error|Miscellaneous|Myelin|Shape Error|API Usage Error)",
            r"Myelin Error in|Skipping tactic \w+ due to",
            r"Engine could not be created from network|TensorRT EP (could not|failed to) (build|create) engine",
        ],
        Kind(
            "TensorRT failed on the network; the first error in its log says the most. onnxfix builds parts of the "
            "model to find a node that fails, and rewrites it where it can. An assertion inside the builder is "
            "TensorRT's own fault, so try a newer release too.",
            _REPAIR,
        ),
        is_last_resort=True,
    ),
    # Warnings come last, since they are often pasted along with an error.
    Message(
        "tensorrt-dla",
        [r"(Unsupported|not supported) on DLA"],
        Kind(
            "Jetson's DLA lacks this layer. With --allowGPUFallback it runs on the GPU, and this is only a warning. "
            "onnxfix has no target for the DLA.",
            None,
        ),
        is_last_resort=True,
    ),
    Message(
        "tensorrt-float16",
        [r"Detected layernorm nodes in FP16", r"Subnormal FP16 values"],
        Kind(
            "This is a warning: TensorRT chose float16 for values that may not fit it. If the answers are wrong, let "
            "onnxfix convert the model, which keeps such tensors in float32, and build a strongly typed engine.",
            f"{_REPAIR} --float16 --inputs real.npz",
        ),
        is_last_resort=True,
    ),
    Message(
        "tensorrt-int64",
        [r"TensorRT does not natively support INT64", r"outside the range of INT32 was clamped", r"has Int64 binding"],
        Kind(
            "This is a warning, and mostly harmless: if the build failed, the cause is in a later line. TensorRT 8 "
            "narrows int64 to int32. TensorRT 10 keeps it, so such an input needs a buffer of int64.",
            None,
        ),
        is_last_resort=True,
    ),
]

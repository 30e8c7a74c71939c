"""The error messages of ONNX Runtime that prove one kind of problem. The most specific come first."""

from onnxfix.runtimes.runtime import Message

MESSAGES = [
    Message("nchwc", [r"[._]nchwc", r"nchwc[_ ]", r"\bReorder(In|Out)put\b"]),
    Message(
        "saved-optimized",
        [
            r"implementation for (Memcpy(To|From)Host|(Nhwc|Fused)\w+)",
            r"name:'activation'",
            r"unsupported conv activation",
            r"GetFusedActivationAttr",
            r"com\.ms\.internal\.nhwc(?!\s+was inserted)",
        ],
    ),
    Message("compiled", [r"EPContext"]),
    Message(
        "optimizer-bug",
        [
            r"get index by a name which does not exist",
            r"MatMulBnFusion",
            r"sum of input arg count is not equal",
            r"of node \(_new_reshape\) does not match",
            r"Invalid other\(scalers\) size",
            r"Pad should be smaller than kernel",
            r"Unexpected data type for Clip '(min|max)' input",
            r"TransposeDQWeightsForMatMulNBits",
        ],
    ),
    Message("ir-version", [r"(Unsupported|Missing) model IR version"]),
    Message("opset", [r"is under development", r"only \*guarantees\* support for models stamped"]),
    Message(
        "storage",
        [
            r"Cannot parse data from external tensors",
            r"External data path",
            r"exceeds maximum protobuf size",
            r"model format error!",
        ],
    ),
    Message(
        "unreadable",
        [
            r"Protobuf parsing failed",
            r"Error parsing message",
            r"does not have a graph",
            r"No graph was found",
            r"GetFileLength for .* failed",
            r"cannot get file size",
            r"are out of bounds or can not be read in full",
        ],
    ),
    Message(
        "names",
        [r"two nodes with same node name", r"Duplicate definition", r"single static assignment", r"is not unique"],
    ),
    Message(
        "wiring",
        [r"must be topologically sorted", r"outer scope value being returned", r"!\(it\.GetName\(\)\.empty\(\)\)"],
    ),
    Message(
        "mixed-types",
        [
            r"bound to different types \(tensor\((b?float\d*|double)\) and tensor\((u?int|bool)",
            r"bound to different types \(tensor\((u?int\d+|bool)\) and tensor\((b?float|double)",
        ],
    ),
    Message(
        "element-type",
        [
            r"bound to different types",
            r"does not match expected type",
            r"of input parameter .* is invalid",
            r"Data in initializer .* has element type",
            r"element type mismatch|Mismatched tensor element type|Inferred elem type differs",
            r"has inconsistent type",
        ],
    ),
    Message(
        "stale-shape",
        [
            r"Shape mismatch attempting to re-use buffer",
            r"(Error merging|Can't merge) shape info",
            r"Mismatch between number of (inferred and declared|source and target) dimensions",
            r"Expected shape from model of .* does not match",
            r"Inferred shape and existing shape differ",
            r"Shape of initializer .* does not match",
        ],
    ),
    Message(
        "operand-rank",
        [
            r"must be a (vector tensor|1-D array|one-dimensional tensor of size 1)",
            r"(should|must) be (a )?scalars?\b(?! or)",
        ],
    ),
    Message(
        "wrong-opset",
        [
            r"Missing opset in the model",
            r"No opset (import|registered) for domain",
            r"has (input|output) size \d+ not in range",
            r"Invalid (input|output) count for op",
            r"Unrecognized attribute",
            r"Required attribute .* is missing",
            r"is marked single but has an empty string",
            r"is deprecated in domain_version",
            r"Neither 'split' input nor 'num_outputs'",
            r"Either `sizes` or `scales` must be provided",
            r"mode \"\w+\" not supported, expect",
        ],
    ),
    Message("initializer-input", [r"appears in graph inputs and will not be treated as constant"]),
    Message("phantom-input", [r"Required inputs .*are missing", r"Missing Input:"]),
    Message("no-kernel", [r"Could not find an implementation for", r"Failed to find kernel for"]),
    Message(
        "no-webgpu-kernel",
        [r"webgpu kernel not found in registries", r"Memcpy nodes are added .* for (WebGpu|Js)Execution"],
    ),
    Message(
        "adapter-limit",
        [
            r"Too many storage buffers",
            r"number of storage buffers \(\d+\) .*exceeds",
            r"exceeds the max(imum)? (storage )?buffer (binding )?size",
            r"larger than the maximum (storage buffer )?binding size",
        ],
    ),
    Message(
        "shader-f16", [r"requires f16 but the device", r"extension 'f16' is not allowed", r"does not support fp16"]
    ),
    Message("read-back", [r"Add MemcpyToHost before .* for (WebGpu|Js)Execution"]),
    Message(
        "no-cuda-kernel",
        [r"kernel not found in registries", r"Memcpy nodes are added", r"not assigned to the preferred execution"],
    ),
    Message("unknown-operator", [r"is not a registered function/op", r"No Op registered for"]),
    Message(
        "damaged",
        [
            r"graph is not acyclic",
            r"is not a graph input, initializer, or output of a previous node",
            r"Graph output .*does not exist in the graph",
            r"does not have type information|Invalid tensor data type",
            r"Number of actual parameters cannot exceed",
            r"cannot be reshaped to the requested shape",
            r"is not equal to kernel channels",
            r"\[(Shape|Type)InferenceError\]",
        ],
    ),
    Message("invalid-node", [r"Type Error", r"This is an invalid model"]),
]

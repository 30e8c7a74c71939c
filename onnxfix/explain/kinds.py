"""The kinds of failure that onnxfix knows, and the ONNX Runtime messages by which each is recognised."""

import re
from typing import NamedTuple

_REPAIR = "onnxfix repair model.onnx repaired.onnx --target cuda@RELEASE"
_FOR_CAPTURE = "onnxfix repair model.onnx repaired.onnx --target cuda-graph@RELEASE"
_FOR_TENSORRT = "onnxfix repair model.onnx repaired.onnx --target tensorrt --prove"
_FOR_WEBGPU = "onnxfix repair model.onnx repaired.onnx --target webgpu"
_CHECK = "onnxfix check model.onnx"


class Kind(NamedTuple):
    explanation: str
    signs: tuple[str, ...] = ()  # regular expressions
    command: str | None = _REPAIR


# The most specific signs come first.
KINDS = {
    "nchwc": Kind(
        "The file was saved by ONNX Runtime's optimizer, with its weights packed for one kind of CPU. If it does not "
        "show the block size, give 8 for a CPU with AVX2, and 16 for AVX-512 or ARM.",
        (r"[._]nchwc", r"nchwc[_ ]", r"\bReorder(In|Out)put\b"),
        f"{_REPAIR} [--block-size 8|16]",
    ),
    "saved-optimized": Kind(
        "The file was saved by ONNX Runtime's optimizer, which ties it to the provider and release that saved it.",
        (
            r"implementation for (Memcpy(To|From)Host|(Nhwc|Fused)\w+)",
            r"name:'activation'",
            r"unsupported conv activation",
            r"GetFusedActivationAttr",
            r"com\.ms\.internal\.nhwc",
        ),
    ),
    "compiled": Kind(
        "The file wraps an engine that a provider compiled, not a graph. Go back to the model that it was made from.",
        (r"EPContext",),
        None,
    ),
    "optimizer-bug": Kind(
        "The model is valid, but this release's optimizer breaks it. Setting graph_optimization_level to "
        "ORT_DISABLE_ALL avoids that too, at a cost in speed.",
        (
            r"get index by a name which does not exist",
            r"MatMulBnFusion",
            r"sum of input arg count is not equal",
            r"of node \(_new_reshape\) does not match",
            r"Invalid other\(scalers\) size",
            r"Pad should be smaller than kernel",
            r"Unexpected data type for Clip '(min|max)' input",
            r"TransposeDQWeightsForMatMulNBits",
        ),
    ),
    "ir-version": Kind(
        "The file's IR version is missing, or newer than the release.", (r"(Unsupported|Missing) model IR version",)
    ),
    "opset": Kind(
        "The model imports an opset that is newer than the release.",
        (r"is under development", r"only \*guarantees\* support for models stamped"),
    ),
    "storage": Kind(
        "The weights are stored in a way that the release cannot read.",
        (
            r"Cannot parse data from external tensors",
            r"External data path",
            r"exceeds maximum protobuf size",
            r"model format error!",
        ),
    ),
    "unreadable": Kind(
        "The file is not a whole ONNX model. This command tells what it is instead: a Git LFS pointer, a cut "
        "download or a missing data file, say.",
        (
            r"Protobuf parsing failed",
            r"Error parsing message",
            r"does not have a graph",
            r"No graph was found",
            r"GetFileLength for .* failed",
            r"cannot get file size",
            r"are out of bounds or can not be read in full",
        ),
        _CHECK,
    ),
    "names": Kind(
        "Two nodes or two values have the same name.",
        (r"two nodes with same node name", r"Duplicate definition", r"single static assignment", r"is not unique"),
    ),
    "wiring": Kind(
        "The nodes are out of order, or a subgraph or function returns a value that it does not compute.",
        (r"must be topologically sorted", r"outer scope value being returned", r"!\(it\.GetName\(\)\.empty\(\)\)"),
    ),
    "mixed-types": Kind(
        "An operator gets both integers and floats. onnxfix has to guess, and promotes them as PyTorch does.",
        (
            r"bound to different types \(tensor\((b?float\d*|double)\) and tensor\((u?int|bool)",
            r"bound to different types \(tensor\((u?int\d+|bool)\) and tensor\((b?float|double)",
        ),
        f"{_REPAIR} --allow-lossy",
    ),
    "element-type": Kind(
        "An operator gets a type that it does not take, or types do not fit together, as after a conversion to float16 "
        "that missed a Cast or halved too much.",
        (
            r"bound to different types",
            r"does not match expected type",
            r"of input parameter .* is invalid",
            r"Data in initializer .* has element type",
            r"element type mismatch|Mismatched tensor element type|Inferred elem type differs",
            r"has inconsistent type",
        ),
    ),
    "stale-shape": Kind(
        "The file declares shapes that its graph no longer has, as after its inputs were resized or made dynamic.",
        (
            r"Shape mismatch attempting to re-use buffer",
            r"(Error merging|Can't merge) shape info",
            r"Mismatch between number of (inferred and declared|source and target) dimensions",
            r"Expected shape from model of .* does not match",
            r"Inferred shape and existing shape differ",
            r"Shape of initializer .* does not match",
        ),
    ),
    "operand-rank": Kind(
        "An operator gets a scalar where it needs a vector of one element, or the reverse.",
        (
            r"must be a (vector tensor|1-D array|one-dimensional tensor of size 1)",
            r"(should|must) be (a )?scalars?\b(?! or)",
        ),
    ),
    "wrong-opset": Kind(
        "The model lacks an opset import, or has a node that is written for another opset than the one it imports.",
        (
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
        ),
    ),
    "initializer-input": Kind(
        "Initializers are listed as inputs, so they can be overridden and are not optimized. The model still runs.",
        (r"appears in graph inputs and will not be treated as constant",),
        f"{_REPAIR} --freeze-initializers",
    ),
    "phantom-input": Kind(
        "An input was not fed. If it is named like a weight, ONNX Runtime's optimizer left it behind when it saved a "
        "model of IR version 3, and onnxfix removes it. Otherwise, feed it.",
        (r"Required inputs .*are missing", r"Missing Input:"),
    ),
    "no-kernel": Kind(
        "The release has no kernel for this operator version and element type. Where only a narrower type has one, as "
        "often for float64, add --allow-lossy.",
        (r"Could not find an implementation for", r"Failed to find kernel for"),
    ),
    "no-webgpu-kernel": Kind(
        "The WebGPU provider has no kernel for a node, so tensors are read back to the CPU in every run. To run "
        "quantized operators in floating point, or int64 of an unknown range as int32, add --allow-lossy.",
        (r"webgpu kernel not found in registries", r"Memcpy nodes are added .* for (WebGpu|Js)Execution"),
        _FOR_WEBGPU,
    ),
    "adapter-limit": Kind(
        "A WebGPU adapter need allow a shader only 8 storage buffers, and a buffer only 256 MiB. onnxfix regroups a "
        "wide Concat or Split, and cuts a large weight into parts. A large activation needs smaller inputs.",
        (
            r"Too many storage buffers",
            r"number of storage buffers \(\d+\) .*exceeds",
            r"exceeds the max(imum)? (storage )?buffer (binding )?size",
            r"larger than the maximum (storage buffer )?binding size",
        ),
        _FOR_WEBGPU,
    ),
    "shader-f16": Kind(
        'The model computes in float16, which not every WebGPU adapter can. Ask `adapter.features.has("shader-f16")`, '
        "and give the others a float32 export.",
        (r"requires f16 but the device", r"extension 'f16' is not allowed", r"does not support fp16"),
        None,
    ),
    "conv-channels": Kind(
        "WebGPU's Conv gives wrong numbers for some counts of input channels, such as 6, 9 and 129.",
        command=_FOR_WEBGPU,
    ),
    "partial-sums": Kind(
        "WebGPU's MatMulNBits adds in float16, so large activations give infinities although the result would fit.",
        command=_FOR_WEBGPU,
    ),
    "flash-attention": Kind(
        "WebGPU's flash attention gives wrong numbers on some adapters, for sequences of 32 tokens or more.",
        command=_FOR_WEBGPU,
    ),
    "read-back": Kind(
        "The GPU computes a value that the CPU needs, such as a size or an int64, so every run waits for it in "
        "mid-graph.",
        (r"Add MemcpyToHost before .* for (WebGpu|Js)Execution",),
        _FOR_WEBGPU,
    ),
    "no-cuda-kernel": Kind(
        "The CUDA provider has no kernel for a node, so tensors travel to the CPU and back in every run. To run "
        "quantized operators in floating point, add --allow-lossy.",
        (r"kernel not found in registries", r"Memcpy nodes are added", r"not assigned to the preferred execution"),
    ),
    "on-cpu-by-choice": Kind(
        "ONNX Runtime takes a node that reads only sizes and inputs of the model for shape arithmetic, and moves it to "
        "the CPU, however much work it is."
    ),
    "copy": Kind(
        "A size that was computed on the CPU meets data on the GPU, or data decides a shape. Each copy makes the run "
        "wait, and one is enough to rule out a CUDA graph.",
        command=_FOR_CAPTURE,
    ),
    "control-flow": Kind("A CUDA graph is a fixed list of kernels, so it holds no If, Loop or Scan.", (), _FOR_CAPTURE),
    "frozen-shape": Kind("The model takes other shapes no more, as --freeze-shape asked.", command=None),
    "unknown-operator": Kind(
        "The release does not know the operator: it is newer, a vendor's own, or not part of the model's opset.",
        (r"is not a registered function/op", r"No Op registered for"),
    ),
    "damaged": Kind(
        "The graph has a cycle, a value that nothing defines, or shapes that cannot fit. No tool can know what was "
        "meant; this command names every such place.",
        (
            r"graph is not acyclic",
            r"is not a graph input, initializer, or output of a previous node",
            r"Graph output .*does not exist in the graph",
            r"does not have type information|Invalid tensor data type",
            r"Number of actual parameters cannot exceed",
            r"cannot be reshaped to the requested shape",
            r"is not equal to kernel channels",
            r"\[(Shape|Type)InferenceError\]",
        ),
        _CHECK,
    ),
    "invalid-node": Kind("A node breaks its operator's schema.", (r"Type Error", r"This is an invalid model"), _CHECK),
    "not-standard": Kind(
        "The operator is not part of ONNX, so other runtimes cannot load it.",
        (r"No conversion rule found for operations",),
        "onnxfix repair model.onnx repaired.onnx --target onnx",
    ),
    "quirk": Kind(
        "The release has a kernel for the operator, but refuses this use of it or computes it wrongly. An invalid node "
        "can get the same refusal; `onnxfix check` tells them apart."
    ),
    "int8-saturation": Kind(
        "On x86 processors without VNNI, ONNX Runtime adds two products of uint8 by int8 in 16 bits. Unless the "
        "weights were quantized with `reduce_range`, the sums saturate and the answers are wrong. uint8 is exact."
    ),
    "too-many-axes": Kind(
        "CUDA's kernels keep a tensor's strides in an array of eight, and cuDNN has the same limit. Reshape takes any "
        "number of axes, so onnxfix merges some of them around the node."
    ),
    "needs-constant": Kind(
        "TensorRT wants this operand stored in the model, and it is computed. onnxfix stores it if it follows from "
        "constants and fixed shapes. If it follows from a dynamic size, add --freeze-shape.",
        (
            r"must be (an )?initializer!|is_weights\(\).*must be (an )?initializer",
            r"is required to be an initializer for",
            r"must resolve to a build-time constant",
            r"input as an initializer",
            r"which is not an initializer",
        ),
        _FOR_TENSORRT,
    ),
    "quantized-form": Kind(
        "TensorRT takes only signed, symmetric quantization, with a float bias. onnxfix shifts the codes, which is "
        "exact. Integer operators such as QLinearConv need --allow-lossy.",
        (
            r"only supports symmetric",
            r"shiftIsAllZeros",
            r"Non-zero zero point is not supported",
            r"TensorRT only allows FP8, INT8",
            r"Scale coefficients must all be positive",
            r"has type Int32 but must have type FP8",
            r"only activation (data)?types allowed as input",
        ),
        f"{_FOR_TENSORRT} [--allow-lossy]",
    ),
    "lacking-type": Kind(
        "TensorRT has no int16 and no unsigned type but uint8, which only inputs and outputs may have. onnxfix carries "
        "such tensors in a wider type. It never changes the type of an input or an output.",
        (
            r"Unsupported ONNX data type|Unsupported data type for the Cast operator",
            r"Failed to convert ONNX dat[ae] type",
            r"Found unsupported (datatype|input type)",
            r"does not support UINT8 types",
            r"Quantized constant .* is only allowed before DQ",
        ),
        _FOR_TENSORRT,
    ),
    "uneven-branches": Kind(
        "The branches of an If give results of different ranks, as when PyTorch exports `squeeze` of a dynamic axis. "
        "With --freeze-shape the condition often becomes a constant; --allow-lossy assumes which branch is taken.",
        (
            r"IIfConditionalOutputLayer inputs must have the same",
            r"ConditionalOutputLayer.*Must have inputs with equal ranks",
        ),
        _FOR_TENSORRT,
    ),
    "needs-plugin": Kind(
        "TensorRT has no importer for the operator, or for this use of it, and has found no plugin of its name. "
        "onnxfix writes it with operators that TensorRT has, where that is possible.",
        (
            r"No importer registered for op",
            r"Plugin not found, are the plugin name",
            r"[Pp]lugin.* not found in (the )?plugin registry",
            r"getPluginCreator could not find plugin",
            r"ScatterND with reduction is not supported",
        ),
        _FOR_TENSORRT,
    ),
    "unstated-condition": Kind(
        "A Loop has a trip count and no condition, yet its body reads one, which TensorRT then does not define.",
        command=_FOR_TENSORRT,
    ),
    "user-rule": Kind("A rewrite rule that was passed to `onnxfix.repair` matches the model.", command=None),
}


def _unwrapped(message: str) -> str:
    return " ".join(re.sub(r"\\(?=['\"])", "", message).split())


def first_match(kinds: dict[str, Kind], message: str) -> str | None:
    text = _unwrapped(message)
    return next((name for name, kind in kinds.items() if any(re.search(s, text, re.I) for s in kind.signs)), None)


def recognise(message: str) -> str | None:
    """The likeliest kind of failure behind a message, however a terminal has wrapped it."""
    if name := first_match(KINDS, message):
        return name
    from onnxfix.legality import RUNTIMES
    from onnxfix.legality.quirk import quirks_of

    known = (quirk for quirk in quirks_of(*RUNTIMES.values()) if quirk.error)
    return next((quirk.kind for quirk in known if quirk.error in _unwrapped(message)), None)

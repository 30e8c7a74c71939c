"""The kinds of problem that reports name, and what `onnxfix explain` says about each."""

from typing import NamedTuple

# The kinds that passes ask for by name.
COPY, MISPLACED, CONTROL_FLOW = "copy", "on-cpu-by-choice", "control-flow"
OBSERVED = "observed"  # in a pass's `only_for`: the pass is tried only on faults that a trial has shown
NO_KERNEL = "no-kernel"
CHOSEN_OUTPUT = "chosen-output"
UNSUPPORTED = "unsupported"  # by a runtime that is probed
OPTIMIZER_BUG = "optimizer-bug"
# These kinds each have a pass of their own, which would only slow the model if applied to other faults.
CONV_CHANNELS, FLASH_ATTENTION, PARTIAL_SUMS = "conv-channels", "flash-attention", "partial-sums"
LACKING_TYPE = "lacking-type"
QUANTIZED_FORM = "quantized-form"
NEEDS_CONSTANT = "needs-constant"
NEEDS_PLUGIN = "needs-plugin"
UNEVEN_BRANCHES, UNSTATED_CONDITION = "uneven-branches", "unstated-condition"
LOOP_FORM = "loop-form"
TOO_MANY_AXES = "too-many-axes"
SATURATION = "int8-saturation"
ADAPTER_LIMIT = "adapter-limit"
READ_BACK = "read-back"

_REPAIR = "onnxfix repair model.onnx repaired.onnx --target cuda@RELEASE"
_FOR_CAPTURE = "onnxfix repair model.onnx repaired.onnx --target cuda-graph@RELEASE"
_FOR_TENSORRT = "onnxfix repair model.onnx repaired.onnx --target tensorrt"
_FOR_WEBGPU = "onnxfix repair model.onnx repaired.onnx --target webgpu"
_CHECK = "onnxfix check model.onnx"


class Kind(NamedTuple):
    explanation: str
    command: str | None = _REPAIR  # what to run next. None if onnxfix cannot help.


def several_causes(what: str, *causes: str, command: str) -> Kind:
    listed = "".join(f"\n- {cause}" for cause in causes)
    return Kind(f"{what} This has several causes:{listed}\nThis command looks for those in the model.", command)


KINDS = {
    "nchwc": Kind(
        "The file was saved by ONNX Runtime's optimizer, with its weights packed for one kind of CPU. If it does not "
        "show the block size, give 8 for a CPU with AVX2, and 16 for AVX-512 or ARM.",
        f"{_REPAIR} [--block-size 8|16]",
    ),
    "saved-optimized": Kind(
        "The file was saved by ONNX Runtime's optimizer, which ties it to the provider and release that saved it."
    ),
    "compiled": Kind(
        "The file wraps an engine that a provider compiled, not a graph. Go back to the model that it was made from.",
        None,
    ),
    "optimizer-bug": Kind(
        "The model is valid, but this release's optimizer breaks it. Setting graph_optimization_level to "
        "ORT_DISABLE_ALL avoids that too, at a cost in speed."
    ),
    "ir-version": Kind("The file's IR version is missing, or newer than the release."),
    "opset": Kind("The model imports an opset that is newer than the release."),
    "storage": Kind("The weights are stored in a way that the release cannot read."),
    "unreadable": Kind(
        "The file is not a whole ONNX model. This command tells what it is instead: a Git LFS pointer, a cut "
        "download or a missing data file, say.",
        _CHECK,
    ),
    "names": Kind("Two nodes or two values have the same name."),
    "wiring": Kind("The nodes are out of order, or a subgraph or function returns a value that it does not compute."),
    "mixed-types": Kind(
        "An operator gets both integers and floats. onnxfix has to guess, and promotes them as PyTorch does.",
        f"{_REPAIR} --allow-lossy",
    ),
    "element-type": Kind(
        "An operator gets a type that it does not take, or types do not fit together, as after a conversion to float16 "
        "that missed a Cast or halved too much."
    ),
    "stale-shape": Kind(
        "The file declares shapes that its graph no longer has, as after its inputs were resized or made dynamic."
    ),
    "operand-rank": Kind("An operator gets a scalar where it needs a vector of one element, or the reverse."),
    "wrong-opset": Kind(
        "The model lacks an opset import, or has a node that is written for another opset than the one it imports."
    ),
    "initializer-input": Kind(
        "Initializers are listed as inputs, so they can be overridden and are not optimized. The model still runs.",
        f"{_REPAIR} --freeze-initializers",
    ),
    "phantom-input": Kind(
        "An input was not fed. If it is named like a weight, ONNX Runtime's optimizer left it behind when it saved a "
        "model of IR version 3, and onnxfix removes it. Otherwise, feed it."
    ),
    "no-kernel": Kind(
        "The release has no kernel for this operator version and element type. Where only a narrower type has one, as "
        "often for float64, add --allow-lossy."
    ),
    "unsupported": Kind(
        "The runtime refuses this form of node, or computes it wrongly, when it is given that node alone. onnxfix "
        "writes it with forms that the runtime takes.",
        "onnxfix repair model.onnx repaired.onnx --runner run.py",
    ),
    "no-webgpu-kernel": Kind(
        "The WebGPU provider has no kernel for a node, so tensors are read back to the CPU in every run. To run "
        "quantized operators in floating point, or int64 of an unknown range as int32, add --allow-lossy.",
        _FOR_WEBGPU,
    ),
    "adapter-limit": Kind(
        "A WebGPU adapter need allow a shader only 8 storage buffers, and a buffer only 256 MiB. onnxfix regroups a "
        "wide Concat or Split, and cuts a large weight into parts. A large activation needs smaller inputs.",
        _FOR_WEBGPU,
    ),
    "shader-f16": Kind(
        'The model computes in float16, which not every WebGPU adapter can. Ask `adapter.features.has("shader-f16")`, '
        "and give the others a float32 export.",
        None,
    ),
    "conv-channels": Kind(
        "WebGPU's Conv gives wrong numbers for some counts of input channels, such as 6, 9 and 129.", _FOR_WEBGPU
    ),
    "partial-sums": Kind(
        "WebGPU's MatMulNBits adds in float16, so large activations give infinities although the result would fit.",
        _FOR_WEBGPU,
    ),
    "flash-attention": Kind(
        "WebGPU's flash attention gives wrong numbers on some adapters, for sequences of 32 tokens or more.",
        _FOR_WEBGPU,
    ),
    "read-back": Kind(
        "The GPU computes a value that the CPU needs, such as a size or an int64, so every run waits for it in "
        "mid-graph.",
        _FOR_WEBGPU,
    ),
    "no-cuda-kernel": Kind(
        "The CUDA provider has no kernel for a node, so tensors travel to the CPU and back in every run. To run "
        "quantized operators in floating point, add --allow-lossy."
    ),
    "on-cpu-by-choice": Kind(
        "ONNX Runtime takes a node that reads only sizes and inputs of the model for shape arithmetic, and moves it to "
        "the CPU, however much work it is."
    ),
    "copy": Kind(
        "A size that was computed on the CPU meets data on the GPU, or data decides a shape. Each copy makes the run "
        "wait, and one is enough to rule out a CUDA graph.",
        _FOR_CAPTURE,
    ),
    "control-flow": Kind("A CUDA graph is a fixed list of kernels, so it holds no If, Loop or Scan.", _FOR_CAPTURE),
    "frozen-shape": Kind("The model takes other shapes no more, as --freeze-shape asked.", None),
    "frozen-value": Kind("The model has this input no more, as --freeze-value asked.", None),
    CHOSEN_OUTPUT: Kind("The model computes only the tensors that --outputs named.", None),
    "unknown-operator": Kind(
        "The release does not know the operator: it is newer, a vendor's own, or not part of the model's opset."
    ),
    "damaged": Kind(
        "The graph has a cycle, a value that nothing defines, or shapes that cannot fit. No tool can know what was "
        "meant; this command names every such place.",
        _CHECK,
    ),
    "invalid-node": Kind("A node breaks its operator's schema.", _CHECK),
    "not-standard": Kind(
        "The operator is not part of ONNX, so other runtimes cannot load it.",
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
    "float16": Kind(
        "A tensor overflows float16, which ends at 65,504, or needs more than its three digits. ONNX Runtime's CPU "
        "provider hides that, and a GPU gives NaN or wrong answers. Real inputs show the most.",
        f"{_REPAIR} --inputs real.npz",
    ),
    "float16-conversion": Kind("The model was converted to float16, as --float16 asked.", command=None),
    "too-many-axes": Kind(
        "CUDA's kernels keep a tensor's strides in an array of eight, and cuDNN has the same limit. Reshape takes any "
        "number of axes, so onnxfix merges some of them around the node."
    ),
    "needs-constant": Kind(
        "TensorRT wants this operand stored in the model, and it is computed. onnxfix stores it if it follows from "
        "constants and fixed shapes. If it follows from a dynamic size, add --freeze-shape.",
        _FOR_TENSORRT,
    ),
    "quantized-form": Kind(
        "TensorRT takes only signed, symmetric quantization, with a float bias. onnxfix shifts the codes, which is "
        "exact. Integer operators such as QLinearConv need --allow-lossy.",
        f"{_FOR_TENSORRT} [--allow-lossy]",
    ),
    "lacking-type": Kind(
        "TensorRT has no int16 and no unsigned type but uint8, which only inputs and outputs may have. onnxfix carries "
        "such tensors in a wider type. It never changes the type of an input or an output.",
        _FOR_TENSORRT,
    ),
    "uneven-branches": Kind(
        "The branches of an If give results of different ranks, as when PyTorch exports `squeeze` of a dynamic axis. "
        "With --freeze-shape the condition often becomes a constant; --allow-lossy assumes which branch is taken.",
        _FOR_TENSORRT,
    ),
    "needs-plugin": Kind(
        "TensorRT has no importer for the operator, or for this use of it, and has found no plugin of its name. "
        "onnxfix writes it with operators that TensorRT has, where that is possible.",
        _FOR_TENSORRT,
    ),
    "unstated-condition": Kind(
        "A Loop has a trip count and no condition, yet its body reads one, which TensorRT then does not define.",
        _FOR_TENSORRT,
    ),
    "loop-form": Kind(
        "TensorRT needs a Loop's state to keep its shape, and stacks a Loop's results only if it has a trip count.",
        _FOR_TENSORRT,
    ),
    "user-rule": Kind("A rewrite rule that was passed to `onnxfix.repair` matches the model.", None),
}

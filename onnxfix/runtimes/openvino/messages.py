"""What OpenVINO's error messages mean. The most specific come first."""

from onnxfix.legality.kinds import Kind, several_causes
from onnxfix.runtimes.runtime import Message

_REPAIR = "onnxfix repair model.onnx repaired.onnx --target openvino"
_FREEZE = f"{_REPAIR} --freeze-shape NAME=1x3x224x224"
_LACKS = "onnxfix writes it with others, where it can. A custom operator needs an OpenVINO extension."

MESSAGES = [
    Message(
        "openvino-old-operator",
        [r"OpenVINO does not support the following ONNX operations"],
        Kind(
            "This OpenVINO, which is from 2024 or before, lacks the operator: it is newer, or ONNX Runtime's own. A "
            f"newer release may have it. {_LACKS}",
            f"{_REPAIR}@2024.6",
        ),
    ),
    Message(
        "openvino-operator",
        [r"No conversion rule found for operations"],
        Kind(f"OpenVINO lacks the operator. {_LACKS}", _REPAIR),
    ),
    Message(
        "openvino-rank",
        [r"plug-in doesn't support \w+ operation with dynamic rank", r"Check 'rank\(\)\.is_static\(\)' failed"],
        Kind(
            "OpenVINO needs the number of axes of every tensor, and cannot infer one. The usual causes are an If whose "
            "branches differ in rank, as PyTorch exports `squeeze`, and a Squeeze without axes. Fixed sizes often "
            "settle both.",
            _FREEZE,
        ),
    ),
    Message(
        "openvino-dynamic",
        [
            r"(to|get)_shape was called on a (descriptor::Tensor with )?dynamic shape",
            r"Upper bounds (are|were) not specified|Missing upper bound for",
            r"get_\w+\(\) is called for dynamic shape",
        ],
        Kind(
            "OpenVINO needs a fixed shape here, as its NPU plugin does almost everywhere, and a size is dynamic. Fix "
            "the sizes of the inputs. A size that depends on the data, as after NonZero, stays dynamic.",
            _FREEZE,
        ),
    ),
    Message(
        "openvino-file",
        [r"Unable to read the model", r"invalid external data: ExternalDataInfo"],
        Kind(
            "OpenVINO cannot read the file, or find its external data. Pass it the model's path, with the data beside "
            "the model. This command tells what is missing, or what the file is instead.",
            "onnxfix check model.onnx",
        ),
    ),
    Message(
        "openvino-proto",
        [r"Unknown model type: <class 'onnx\."],
        Kind("OpenVINO's `convert_model` takes no ModelProto. Save the model, and pass its path.", None),
    ),
    Message(
        "openvino-feed",
        [r"model input \(shape=.*\) and (the )?(tensor|blob) \(shape="],
        Kind(
            "The names, types or shapes that were passed to OpenVINO are not those that the model declares. Change "
            "what you feed, or export the model with dynamic axes.",
            None,
        ),
    ),
    Message(
        "openvino-device",
        [r"name is not registered in the OpenVINO", r"\[GPU\] Context was not initialized"],
        Kind(
            "OpenVINO does not find the device. The model is not at fault. Its GPU and NPU are Intel's: install the "
            "driver, pass the device into any container, and see `Core().available_devices`.",
            None,
        ),
    ),
    Message(
        "openvino-memory",
        [r"Exceeded max size of memory object allocation", r"\[GPU\] (out of GPU resources|.*CL_OUT_OF_RESOURCES)"],
        Kind(
            "The GPU has too little memory for OpenVINO, in all or for one tensor. Try smaller inputs or a lower "
            "precision. CL_OUT_OF_RESOURCES can also be a kernel's fault: try a newer driver and release.",
            None,
        ),
    ),
    Message(
        "openvino-shapes",
        [
            r"Argument shapes are inconsistent",
            r"Window after dilation has dimension",
            r"Requested output shape .* is incompatible with input shape",
            r"Shape inference of \w+ node with name",
        ],
        several_causes(
            "The shapes that reach one of OpenVINO's nodes do not fit together.",
            "The inputs have other sizes than the model was made for, as when the export fixed the batch size.",
            "OpenVINO gave an earlier node a wrong shape: it ignores attributes that are newer than it.",
            "The graph is damaged.",
            command="onnxfix check model.onnx --target openvino --prove",
        ),
    ),
    Message(
        "openvino-plugin",
        [
            r"plugins[/\\]+intel_[gn]pu",
            r"\[(NPU_VCL|vpux-compiler)\]",
            r"\[GPU\] (cl[A-Z]|Program ?Builder)",
            r"cldnn program build|for gpu tensor",
        ],
        Kind(
            "OpenVINO's GPU or NPU plugin failed. onnxfix knows only the CPU plugin, so try the model there. If it "
            "runs, update the device's driver and OpenVINO, fix any dynamic sizes, or use a device such as "
            "HETERO:GPU,CPU.",
            None,
        ),
        is_last_resort=True,
    ),
    Message(
        "openvino-refuses",
        [
            r"While validating (ONNX )?node '",
            r"Model wasn't fully converted|Conversion is failed for",
            r"(Exception from|failed at) src[/\\]+(inference|frontends|core|plugins)[/\\]",
            r"\[OpenVINO-EP\]|OpenVINO-EP-subgraph",
            r"Cannot infer shapes or values for node|\[ GENERAL_ERROR \]",
        ],
        Kind(
            "OpenVINO failed on the model, mostly because it takes only some forms of an operator. onnxfix looks for "
            "such nodes and for invalid ones, and rewrites those that it can. The target openvino@2024.6 is for older "
            "releases.",
            _REPAIR,
        ),
        is_last_resort=True,
    ),
]

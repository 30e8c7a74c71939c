"""What the error messages of ONNX Runtime's QNN provider mean. The most specific come first."""

from onnxfix.legality.kinds import Kind
from onnxfix.runtimes.runtime import Message

_REPAIR = "onnxfix repair model.onnx repaired.onnx --target qnn --freeze-shape NAME=1x3x224x224 --allow-lossy"

MESSAGES = [
    Message(
        "qnn-setup",
        [
            r"QNN SetupBackend failed",
            r"QNN_DEVICE_ERROR_",
            r"Unable to load backend, error",
            r"Dsp startup: SoC model",
        ],
        Kind(
            "QNN could not start, so every node runs on the CPU. The model is not at fault. Check backend_path, that "
            "the Stub and Skel libraries for this chip come from the same QNN release and can be found "
            "(ADSP_LIBRARY_PATH on Android), and that this release knows the chip.",
            None,
        ),
    ),
    Message(
        "no-qnn-provider",
        [r"'QNNExecutionProvider'? is not in available provider"],
        Kind(
            "This ONNX Runtime has no QNN provider. From release 2 on, onnxruntime-qnn is a plugin: pass its library "
            "to `register_execution_provider_library`. Earlier ones replace onnxruntime, so install only one of them.",
            None,
        ),
    ),
    Message(
        "qnn-context",
        [
            r"Failed to create context from binary|Context create from binary failed",
            r"Failed to get context binary info",
            r"Failed to load from EpContext",
        ],
        Kind(
            "QNN cannot load a graph that was compiled ahead of time. It is for another chip or a newer QNN release, "
            "is damaged, or does not fit in memory. Compile it again from the original model, for this device.",
            None,
        ),
    ),
    Message(
        "qnn-restart",
        [r"NPU crashed\b.*\bSSR"],
        Kind("The NPU crashed and was restarted. Create the session again. If it recurs, update the driver.", None),
    ),
    Message(
        "qnn-dynamic",
        [
            r"Dynamic shape is not supported yet, for",
            r"QNN doesn't support dynamic shape",
            r"(QNN|_op_builder).*Cannot get shape|^Cannot get shape",
            r"ORT Tensor data size does not match QNN",
        ],
        Kind(
            "QNN takes only fixed shapes. Fix the sizes of the inputs. A size that depends on the data, as after "
            "NonZero or NonMaxSuppression, cannot be fixed: cut the model before that node.",
            _REPAIR,
        ),
    ),
    Message(
        "qnn-layout",
        [r"NHWC format as requested by QNN"],
        Kind(
            "QNN accepted a node, and refused it once ONNX Runtime had moved its channels last. onnxfix rewrites the "
            "forms that the NPU refuses. If it names the first Conv of a float model, the chip may lack float16, as "
            "the Snapdragon 888 does: then quantize the model.",
            _REPAIR,
        ),
    ),
    Message(
        "qnn-graph",
        [
            r"Failed to (finalize|compose) QNN graph",
            r"Failed to finalize graph \(id",
            r"graph_prepare\.cc:\d+:+ERROR",
            r"greater than the TCM size",
        ],
        Kind(
            "QNN accepted each node, and then could not compile the graph. It lacks a kernel for some type, rank or "
            "size, or memory for a tensor; the verbose log names the node. onnxfix looks for such nodes, and rewrites "
            "those that it can. Otherwise try smaller inputs, or a newer QNN release.",
            _REPAIR,
        ),
    ),
    Message(
        "qnn-run",
        [r"QNN graph execute error"],
        Kind(
            "QNN compiled the graph, and failed to run it. The cause may be a node that it should have refused, which "
            "onnxfix looks for in Qualcomm's emulation. It may also be the device's memory, driver or time limit, "
            "which no repair changes.",
            _REPAIR,
        ),
    ),
    Message(
        "qnn-node",
        [
            r"backendValidateOpConfig",
            r"Unsupported nodes in QNN EP",
            r"\bnode `[^`]*` is not supported",
        ],
        Kind(
            "Nodes that QNN refuses, for their operator, type, rank or dynamic shape, run on the CPU, and cut the "
            "graph into partitions. The model still runs, unless the fall-back is disabled. onnxfix writes them with "
            "forms that the NPU takes, where it can.",
            _REPAIR,
        ),
    ),
]

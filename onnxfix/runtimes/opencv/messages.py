"""What the error messages of OpenCV's DNN module mean. The most specific come first."""

from onnxfix.legality.kinds import Kind, several_causes
from onnxfix.runtimes.runtime import Message

_REPAIR = "onnxfix repair model.onnx repaired.onnx --target opencv"
_FOR_4 = f"{_REPAIR}@4.14"
_RELEASES = "The target opencv@4.6 is for older releases, and opencv for OpenCV 5."

MESSAGES = [
    Message(
        "opencv-file",
        [r"Can't read ONNX file", r"combination of formats\W+Failed to parse onnx"],
        Kind(
            "OpenCV cannot open the file, or it is not a whole ONNX model. Check the path. This command tells what "
            "the file is instead: a Git LFS pointer or a cut download, say.",
            "onnxfix check model.onnx",
        ),
    ),
    Message(
        "opencv-5-refuses",
        [r"cannot be loaded by the DNN engine", r"bufidx >= 0", r"fastNorm\w*: \w+ must match input type"],
        Kind(
            "OpenCV 5 lacks an operator of the model, or this form or type of it. It reads such a model without an "
            "error and fails later; OPENCV_LOG_LEVEL=INFO names a node that it could not parse. onnxfix writes the "
            "node with forms that OpenCV takes, where it can.",
            _REPAIR,
        ),
    ),
    Message(
        "opencv-dynamic",
        [r"!isDynamicShape", r"dynamic 'zero' shapes"],
        Kind(
            "OpenCV 4 computes shapes while it reads the model, and an input has a dynamic size. Fix the sizes, and "
            f"onnxfix folds the arithmetic on them. {_RELEASES}",
            f"{_FOR_4} --freeze-shape NAME=1x3x640x640",
        ),
    ),
    Message(
        "opencv-constant",
        [r"not found in const blobs"],
        Kind(
            "OpenCV wants this operand stored in the model, and it is computed. onnxfix stores it if it follows from "
            f"constants and fixed shapes. If it follows from a dynamic size, add --freeze-shape. {_RELEASES}",
            _FOR_4,
        ),
    ),
    Message(
        "opencv-type",
        [r"Unsupported data type: (BOOL\b|\w+\W+in (function )?\S*getMatFromTensor)"],
        Kind(
            "OpenCV cannot read a constant of this type. OpenCV 4 has no bool, and older releases lack more types. "
            f"onnxfix uses another type, where it can. {_RELEASES}",
            _FOR_4,
        ),
    ),
    Message(
        "opencv-operator",
        [r"Can't create layer", r"\(bool\)layer\b", r"Type \w+ IS NOT SUPPORTED!"],
        Kind(
            "This release of OpenCV has no layer for the operator. onnxfix writes it with others, where it can. For "
            f"NonMaxSuppression and the like, export the model without its post-processing. {_RELEASES}",
            _FOR_4,
        ),
    ),
    Message(
        "opencv-shapes",
        [
            r"computeShapeByReshapeMask",
            r"start <= \(int\)shape\.size\(\)",
            r"Inconsistent shape for ConcatLayer",
            r"Number of input channels should be multiple of",
            r"inpCn % ngroups == 0",
        ],
        several_causes(
            f"The shapes that reach one of OpenCV's layers do not fit it. {_RELEASES}",
            "The blob has another size, layout or number of channels than the model takes: see blobFromImage.",
            "An input has a dynamic size, which OpenCV 4 reads as 0. --freeze-shape fixes it.",
            "OpenCV gave an earlier node a wrong shape, as releases before 4.7 do in the head of YOLOv8.",
            command="onnxfix check model.onnx --target opencv@4.14 --prove",
        ),
    ),
    Message(
        "opencv-name",
        [r'Requested blob ("[^"]*" )?not found'],
        Kind(
            "OpenCV has no tensor of the name that was passed to `setInput` or `forward`. Use the model's own names; "
            "`getUnconnectedOutLayersNames` lists the outputs.",
            None,
        ),
    ),
    Message(
        "opencv-backend",
        [r"DNN module was not built with CUDA", r"preferableBackend != DNN_BACKEND_CUDA"],
        Kind(
            "OpenCV cannot use CUDA. The model is not at fault. The wheels on PyPI are built without it: build OpenCV "
            "with WITH_CUDA, WITH_CUDNN and OPENCV_DNN_CUDA, and set both DNN_BACKEND_CUDA and a CUDA target.",
            None,
        ),
    ),
    Message(
        "opencv-refuses",
        [
            r"onnx_importer2?\.cpp|DNN/ONNX",
            r"\bNode \[[\w@.]+\]:\(.*\) parse error",
            r"modules[/\\]+dnn[/\\]|cv::dnn::",
            r"in function '(getMemoryShapes|getMatFromTensor|handleNode|parse[A-Z]\w+)'",
        ],
        Kind(
            "OpenCV's DNN module failed on a node. Mostly the model is valid, and this release takes only some forms "
            "of the operator. onnxfix looks for such nodes, and writes them with forms that it takes. If an input has "
            f"a dynamic size, add --freeze-shape. {_RELEASES}",
            _FOR_4,
        ),
        is_last_resort=True,
    ),
]

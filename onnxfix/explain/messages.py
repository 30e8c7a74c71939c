"""The messages that prove no one kind of failure: they have several causes, or lie with the machine."""

from onnxfix.explain.kinds import KINDS, Kind, first_match, recognise

_FOR_WEBGPU = "onnxfix repair model.onnx repaired.onnx --target webgpu"
_CHECK = "onnxfix check model.onnx --target cuda@RELEASE --prove"
_BUILD = "onnxfix check model.onnx --target tensorrt --prove"


def _several(what: str, *causes: str, signs: tuple[str, ...], command: str = _CHECK) -> Kind:
    listed = "".join(f"\n- {cause}" for cause in causes)
    return Kind(f"{what} This has several causes:{listed}\nThis command looks for those in the model.", signs, command)


# These outrank the kinds. The most specific signs come first.
_SPECIFIC = {
    "no-tactic": _several(
        "TensorRT parsed the model, and its builder found no kernel for a layer.",
        "It lacks this type, size or fusion on this GPU, as with Attention of most head sizes.",
        "The workspace is too small for every kernel that it has: raise the memory pool's limit.",
        "A QuantizeLinear or DequantizeLinear stands where it cannot fuse one.",
        signs=(
            r"Could not find any implementation for node",
            r"has no runners that implement it",
            r"MyelinCheckException",
        ),
        command=_BUILD,
    ),
    "no-shape": _several(
        "ONNX Runtime's TensorRT provider has cut the model into pieces, and a tensor between two has no known shape.",
        "TensorRT refuses a node, which causes the cut. A model that builds into one engine needs none.",
        "An input of the model has no shape. --freeze-shape gives it one.",
        signs=(r"has no shape specified",),
        command=_BUILD,
    ),
    "no-profile": Kind(
        "The model has dynamic sizes, and TensorRT was given no range for them. Pass an optimization profile, as with "
        "trtexec's --minShapes, --optShapes and --maxShapes, or fix the sizes in the model.",
        (r"no optimization profile has been defined",),
        "onnxfix repair model.onnx repaired.onnx --target tensorrt --freeze-shape NAME=1x3x224x224",
    ),
    "web-operator": Kind(
        "This is onnxruntime-web's WebGL backend, which knows few operators and no int64, and gets no more. Import "
        '"onnxruntime-web/webgpu", ask for the provider "webgpu", and repair the model for it.',
        (r"cannot resolve operator", r"int64 is not supported"),
        _FOR_WEBGPU,
    ),
    "web-pooling": Kind(
        "onnxruntime-web's default bundle has the older WebGPU kernels, whose pools lack ceil_mode. Import "
        '"onnxruntime-web/webgpu", which has those that this target is for.',
        (r"ceil\(\) in shape computation", r"ceil_mode kernel execution"),
        _FOR_WEBGPU,
    ),
    "no-adapter": Kind(
        "There is no WebGPU adapter. The model is not at fault. A browser offers one only to a page from https or "
        "localhost, and on a GPU that it trusts.",
        (r"Failed to get (a WebGPU|GPU) adapter", r"WebGPU is not supported in (the )?current environment"),
        None,
    ),
    "out-of-memory": Kind(
        "An allocation failed. Try smaller inputs, see what else holds the memory, and check gpu_mem_limit. An absurd "
        "size in the message points to a shape that was computed wrongly.",
        (
            r"Failed to allocate memory for requested buffer",
            r"Available memory of \d+ is smaller than requested",
            r"CUDA failure 2:|cudaErrorMemoryAllocation|CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED|CUBLAS failure 3:",
        ),
        None,
    ),
    "cuda-driver": Kind(
        "CUDA finds no GPU that it can use: there is none, the container or CUDA_VISIBLE_DEVICES hides it, or the "
        "driver is older than this build of onnxruntime-gpu needs. `nvidia-smi` shows the GPUs and the driver.",
        (r"driver version is insufficient", r"no CUDA-capable device", r"invalid device ordinal", r"libcuda\.so\S*: "),
        None,
    ),
    "gpu-architecture": Kind(
        "This build of onnxruntime-gpu holds no code that this GPU and driver can run. Take a release or a build that "
        "covers the GPU's compute capability, and update the driver.",
        (r"no kernel image is available", r"PTX was compiled with an unsupported toolchain", r"STATUS_ARCH_MISMATCH"),
        None,
    ),
    "cuda-libraries": Kind(
        "The CUDA provider cannot load: a CUDA or cuDNN library is missing, off the search path, or of another major "
        "version than the release was built for. The model is not at fault. From ONNX Runtime 1.21 on, `pip install "
        '"onnxruntime-gpu[cuda,cudnn]"` brings them, and `onnxruntime.preload_dlls()` loads them.',
        (
            r"(Failed to load library|LoadLibrary failed|Error loading) .*onnxruntime_providers_cuda",
            r"Failed to create CUDAExecutionProvider",
            r"CUDA_PATH is set but",
            r"libcu(dnn|blas|dart|fft|rand)\S*: cannot open shared object",
            r"(Could not (load library|locate)|Unable to load any of) \W?(lib)?cu(dnn|blas)",
            r"CUDNN_STATUS_SUBLIBRARY_",
        ),
        None,
    ),
    "no-cuda-provider": Kind(
        "The installed build has no CUDA provider. onnxruntime and onnxruntime-gpu overwrite each other: uninstall "
        "both, then install onnxruntime-gpu alone.",
        (r"'CUDAExecutionProvider' is not in available provider names",),
        None,
    ),
    "cuda-start": Kind(
        "cuDNN or cuBLAS could not start. This has several causes, none of them in the model: the GPU's memory is "
        "full, the libraries' versions do not fit each other or the driver, or the process forked after using CUDA.",
        (r"CU(DNN|BLAS)_STATUS_NOT_INITIALIZED", r"(CUDNN|CUBLAS) failure.*expr=(cudnn|cublas(Lt)?)Create\("),
        None,
    ),
    "graph-capture": _several(
        "The model cannot be captured as one graph of GPU work.",
        "It has an If, a Loop or a Scan.",
        "A node runs on the CPU, for want of a kernel or by ONNX Runtime's choice, so tensors are copied in mid-graph.",
        "A kernel waits for the GPU during the capture, or other code uses the same stream.",
        signs=(
            r"cannot use the (CUDA Graph|graph capture) feature",
            r"when stream is capturing|previous error during capture|cudaErrorStreamCapture",
        ),
        command="onnxfix check model.onnx --target cuda-graph@RELEASE",
    ),
    "cuda-call": _several(
        "A call into CUDA, cuDNN or cuBLAS failed.",
        "It refuses this node's rank, type or sizes, often an empty tensor (BAD_PARAM, NOT_SUPPORTED, invalid value).",
        "An earlier kernel went wrong, say on an index out of range: CUDA reports errors late.",
        "The GPU's memory is full, or the libraries do not fit the release or the GPU.",
        signs=(r"\b(CUDNN(_FE)?|CUBLAS|CUDA) (failure|error)\b", r"CU(DNN|BLAS)_STATUS_"),
    ),
    "too-many-axes": Kind(
        "A tensor has more axes than this CUDA kernel takes: 8 for most, fewer for some. The model is valid. This "
        "command tells whether onnxfix can do with fewer.",
        (
            r"TArray size must be within range",
            r"only supports up to 8-D tensors",
            r"Input dim size should be < 6",
            r"Input X must be 3-, 4- or 5-dimensional",
        ),
        _CHECK,
    ),
    "late-kernel": _several(
        "A node was given to a provider that has no kernel for it.",
        "ONNX Runtime's optimizer fused it in a type that the kernel lacks. Then the file has no such node, and a "
        "lower graph_optimization_level avoids it.",
        "The file was saved optimized for another provider, or the build leaves kernels out.",
        signs=(r"Failed to find kernel (for|def hash)",),
    ),
    "widened-float16": Kind(
        "The CPU provider has no float16 kernel for the node, and the float32 that ONNX Runtime tried instead is not "
        "allowed for it. The model is valid, and may well run on CUDA.",
        (r"of input parameter \(InsertedPrecisionFreeCast",),
        _CHECK,
    ),
    "contrib-version": _several(
        "A com.microsoft node has an input or attribute that this release does not know.",
        "It was written for a newer release: these operators grow without a new opset.",
        "The node is malformed.",
        signs=(r'"com\.microsoft", -?\d+\).*(Unrecognized attribute|put size \d+ not in range)',),
    ),
    "pool-padding": _several(
        "A pool's padding is as wide as its kernel, which ONNX Runtime refuses.",
        "The model says so.",
        "The optimizer folded a Pad into the pool. Then ORT_DISABLE_ALL avoids it.",
        signs=(r"Pad should be smaller than kernel",),
    ),
    "wrong-feed": Kind(
        "The names, types or shapes that were passed to `run` are not those that the model declares. Change what you "
        "feed, or export the model with dynamic axes.",
        (
            r"Got invalid dimensions for (in|out)put",
            r"Invalid rank for (in|out)put",
            r"Unexpected input data type",
            r"Invalid (feed )?(in|out)put name",
        ),
        None,
    ),
    "shapes-clash": _several(
        "The shapes that reach a node do not fit together.",
        "The inputs have other sizes than the model was made for, as when the export fixed the batch size.",
        "The node is invalid, or written for the broadcasting of an older opset.",
        "The release's kernel or optimizer is at fault.",
        signs=(
            r"cannot be reshaped to the requested shape",
            r"is not equal to kernel channels",
            r"Attempting to broadcast an axis|operand cannot broadcast on dim|MatMul dimension mismatch",
        ),
    ),
    "on-the-cpu": _several(
        "Some nodes run on the CPU.",
        "ONNX Runtime keeps arithmetic on shapes there by choice, which is mostly harmless.",
        "The provider has no kernel for a node, so tensors travel to the CPU and back in every run.",
        signs=(r"not assigned to the preferred execution", r"Memcpy nodes are added"),
    ),
}

# These hold where nothing more is known.
_GENERAL = {
    "refused": _several(
        "ONNX Runtime refused a node.",
        "The release's kernel lacks this use of the operator, or has a bug.",
        "The optimizer made the node or changed it. Then the model runs with graph_optimization_level at "
        "ORT_DISABLE_ALL.",
        "The node is invalid, or the inputs are not what it was made for.",
        signs=(r"Non-zero status code returned while running", r"Exception during initialization"),
    ),
    "inference": _several(
        "The types or shapes around a node contradict each other.",
        "The file's declarations are stale, or the node is written for another opset.",
        "The graph is damaged.",
        "The release infers them wrongly.",
        signs=(r"\[(Shape|Type)InferenceError\]",),
    ),
}

EXPLANATIONS = KINDS | _SPECIFIC | _GENERAL


def diagnose(message: str) -> str | None:
    """The key in `EXPLANATIONS` that says as much about a message as is certain."""
    name = first_match(_SPECIFIC, message) or recognise(message)
    if name in (None, "damaged"):  # the last guess among the kinds
        return first_match(_GENERAL, message) or name
    return name

"""The error messages of ONNX Runtime that have several causes, or whose cause is the machine and not the model."""

from onnxfix.legality.kinds import Kind, several_causes
from onnxfix.runtimes.runtime import Message

_FOR_WEBGPU = "onnxfix repair model.onnx repaired.onnx --target webgpu"
_CHECK = "onnxfix check model.onnx --target cuda@RELEASE --prove"

# The most specific come first.
MESSAGES = [
    Message(
        "web-operator",
        [r"cannot resolve operator", r"int64 is not supported"],
        Kind(
            "This is onnxruntime-web's WebGL backend, which knows few operators and no int64, and gets no more. Import "
            '"onnxruntime-web/webgpu", ask for the provider "webgpu", and repair the model for it.',
            _FOR_WEBGPU,
        ),
    ),
    Message(
        "web-pooling",
        [r"ceil\(\) in shape computation", r"ceil_mode kernel execution"],
        Kind(
            "onnxruntime-web's default bundle has the older WebGPU kernels, whose pools lack ceil_mode. Import "
            '"onnxruntime-web/webgpu", which has those that this target is for.',
            _FOR_WEBGPU,
        ),
    ),
    Message(
        "no-adapter",
        [r"Failed to get (a WebGPU|GPU) adapter", r"WebGPU is not supported in (the )?current environment"],
        Kind(
            "There is no WebGPU adapter. The model is not at fault. A browser offers one only to a page from https or "
            "localhost, and on a GPU that it trusts.",
            None,
        ),
    ),
    Message(
        "out-of-memory",
        [
            r"Failed to allocate memory for requested buffer",
            r"Available memory of \d+ is smaller than requested",
            r"CUDA failure 2:|cudaErrorMemoryAllocation|CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED|CUBLAS failure 3:",
        ],
        Kind(
            "An allocation failed. Try smaller inputs, see what else holds the memory, and check gpu_mem_limit. An "
            "absurd size in the message points to a shape that was computed wrongly.",
            None,
        ),
    ),
    Message(
        "cuda-driver",
        [r"driver version is insufficient", r"no CUDA-capable device", r"invalid device ordinal", r"libcuda\.so\S*: "],
        Kind(
            "CUDA finds no GPU that it can use: there is none, the container or CUDA_VISIBLE_DEVICES hides it, or the "
            "driver is older than this build of onnxruntime-gpu needs. `nvidia-smi` shows the GPUs and the driver.",
            None,
        ),
    ),
    Message(
        "gpu-architecture",
        [r"no kernel image is available", r"PTX was compiled with an unsupported toolchain", r"STATUS_ARCH_MISMATCH"],
        Kind(
            "This build of onnxruntime-gpu holds no code that this GPU and driver can run. Take a release or a build "
            "that covers the GPU's compute capability, and update the driver.",
            None,
        ),
    ),
    Message(
        "cuda-libraries",
        [
            r"(Failed to load library|LoadLibrary failed|Error loading) .*onnxruntime_providers_cuda",
            r"Failed to create CUDAExecutionProvider",
            r"CUDA_PATH is set but",
            r"libcu(dnn|blas|dart|fft|rand)\S*: cannot open shared object",
            r"(Could not (load library|locate)|Unable to load any of) \W?(lib)?cu(dnn|blas)",
            r"CUDNN_STATUS_SUBLIBRARY_",
        ],
        Kind(
            "The CUDA provider cannot load: a CUDA or cuDNN library is missing, off the search path, or of another "
            "major version than the release was built for. The model is not at fault. From ONNX Runtime 1.21 on, `pip "
            'install "onnxruntime-gpu[cuda,cudnn]"` brings them, and `onnxruntime.preload_dlls()` loads them.',
            None,
        ),
    ),
    Message(
        "no-cuda-provider",
        [r"'CUDAExecutionProvider' is not in available provider names"],
        Kind(
            "The installed build has no CUDA provider. onnxruntime and onnxruntime-gpu overwrite each other: uninstall "
            "both, then install onnxruntime-gpu alone.",
            None,
        ),
    ),
    Message(
        "cuda-start",
        [r"CU(DNN|BLAS)_STATUS_NOT_INITIALIZED", r"(CUDNN|CUBLAS) failure.*expr=(cudnn|cublas(Lt)?)Create\("],
        Kind(
            "cuDNN or cuBLAS could not start. This has several causes, none of them in the model: the GPU's memory is "
            "full, the libraries' versions do not fit each other or the driver, or the process forked after using "
            "CUDA.",
            None,
        ),
    ),
    Message(
        "graph-capture",
        [
            r"cannot use the (CUDA Graph|graph capture) feature",
            r"when stream is capturing|previous error during capture|cudaErrorStreamCapture",
        ],
        several_causes(
            "The model cannot be captured as one graph of GPU work.",
            "It has an If, a Loop or a Scan.",
            "A node runs on the CPU, for want of a kernel or by ONNX Runtime's choice, so tensors are copied in "
            "mid-graph.",
            "A kernel waits for the GPU during the capture, or other code uses the same stream.",
            command="onnxfix check model.onnx --target cuda-graph@RELEASE",
        ),
    ),
    Message(
        "cuda-call",
        [r"\b(CUDNN(_FE)?|CUBLAS|CUDA) (failure|error)\b", r"CU(DNN|BLAS)_STATUS_"],
        several_causes(
            "A call into CUDA, cuDNN or cuBLAS failed.",
            "It refuses this node's rank, type or sizes, often an empty tensor (BAD_PARAM, NOT_SUPPORTED, invalid "
            "value).",
            "An earlier kernel went wrong, say on an index out of range: CUDA reports errors late.",
            "The GPU's memory is full, or the libraries do not fit the release or the GPU.",
            command=_CHECK,
        ),
    ),
    Message(
        "too-many-axes",
        [
            r"TArray size must be within range",
            r"only supports up to 8-D tensors",
            r"Input dim size should be < 6",
            r"Input X must be 3-, 4- or 5-dimensional",
        ],
        Kind(
            "A tensor has more axes than this CUDA kernel takes: 8 for most, fewer for some. The model is valid. This "
            "command tells whether onnxfix can do with fewer.",
            _CHECK,
        ),
    ),
    Message(
        "late-kernel",
        [r"Failed to find kernel (for|def hash)"],
        several_causes(
            "A node was given to a provider that has no kernel for it.",
            "ONNX Runtime's optimizer fused it in a type that the kernel lacks. Then the file has no such node, and a "
            "lower graph_optimization_level avoids it.",
            "The file was saved optimized for another provider, or the build leaves kernels out.",
            command=_CHECK,
        ),
    ),
    Message(
        "widened-float16",
        [r"of input parameter \(InsertedPrecisionFreeCast"],
        Kind(
            "The CPU provider has no float16 kernel for the node, and the float32 that ONNX Runtime tried instead is "
            "not allowed for it. The model is valid, and may well run on CUDA.",
            _CHECK,
        ),
    ),
    Message(
        "contrib-version",
        [r'"com\.microsoft", -?\d+\).*(Unrecognized attribute|put size \d+ not in range)'],
        several_causes(
            "A com.microsoft node has an input or attribute that this release does not know.",
            "It was written for a newer release: these operators grow without a new opset.",
            "The node is malformed.",
            command=_CHECK,
        ),
    ),
    Message(
        "pool-padding",
        [r"Pad should be smaller than kernel"],
        several_causes(
            "A pool's padding is as wide as its kernel, which ONNX Runtime refuses.",
            "The model says so.",
            "The optimizer folded a Pad into the pool. Then ORT_DISABLE_ALL avoids it.",
            command=_CHECK,
        ),
    ),
    Message(
        "wrong-feed",
        [
            r"Got invalid dimensions for (in|out)put",
            r"Invalid rank for (in|out)put",
            r"Unexpected input data type",
            r"Invalid (feed )?(in|out)put name",
        ],
        Kind(
            "The names, types or shapes that were passed to `run` are not those that the model declares. Change what "
            "you feed, or export the model with dynamic axes.",
            None,
        ),
    ),
    Message(
        "shapes-clash",
        [
            r"cannot be reshaped to the requested shape",
            r"is not equal to kernel channels",
            r"Attempting to broadcast an axis|operand cannot broadcast on dim|MatMul dimension mismatch",
        ],
        several_causes(
            "The shapes that reach a node do not fit together.",
            "The inputs have other sizes than the model was made for, as when the export fixed the batch size.",
            "The node is invalid, or written for the broadcasting of an older opset.",
            "The release's kernel or optimizer is at fault.",
            command=_CHECK,
        ),
    ),
    Message(
        "on-the-cpu",
        [r"not assigned to the preferred execution", r"Memcpy nodes are added"],
        several_causes(
            "Some nodes run on the CPU.",
            "ONNX Runtime keeps arithmetic on shapes there by choice, which is mostly harmless.",
            "The provider has no kernel for a node, so tensors travel to the CPU and back in every run.",
            command=_CHECK,
        ),
    ),
    Message(
        "no-fallback",
        [r"fallback to CPU EP has been explicitly disabled"],
        Kind(
            "The provider left some nodes to the CPU, and session.disable_cpu_ep_fallback forbids that. If it did not "
            "start at all, an earlier line says so. Otherwise repair the model for its target, such as qnn or cuda.",
            "onnxfix repair model.onnx repaired.onnx --target TARGET",
        ),
    ),
    Message(
        "refused",
        [r"Non-zero status code returned while running", r"Exception during initialization"],
        several_causes(
            "ONNX Runtime refused a node.",
            "The release's kernel lacks this use of the operator, or has a bug.",
            "The optimizer made the node or changed it. Then the model runs with graph_optimization_level at "
            "ORT_DISABLE_ALL.",
            "The node is invalid, or the inputs are not what it was made for.",
            command=_CHECK,
        ),
        is_last_resort=True,
    ),
    Message(
        "inference",
        [r"\[(Shape|Type)InferenceError\]"],
        several_causes(
            "The types or shapes around a node contradict each other.",
            "The file's declarations are stale, or the node is written for another opset.",
            "The graph is damaged.",
            "The release infers them wrongly.",
            command=_CHECK,
        ),
        is_last_resort=True,
    ),
]

"""The CUDA provider's quirks in normalizations."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims, rank, type_name
from onnxfix.graph.chains import Match, home
from onnxfix.graph.size_names import as_declared
from onnxfix.legality.conditions.dynamic_sizes import may_be_one
from onnxfix.legality.conditions.operands import fixed, has_one_pixel
from onnxfix.legality.conditions.types import is_half
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Avoid, Basis, FusionQuirk, Quirk
from onnxfix.runtimes.ort.cuda.quirks import MOST_ROWS
from onnxfix.runtimes.ort.quirks.normalization import broadcasts_beyond_rows
from onnxfix.runtimes.ort.releases import releases

_SUMS_IN_FLOAT16 = releases("cuda", last="1.26")
_OVERFLOW = (
    "CUDA's SkipLayerNormalization sums in float16, and gives zeros once activations reach the hundreds; "
    "the provider option enable_skip_layer_norm_strict_mode=1 avoids that"
)


def _stashes_other_type(norm: ir.Node) -> bool:
    stash = attribute(norm, "stash_type", ir.DataType.FLOAT)
    is_double = all(type_name(value) == "double" for value in norm.inputs)
    return stash != ir.DataType.FLOAT and not (stash == ir.DataType.DOUBLE and is_double)


def _is_beyond_cudnn_lrn(node: ir.Node) -> bool:
    """The limits are CUDNN_LRN_MAX_N, CUDNN_LRN_MIN_K and CUDNN_LRN_MIN_BETA."""
    return bool(
        attribute(node, "size") > 16 or attribute(node, "bias", 1) < 1e-5 or attribute(node, "beta", 0.75) < 0.01
    )


def _normalizes_any_number_of_rows(node: ir.Node) -> bool:
    """Whether the model takes a table or a point cloud. A batch of images or sequences never has 65,535 items."""
    if rank(node.inputs[0]) != 2 or fixed(node, 0, 0) is not None or (graph := home(node)) is None:
        return False
    return any(rank(value) == 2 and value.dtype == node.outputs[0].dtype for value in graph.inputs[:1])


def _normalizes_single_pixels(node: ir.Node) -> bool | Avoid:
    image = (dims(node.inputs[0]) or ())[2:]
    if fixed(node, 0, 0) == 1 or not image or not all(map(may_be_one, image)):
        return False
    return has_one_pixel(node) or Avoid("images of 1 x 1 in a batch of several")


def _is_fused_with_its_skip(match: Match) -> bool:
    add, norm = match[0], match[-1]
    is_residual = rank(add.inputs[0]) == 3 and len({as_declared(dims(value)) for value in add.inputs}) == 1
    return is_residual and is_half(norm) and attribute(norm, "axis", -1) in (-1, 2)


QUIRKS = [
    Quirk(
        "RMSNormalization",
        "CUDA's RMSNormalization computes only in float32, or in float64 for float64 tensors",
        Effect.FAILS,
        releases("cuda", first="1.32"),
        _stashes_other_type,
        "CUDA RMSNormalization supports stash_type=1",
        example=Example(23, "(float[2, 8] x) => (y) <float[8] g> { y = RMSNormalization<stash_type = 11>(x, g) }"),
    ),
    Quirk(
        "RMSNormalization",
        "CUDA's RMSNormalization gives NaN in float64",
        Effect.WRONG,
        releases("cuda", first="1.23", last="1.31"),  # 1.32 has a new kernel, which is right
        lambda node: type_name(node.inputs[0]) == "double",
        example=Example(23, "(double[3, 4] x) => (y) <double[4] scale> { y = RMSNormalization(x, scale) }"),
        basis=Basis.GPU,
    ),
    Quirk(
        "com.microsoft::GroupNorm com.microsoft::SkipGroupNorm",
        "CUDA's GroupNorm takes only channels-last input",
        Effect.FAILS,
        releases("cuda"),
        lambda node: not attribute(node, "channels_last", 1),
        "only the channels_last layout is supported",
        example=Example(
            13,
            "(float[1, 8, 8, 8] x) => (y) <float[8] gamma, float[8] beta>"
            " { y = com.microsoft.GroupNorm<groups = 2, activation = 0, channels_last = 0>(x, gamma, beta) }",
        ),
    ),
    Quirk(
        "com.microsoft::GroupNorm com.microsoft::SkipGroupNorm",
        "CUDA's GroupNorm takes its gamma and beta only in float32",
        Effect.FAILS,
        releases("cuda"),
        lambda node: type_name(node.inputs[1]) not in (None, "float"),
        "GroupNorm only supports gamma and beta in float type",
        example=Example(
            13,
            "(float16[1, 8, 8, 8] x) => (y) <float16[8] gamma, float16[8] beta>"
            " { y = com.microsoft.GroupNorm<groups = 2, activation = 0>(x, gamma, beta) }",
        ),
    ),
    Quirk(
        "BatchNormalization",
        "cuDNN's BatchNormalization takes a batch of at most 65,535",
        Effect.FAILS,
        releases("cuda"),
        lambda node: (fixed(node, 0, 0) or 0) > MOST_ROWS,
        "BatchNormalizationForwardInferenceHelper",
        example=Example(13, "(float[70000, 2] x) => (y) { y = BatchNormalization(x, p, p, p, p) }", p=[1.0, 2]),
        basis=Basis.GPU,
    ),
    Quirk(
        "BatchNormalization",
        "cuDNN's BatchNormalization fails if one run has more than 65,535 rows; --inputs of that size lead to a repair",
        Effect.HINT,
        releases("cuda"),
        _normalizes_any_number_of_rows,
        "BatchNormalizationForwardInferenceHelper",
        example=Example(13, "(float[n, 2] x) => (y) { y = BatchNormalization(x, p, p, p, p) }", n=70000, p=[1.0, 2]),
        basis=Basis.GPU,
    ),
    Quirk(
        "BatchNormalization",
        "CUDA's BatchNormalization has no training mode",
        Effect.FAILS,
        releases("cuda"),
        lambda node: attribute(node, "training_mode"),
        "Training mode does not support BN opset 14 (or higher) yet",
        example=Example(
            15,
            "(float[2, 3, 4] x) => (y, mean, variance) <float[3] s, float[3] b, float[3] m, float[3] v>"
            " { y, mean, variance = BatchNormalization<training_mode = 1>(x, s, b, m, v) }",
            v=1,
        ),
    ),
    Quirk(
        "LRN",
        "cuDNN's LRN takes no size above 16, bias below 1e-5 or beta below 0.01",
        Effect.FAILS,
        releases("cuda"),
        _is_beyond_cudnn_lrn,
        "norm_desc_.Set(",
        example=Example(13, "(float[1, 20, 2, 2] x) => (y) { y = LRN<size = 17>(x) }"),
        basis=Basis.GPU,
    ),
    Quirk(
        "LayerNormalization RMSNormalization",
        "CUDA's normalization accepts a scale or bias that broadcasts, and reads past its end",
        Effect.WRONG,
        releases("cuda", first="1.24"),
        broadcasts_beyond_rows,
        example=Example(
            17, "(float[2, 3, 4] x) => (y) <float[4] scale> { y = LayerNormalization<axis = 1>(x, scale) }"
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "InstanceNormalization",
        "CUDA's InstanceNormalization gives NaN for a batch of single pixels",
        Effect.WRONG,
        releases("cuda"),  # the kernel corrects cuDNN's unbiased variance, which is 0 / 0
        _normalizes_single_pixels,
        example=Example(
            13, "(float[2, 3, 1, 1] x) => (y) <float[3] scale, float[3] b> { y = InstanceNormalization(x, scale, b) }"
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization",
        _OVERFLOW,
        Effect.HINT,
        _SUMS_IN_FLOAT16,
        is_half,
        example=Example(
            13,
            """(float16[1, 2, 256] x) => (y) <float16[256] scale> {
            y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-6>(x, x, scale) }""",
            x=[400, -300, 100],
        ),
        basis=Basis.GPU,
    ),
    FusionQuirk(
        "Add LayerNormalization",
        f"the optimizer fuses Add and LayerNormalization: {_OVERFLOW}",
        Effect.HINT,
        _SUMS_IN_FLOAT16,
        _is_fused_with_its_skip,
        example=Example(
            17,
            """(float16[1, 2, 256] x, float16[1, 2, 256] skip) => (y) <float16[256] scale, float16[256] b> {
            sum = Add(x, skip) y = LayerNormalization(sum, scale, b) }""",
            x=[800, -600, 200],
        ),
        basis=Basis.GPU,
    ),
    FusionQuirk(
        "Pow ReduceSum|ReduceMean Add? Sqrt",
        "CUDA squares and sums this norm in float16, which ends at 65,504; the CPU does so in float32",
        Effect.HINT,
        releases("cuda"),
        # ReduceMean with an epsilon becomes a normalization, which works in float32.
        lambda match: is_half(match[0]) and not (match.all("ReduceMean") and match.all("Add")),
        example=Example(
            13,
            """(float16[2, 64] x) => (y) <float16 two> {
            squares = Pow(x, two) sum = ReduceSum(squares, axes) y = Sqrt(sum) }""",
            x=[100],
            two=2,
            axes=[1],
        ),
        basis=Basis.GPU,
        kind="quirk",
    ),
]

"""Single fused nodes over their attributes and optional inputs, with the inputs to run them on."""

import itertools
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import helper

from tests.helpers import repaired, run

_rng = np.random.default_rng(0)


def floats(*shape):
    return _rng.standard_normal(shape).astype(np.float32)


def ints(*elements, dtype=np.int32):
    return np.array(elements, dtype)


@dataclass(frozen=True)
class Weight:
    array: np.ndarray


def weight(*shape):
    return Weight(floats(*shape))


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    inputs: list  # an array, a Weight or None for each input
    attributes: dict = field(default_factory=dict)
    outputs: str = "x"  # an x for each output that is asked for, a dash for one that is not
    domain: str = "com.microsoft"
    opset: int = 17

    def __str__(self):
        shapes = ["-" if x is None else "x".join(map(str, getattr(x, "array", x).shape)) or "1" for x in self.inputs]
        return " ".join([self.op, ",".join(shapes), *(f"{k}={v}" for k, v in self.attributes.items()), self.outputs])

    @property
    def feeds(self):
        return {f"in{position}": x for position, x in enumerate(self.inputs) if isinstance(x, np.ndarray)}

    def in_float16(self):
        def narrowed(x):
            if isinstance(x, Weight):
                return Weight(narrowed(x.array))
            return x.astype(np.float16) if x is not None and x.dtype == np.float32 else x

        return replace(self, inputs=list(map(narrowed, self.inputs)))

    def model(self, dynamic=False):
        """With `dynamic`, no input has any fixed size, and no two sizes are known to be equal."""
        names = ["" if x is None else f"in{position}" for position, x in enumerate(self.inputs)]
        results = [f"out{position}" if mark == "x" else "" for position, mark in enumerate(self.outputs)]
        node = helper.make_node(self.op, names, results, domain=self.domain, **self.attributes)
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [f"{name}_{axis}" for axis in range(x.ndim)] if dynamic else x.shape,
            )
            for name, x in self.feeds.items()
        ]
        weights = [
            onnx.numpy_helper.from_array(x.array, name)
            for name, x in zip(names, self.inputs, strict=True)
            if isinstance(x, Weight)
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in results if name]
        if self.op == "MultiHeadAttention" or (self.op == "Attention" and not self.domain):
            kind = inputs[0].type.tensor_type.elem_type  # inference leaves their caches and scores open
            outputs[1:] = [helper.make_tensor_value_info(info.name, kind, [None] * 4) for info in outputs[1:]]
        graph = helper.make_graph([node], "fused", inputs, outputs, weights)
        imports = [helper.make_opsetid(*entry) for entry in ({self.domain: 1} | {"": self.opset}).items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=8)


def decomposed(case, dynamic=False):
    """The outputs once the node is written in standard operators of an opset that has none of the new ones."""
    return run(repaired(case.model(dynamic), "onnx@18"), case.feeds)


def products():
    for a, b, batch_a, batch_b in itertools.product((0, 1), repeat=4):
        given = {"transA": a, "transB": b, "transBatchA": batch_a, "transBatchB": batch_b, "alpha": 0.5 + a}
        operands = []
        for shape, matrix, batch in (((4, 5), a, batch_a), ((5, 6), b, batch_b)):
            rows, columns = shape[::-1] if matrix else shape
            operands.append(floats(rows, 2, 3, columns) if batch else floats(2, 3, rows, columns))
        yield Case("FusedMatMul", operands, given)
    yield Case("FusedMatMul", [floats(4), floats(2, 4, 3)], {"transA": 1})
    yield Case("FusedMatMul", [floats(2, 3, 4), floats(4)], {"transB": 1, "alpha": -2.0})
    yield Case("TransposeMatMul", [floats(2, 4, 3), weight(5, 4)], {"transA": 1, "transB": 1})
    gemm = {"transB": 1, "alpha": 0.5, "beta": 2.0}
    for name, parameters in {
        **dict.fromkeys(["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
        **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
        **dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta")),
        "Selu": ("alpha", "gamma"),
    }.items():
        given = {f"activation_{key}": 0.3 + index for index, key in enumerate(parameters)}
        yield Case("FusedGemm", [floats(3, 4), weight(5, 4), weight(5)], {"activation": name, **given, **gemm})
    yield Case("FusedGemm", [floats(4, 3), floats(4, 5)], {"activation": "Relu", "transA": 1})


def convolutions():
    x, filters, bias = floats(2, 4, 7, 6), weight(6, 4, 3, 2), weight(6)
    for name, parameters in {"Relu": [], "Tanh": [], "Sigmoid": [], "HardSwish": [], "LeakyRelu": [0.3]}.items():
        given = {"activation_params": parameters} if parameters else {}
        yield Case("FusedConv", [x, filters, bias], {"activation": name, **given})
    yield Case("FusedConv", [x, filters], {"activation": "Clip", "activation_params": [-1.0, 2.0], "strides": [2, 3]})
    yield Case("FusedConv", [x, filters], {"auto_pad": "SAME_LOWER", "strides": [2, 2]})
    yield Case("FusedConv", [x, weight(6, 2, 3, 2)], {"group": 2, "dilations": [2, 1], "pads": [1, 0, 2, 1]})
    yield Case("FusedConv", [floats(2, 4, 7), weight(6, 4, 3)], {"activation": "Relu"})
    yield Case("FusedConv", [x, filters, bias, floats(2, 6, 5, 5)], {"activation": "Relu"})
    yield Case("FusedConv", [x, filters, None, floats(2, 6, 5, 5)])


def activations():
    x = 3 * floats(2, 3, 8)
    yield from (Case(op, [x]) for op in ("Gelu", "FastGelu", "QuickGelu"))
    yield from (Case(op, [x, weight(8)]) for op in ("BiasGelu", "FastGelu"))
    yield Case("QuickGelu", [x], {"alpha": 1.0})


def normalizations():
    x, gamma, beta, bias = floats(2, 3, 8), weight(8), weight(8), weight(8)
    for op, shift in (("SkipLayerNormalization", [beta]), ("SkipSimplifiedLayerNormalization", [])):
        for skip in ((2, 3, 8), (1, 3, 8), (3, 8)):
            yield Case(op, [x, floats(*skip), gamma, *shift, bias], {"epsilon": 0.1}, "x--x")
        yield Case(op, [x, floats(2, 3, 8), gamma])
        yield Case(op, [floats(3, 8), floats(3, 8), gamma, *shift])
    yield Case("SimplifiedLayerNormalization", [x, gamma], domain="")
    yield Case("SimplifiedLayerNormalization", [x, weight(3, 8)], {"axis": 1, "epsilon": 0.1}, domain="")
    ids, segments, mask = ints([4, 0, 2], [1, 3, 3]), ints([0, 1, 1], [0, 0, 1]), ints([1, 1, 0], [1, 0, 1])
    full = [ids, segments, weight(5, 8), weight(6, 8), weight(2, 8), gamma, beta]
    yield Case("EmbedLayerNormalization", [*full, mask], {"epsilon": 0.1}, "xxx")
    yield Case("EmbedLayerNormalization", [ids, None, *full[2:4], None, gamma, beta], outputs="xx")
    yield Case("EmbedLayerNormalization", [*full, None, ints([5, 1, 0], [2, 2, 3])], outputs="xx")
    yield Case("EmbedLayerNormalization", [*full, mask, ints([5, 1, 0])], outputs="xx")


def twins():
    x = floats(2, 3, 4, 5)
    for mode, padding in zip(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"), strict=True):
        yield Case("GridSample", [x, floats(2, 3, 2, 2)], {"mode": mode, "padding_mode": padding, "align_corners": 1})
    yield Case("Trilu", [x])
    yield Case("Trilu", [x, ints(1, dtype=np.int64)], {"upper": 0})
    yield Case("Range", [ints(2), ints(7)])
    yield Case("Range", [np.array(n, np.float32) for n in (2, -1, -0.5)])
    yield Case("Pad", [floats(3, 4), ints([1, 0, 2, 1], dtype=np.int64), floats(1)])
    yield Case("Pad", [floats(3, 4), ints(1, 0, 2, 1, dtype=np.int64)], {"mode": "reflect"})
    yield Case("GatherND", [x, ints([1, 2], [0, 0])])
    yield Case("ExpandDims", [x, Weight(np.array(-2, np.int32))])
    yield Case("Unique", [ints(2, 1, 1, 3, 4, 3, dtype=np.float32)], outputs="xxx")
    pads = Weight(ints(1, 0, 1, 0, dtype=np.int64))
    yield Case("ConvTransposeWithDynamicPads", [x, weight(3, 2, 3, 3), pads, weight(2)], {"strides": [2, 2]})


def experimental():
    def case(op, *rest, **attributes):
        return Case(op, [floats(2, 3, 5, 6), *rest], attributes, domain="", opset=9)

    yield from (case(op, alpha=0.5, beta=2.0) for op in ("Affine", "ScaledTanh", "ParametricSoftplus"))
    yield case("Scale", scale=3.0)
    yield case("ImageScaler", scale=0.5, bias=[1.0, 2.0, 3.0])
    yield case("Crop", border=[1, 2, 0, 1])
    yield case("Crop", border=[1, 2, 0, 1], scale=[2, 3])
    yield case("DynamicSlice", ints(1, -3), ints(9, -1), ints(1, 3))


def stateful():
    tokens, gates = [floats(2, 3, 16), floats(2, 3, 8) / 2, floats(2, 3, 12)], [-abs(floats(2, 3, 2)), floats(2, 3, 2)]
    given = {"q_num_heads": 4, "kv_num_heads": 2}
    yield Case("LinearAttention", [*tokens, floats(2, 2, 4, 6), *gates], given, "xx")
    yield Case("LinearAttention", tokens, given | {"update_rule": "linear", "scale": 0.3}, "xx")
    convolved = [floats(2, 4, 5), weight(4, 1, 3), weight(4)]
    yield Case("CausalConvWithState", convolved, {"activation": "silu", "ndim": 1}, "xx")
    yield Case("CausalConvWithState", [*convolved, floats(2, 4, 4)], {"dilation": 2}, "xx")
    for given in ({}, {"activation": "sigmoid", "epsilon": 0.1}):
        yield Case("GatedRMSNorm", [floats(2, 3, 8), weight(4), floats(2, 3, 8)], given)


def _masks(keys):
    flags = np.ones((2, 3, keys), np.int32)
    flags[0, :, -1] = flags[1, 1:, 1] = 0
    return [None, ints(keys, 2), flags[:, 1], flags]


def attentions():
    x, weights, bias, past = floats(2, 3, 6), Weight(floats(6, 24) / 2), weight(24), floats(2, 2, 2, 4, 4)
    for causal in (0, 1):
        given = {"num_heads": 2, "unidirectional": causal}
        for mask in [*_masks(3), ints(3, 2, 1, 0), ints(3, 2, 0, 3, 6, 0, 3, 6)]:
            yield Case("Attention", [x, weights, bias, mask], given)
        for mask in _masks(7):
            yield Case("Attention", [x, weights, bias, mask, past], given | {"scale": 0.2}, "xx")
        yield Case("Attention", [x, weights, bias, _masks(3)[2]], given | {"mask_filter_value": -2.0})
        yield Case("Attention", [x, weights, bias, ints([0, 0, 0], [0, 0, 1])], given)
    yield Case("Attention", [x, weights, bias], {"num_heads": 2, "qkv_hidden_sizes": [6, 6, 12]})
    yield Case("Attention", [x, weights, bias], {"num_heads": 2}, "xx")
    for shape in ((2, 2, 3, 3), (1, 2, 3, 3), (2, 1, 3, 3)):
        yield Case("Attention", [x, weights, bias, _masks(3)[2], None, floats(*shape)], {"num_heads": 2})


def multi_head_attentions():
    op, given = "MultiHeadAttention", {"num_heads": 2}
    query, key, value = floats(2, 3, 8), floats(2, 3, 8), floats(2, 3, 8)
    cross, past = [floats(2, 5, 8), floats(2, 5, 12)], [floats(2, 2, 4, 4), floats(2, 2, 4, 4)]
    for causal in ({}, {"unidirectional": 1}):
        for mask in _masks(3):
            yield Case(op, [query, key, value, weight(24), mask], given | causal)
        for mask in _masks(7):
            yield Case(op, [query, key, value, None, mask, None, *past], given | causal, "xxx")
        yield Case(op, [query, *cross, weight(28)], given | causal | {"scale": 0.2})
        yield Case(op, [floats(2, 1, 8), *cross], given | causal)
        yield Case(op, [query, key, value, None, _masks(3)[2]], given | causal | {"mask_filter_value": -2.0})
    yield Case(op, [query, key, value, None, ints(3, 2, 0, 3, 6, 0, 3, 6)], given)
    yield Case(op, [query, key, value, weight(24)], given, "xxx")
    yield Case(op, [query, *past, weight(24)], given)
    yield Case(op, [query, key, value, None, _masks(7)[2], floats(2, 2, 3, 7), *past], given, "xxxx")
    for shape in ((2, 2, 3, 5), (1, 2, 3, 5), (2, 1, 3, 5)):
        yield Case(op, [query, *cross, None, None, floats(*shape)], given)


def grouped(new, capacity, lengths, *rest, packed=False, outputs="xxx", keys=None, **attributes):
    batch, keys = len(lengths), new if keys is None else keys
    tokens = [floats(batch, new, 64), floats(batch, keys, 32), floats(batch, keys, 32)]
    past = [None if capacity is None else floats(batch, 2, capacity, 16) for _ in "kv"]
    inputs = [*([floats(batch, new, 128), None, None] if packed else tokens), *past]
    inputs += [ints(*lengths) - 1, np.array(max(lengths), np.int32), *rest]
    return Case("GroupQueryAttention", inputs, {"num_heads": 4, "kv_num_heads": 2, **attributes}, outputs)


def group_query_attentions():
    angles = [weight(12, 8), weight(12, 8)]
    # A prompt, a padded one, one token for a growing cache and for a fixed one, and a later prompt.
    for step in ((3, 0, [3, 3]), (4, 8, [4, 2]), (1, 4, [5, 5]), (1, 8, [6, 3]), (3, 4, [7])):
        yield grouped(*step)
        yield grouped(*step, *angles, packed=True, do_rotary=1)
        yield grouped(*step, local_window_size=2)
    step = (1, 8, [6, 3])
    yield grouped(3, None, [3, 3])
    yield grouped(4, None, [4, 2], *angles, do_rotary=1, rotary_interleaved=1)
    yield grouped(*step, scale=0.1)
    yield grouped(*step, softcap=0.5)
    yield grouped(*step, smooth_softmax=1)
    yield grouped(*step, *angles, ints([9], [1], dtype=np.int64), do_rotary=1)
    yield grouped(3, 0, [3, 3], *angles, ints([4, 2, 9], [1, 5, 3], dtype=np.int64), do_rotary=1)
    yield grouped(*step, None, None, None, floats(2, 1, 1, 6), softcap=0.5)
    yield grouped(*step, None, None, None, None, floats(4))
    yield from (grouped(3, 8, [7], qk_output=mode, softcap=0.5, outputs="xxxx") for mode in (1, 2))
    yield grouped(3, 4, [7], causal=0)
    yield grouped(4, 0, [4, 2], causal=0)


def rotary_embeddings():
    op, angles, few = "RotaryEmbedding", [weight(9, 4), weight(9, 4)], [weight(9, 2), weight(9, 2)]
    positions = ints([4, 2, 8], [1, 5, 3], dtype=np.int64)
    for x, interleaved in itertools.product((floats(2, 3, 16), floats(2, 2, 3, 8)), (0, 1)):
        given = {"interleaved": interleaved}
        yield Case(op, [x, positions, *angles], given)
        yield Case(op, [x, ints(2, dtype=np.int64), *angles], given)
        yield Case(op, [x, positions, *few], given | {"num_heads": 2, "rotary_embedding_dim": 4})
    yield Case(op, [floats(2, 3, 16), positions, *angles], {"num_heads": 2, "scale": 2.0})


def standard_attentions():
    def case(*inputs, outputs="x", opset=23, **attributes):
        return Case("Attention", list(inputs), attributes, outputs, "", opset)

    heads = [floats(2, 4, 3, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 6)]
    flat = [floats(2, 3, 32), floats(2, 5, 16), floats(2, 5, 12)]
    plain, past = [floats(2, 4, 3, 8) for _ in "qkv"], [floats(2, 2, 2, 8), floats(2, 2, 2, 6)]
    flags = floats(2, 1, 3, 5) > -1
    flags[..., 0] = True
    blind = flags & (np.arange(3) != 1)[:, None]
    for causal in (0, 1):
        yield case(*plain, is_causal=causal)
        yield case(*heads, is_causal=causal, scale=0.1)
        yield case(*flat, is_causal=causal, q_num_heads=4, kv_num_heads=2)
        yield case(*heads, None, *past, is_causal=causal, outputs="xxx")
        yield case(floats(2, 4, 1, 8), *heads[1:], is_causal=causal)
        yield case(floats(2, 4, 1, 8), *heads[1:], None, *past, is_causal=causal, outputs="xxx")
        for shape in ((3, 5), (4, 3, 5), (2, 4, 3, 5), (1, 4, 3, 5)):
            yield case(*heads, floats(*shape), is_causal=causal)
        for mask in (flags, blind, np.where(blind, 0, -np.inf).astype(np.float32)):
            yield case(*heads, mask, is_causal=causal)
        yield case(*heads, floats(3, 4), is_causal=causal, opset=24)
        for lengths in ([4, 5], [2, 0]):
            yield case(*heads, None, None, None, ints(*lengths, dtype=np.int64), is_causal=causal, opset=24)
        yield case(*heads, None, *past, is_causal=causal, left_window_size=1, opset=25, outputs="xxx")
    yield from (case(*heads, floats(*shape)) for shape in ((2, 1, 1, 5), (5,)))
    yield case(*heads, outputs="xxx")
    yield case(*flat, q_num_heads=4, kv_num_heads=2, outputs="xxx")
    yield case(*heads, None, *past)
    yield case(*heads, opset=25)
    yield case(*heads, flags, right_window_size=1, opset=25)
    yield case(heads[1], floats(2, 1, 2, 8), floats(2, 1, 2, 8), left_window_size=0, opset=25)
    yield case(*heads, softcap=0.5)
    yield case(*heads, softcap=0.5, is_causal=1)
    yield case(*heads, floats(3, 5), softcap=0.5, softmax_precision=11)
    for mode in range(4):
        yield case(*heads, floats(3, 7), *past, qk_matmul_output_mode=mode, outputs="xxxx")
        yield case(*heads, qk_matmul_output_mode=mode, is_causal=1, outputs="x--x")
        if mode:
            yield case(*heads, floats(3, 5), qk_matmul_output_mode=mode, softcap=0.5, outputs="x--x")


def standard_rotary_embeddings():
    positions = ints([4, 2, 8], [1, 5, 3], dtype=np.int64)
    for x, interleaved, width in itertools.product((floats(2, 3, 16), floats(2, 2, 3, 8)), (0, 1), (0, 4)):
        given = {"interleaved": interleaved, "rotary_embedding_dim": width} | ({"num_heads": 2} if x.ndim == 3 else {})
        pairs = width // 2 or 4
        for rest in ([floats(9, pairs), floats(9, pairs), positions], [floats(2, 3, pairs), floats(2, 3, pairs)]):
            yield Case("RotaryEmbedding", [x, *rest], given, domain="", opset=23)
    yield Case("RotaryEmbedding", [floats(2, 2, 3, 8), floats(1, 3, 4), floats(1, 3, 4)], domain="", opset=23)


WITH_CPU_KERNELS = [
    *products(),
    *convolutions(),
    *activations(),
    *normalizations(),
    *twins(),
    *experimental(),
    *stateful(),
    *attentions(),
    *multi_head_attentions(),
    *group_query_attentions(),
    *rotary_embeddings(),
]
STANDARD = [*standard_attentions(), *standard_rotary_embeddings()]

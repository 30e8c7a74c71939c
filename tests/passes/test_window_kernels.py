import math

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnxfix
from tests.helpers import NEWEST, OLD, assert_same, parse
from tests.passes.forms import Fixed, Node, floats

POOLS = {"MaxPool": "explicit-max-pool", "AveragePool": "explicit-average-pool", "LpPool": "lp-pool-by-average"}
WINDOWS = [
    {"kernel": 3, "stride": 2, "pads": (0, 0), "ceil_mode": 1},
    {"kernel": 2, "stride": 2, "pads": (1, 1), "ceil_mode": 1},
    {"kernel": 1, "stride": 3, "pads": (0, 0), "ceil_mode": 1},
    {"kernel": 3, "stride": 3, "pads": (2, 1), "ceil_mode": 1, "dilation": 2},
    {"kernel": 3, "stride": 1, "pads": (0, 2)},
    {"kernel": 2, "stride": 1, "pads": (2, 2), "dilation": 2},
    {"kernel": 3, "stride": 2, "auto_pad": "SAME_UPPER", "dilation": 2},
    {"kernel": 2, "stride": 1, "auto_pad": "SAME_LOWER"},
    {"kernel": 1, "stride": 4, "auto_pad": "SAME_UPPER"},
    {"kernel": 1, "stride": 4, "auto_pad": "SAME_LOWER"},
    {"kernel": 3, "stride": 2, "auto_pad": "VALID", "ceil_mode": 1},
]
COUNTS = [("MaxPool", 0), ("LpPool", 0), ("AveragePool", 0), ("AveragePool", 1)]


def pooled(op_type, x, include_pad, kernel, stride, pads=(0, 0), dilation=1, ceil_mode=0, auto_pad="NOTSET"):
    """Along the last axis, window by window."""
    size, extent = x.shape[-1], (kernel - 1) * dilation + 1
    if auto_pad.startswith("SAME"):
        total = max((math.ceil(size / stride) - 1) * stride + extent - size, 0)
        pads = (total // 2, total - total // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1]
    count = (math.ceil if ceil_mode else math.floor)((size + sum(pads) - extent) / stride) + 1
    columns = []
    for start in range(-pads[0], min(count * stride - pads[0], size), stride):
        taps = range(start, start + extent, dilation)
        seen = x[..., [tap for tap in taps if 0 <= tap < size]]
        counted = sum(tap < size + pads[1] or dilation > 1 for tap in taps) if include_pad else seen.shape[-1]
        results = {"MaxPool": seen.max(-1), "LpPool": np.linalg.norm(seen, axis=-1)}
        columns.append(results.get(op_type, seen.sum(-1) / np.float32(counted)))
    return np.stack(columns, -1)


def pool(op_type, x, include_pad, dynamic, kernel, stride, pads=None, dilation=1, **attributes):
    attributes |= {"pads": [0, pads[0], 0, pads[1]]} if pads else {}
    attributes |= {"count_include_pad": 1} if include_pad else {}
    window = {"kernel_shape": [1, kernel], "strides": [1, stride], "dilations": [1, dilation]}
    return Node(op_type, x, dynamic=dynamic, opset=19, **window, **attributes)


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize(("op_type", "include_pad"), COUNTS)
def test_pooling(op_type, include_pad, window):
    for size, dynamic in ((7, ()), (8, ()), (8, [3]), (9, [3])):
        x = floats(1, 2, 2, size) - 1
        want = pooled(op_type, x, include_pad, **window)
        pool(op_type, x, include_pad, dynamic, **window).check(POOLS[op_type], want)


@pytest.mark.parametrize("version", [OLD, NEWEST])
def test_pooling_is_right_in_the_real_release(release, version, tmp_path):
    for op_type, include_pad in COUNTS:
        for number, window in list(enumerate(WINDOWS))[:: 1 if op_type == "MaxPool" else 2]:
            x = floats(1, 8, 2, 7 + number % 2) - 1
            node = pool(op_type, x, include_pad, [3], **window)
            result = onnxfix.repair(node.model, target=f"cpu@{version}", verify=False)
            (got,) = release(version).run(result.save(tmp_path / f"{op_type}{include_pad}{number}.onnx"), [node.feeds])
            assert result.ok
            assert_same(got, [pooled(op_type, x, include_pad, **window)])


@pytest.mark.parametrize(
    ("op_type", "window"),
    [
        ("MaxPool", {"kernel": 3, "stride": 2, "pads": (0, 0), "ceil_mode": 1}),
        ("MaxPool", {"kernel": 3, "stride": 2, "pads": (1, 1), "ceil_mode": 1}),
        ("MaxPool", {"kernel": 3, "stride": 2, "auto_pad": "SAME_UPPER"}),
        ("AveragePool", {"kernel": 2, "stride": 2, "pads": (0, 0), "ceil_mode": 1}),
        ("AveragePool", {"kernel": 3, "stride": 2, "auto_pad": "SAME_UPPER"}),
        ("AveragePool", {"kernel": 1, "stride": 2, "auto_pad": "SAME_UPPER"}),
    ],
)
def test_the_pools_of_common_networks_have_no_quirk(op_type, window):
    model = pool(op_type, floats(1, 2, 8, 8), 0, [2, 3], **window).model
    assert not [found for found in onnxfix.check(model).remaining if found.kind == "quirk"]


def test_max_pool_keeps_its_indices():
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}
    Node("MaxPool", floats(2, 2, 5, 6), outputs=2, dynamic=[2, 3], **window).check("explicit-max-pool")


def test_max_unpool():
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    for height, shape in ((4, None), (5, np.array([2, 3, 5, 6]))):
        top, at = Node("MaxPool", floats(2, 3, height, 6), outputs=2, **window).in_ort()
        Node("MaxUnpool", top, at, shape, dynamic=[2, 3], **window).check("unpool-by-scatter")


@pytest.mark.parametrize("p", [1, 2, 3])
def test_norms(p):
    x = floats(2, 3, 4, 5)
    x[0] = 0
    Node("GlobalLpPool", x, p=p, dynamic=[0, 2], opset=18).check("global-lp-pool-by-sum")
    Node("LpPool", x, p=p, kernel_shape=[2, 3], dynamic=[0, 2], opset=18).check("lp-pool-by-average")
    if p < 3:
        Node("LpNormalization", x, p=p, axis=1, dynamic=[1], opset=18).check("lp-normalization-by-sum")


def test_lrn():
    Node("LRN", floats(2, 6, 3, 3), size=3, alpha=0.5, beta=0.6, bias=2.0, dynamic=[1]).check("lrn-by-slices")


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("stride", [1, 2])
def test_dilated_conv_with_same_padding(auto_pad, stride):
    window = {"auto_pad": auto_pad, "dilations": [2, 3], "strides": [stride, stride]}
    node = Node("Conv", floats(1, 2, 7, 8), Fixed(floats(3, 2, 3, 2)), dynamic=[2, 3], **window)
    node.check("explicit-conv-pads", *ReferenceEvaluator(node.model).run(None, node.feeds))


@pytest.mark.parametrize(
    "padding",
    [
        {"pads": [0, 2, 1, 1]},
        {"pads": [2, 0, 0, 0], "output_padding": [1, 1], "dilations": [2, 1]},
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER", "output_padding": [1, 0]},
        {"auto_pad": "SAME_UPPER", "output_shape": [8, 9]},
        {"pads": [1, 0, 0, 0], "output_shape": [8, 9]},
    ],
    ids=str,
)
def test_conv_transpose(padding):
    operands = floats(1, 2, 4, 5), Fixed(floats(2, 2, 3, 4)), Fixed(floats(4))
    dynamic = [] if "output_shape" in padding else [2, 3]
    Node("ConvTranspose", *operands, strides=[2, 2], group=2, dynamic=dynamic, **padding).check("crop-conv-transpose")


@pytest.mark.parametrize(("group", "offset_group"), [(1, 1), (2, 1), (1, 2), (2, 4)])
def test_deform_conv(group, offset_group):
    x, weights = floats(2, 4, 6, 7), Fixed(floats(6, 4 // group, 2, 3))
    offsets, mask = floats(2, 12 * offset_group, 3, 6), floats(2, 6 * offset_group, 3, 6)
    window = {
        "strides": [2, 1],
        "dilations": [1, 2],
        "pads": [1, 2, 0, 1],
        "group": group,
        "offset_group": offset_group,
    }
    for optional in ((), (Fixed(floats(6)), mask)):
        Node("DeformConv", x, weights, offsets, *optional, dynamic=[0, 2, 3], **window).check("deform-conv-by-sampling")


@pytest.mark.parametrize(
    ("image", "block", "blocks", "window"),
    [
        ([5, 6], [2, 3], 16, {}),
        ([4, 6], [2, 3], 4, {"strides": [2, 3]}),
        ([7, 6], [2, 3], 9, {"strides": [3, 2], "dilations": [2, 2], "pads": [1, 0, 1, 3]}),
        ([3, 4, 5], [2, 1, 3], 24, {}),
    ],
)
def test_col2im(image, block, blocks, window):
    x = floats(2, 3 * math.prod(block), blocks)
    for spell in (Fixed, np.array):
        Node("Col2Im", x, spell(image), spell(block), dynamic=[2], **window).check("col2im-by-gather")


@pytest.mark.parametrize(("op_type", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_batch_first_recurrence(op_type, gates):
    x, weights = floats(4, 3, 6), [Fixed(floats(2, 5 * gates, size)) for size in (6, 5)]
    states, lengths = [floats(2, 3, 5) for _ in range(1 + (op_type == "LSTM"))], np.array([4, 2, 3], np.int32)
    layer = {"direction": "bidirectional", "outputs": 1 + len(states), "dynamic": [0, 1]}
    y, *finals = Node(op_type, x, *weights, None, lengths, *states, hidden_size=5, **layer).in_ort()
    swapped = [np.ascontiguousarray(array.swapaxes(0, 1)) for array in (x, *states)]
    node = Node(op_type, swapped[0], *weights, None, lengths, *swapped[1:], layout=1, **layer)
    node.check("sequence-first-recurrence", y.transpose(2, 0, 1, 3), *(final.swapaxes(0, 1) for final in finals))


@pytest.mark.parametrize("layer", ["Conv (x, k)", "ConvTranspose (x, k)", "MaxPool <kernel_shape = [2, 2]> (x)"])
def test_a_missing_type_is_not_reported_as_a_fault_of_the_padding(layer):
    model = parse(
        f"g (bfloat16[1, 2, 4, 4] x, bfloat16[2, 2, 3, 3] k) => (bfloat16[a, b, c, d] y) {{ y = {layer} }}", 22, 10
    )
    result = onnxfix.repair(model, target="cpu@1.32", verify=False)
    assert {finding.fix.passes for finding in result.fixed} == {("change-element-type",)}

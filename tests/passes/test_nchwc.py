"""Round trips through the real optimizer, and files packed in NumPy for either block size."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.helpers import NEWEST, OLD, assert_same, ops, parse, random_feeds, refusal, repaired, run, with_weights

# Each reads `a`, of C channels, and writes `b`.
BLOCKS = {
    "relu": "b = Relu (a)",
    "residual": "c = Conv <pads = [1, 1, 1, 1]> (a, square) d = Add (c, a) b = Relu (d)",
    "shared weight": "c = Conv (a, square) d = Tanh (c) b = Conv (d, square)",
    "depthwise": "c = Conv <group = C> (a, depthwise, vector) b = Clip (c, low, high)",
    "gate": "c = Sigmoid (a) d = Tanh (a) b = Mul (d, c)",
    "swish": "c = Sigmoid (a) b = Mul (a, c)",
    "hard swish": "c = HardSigmoid <alpha = 0.3> (a) b = Mul (a, c)",
    "batch norm": "c = Relu (a) b = BatchNormalization <epsilon = 0.01> (c, vector, vector, vector, variance)",
    "broadcast": "c = GlobalAveragePool (a) b = Add (a, c)",
    "pools": "c = MaxPool <kernel_shape = [2, 2]> (a) b = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (c)",
    "nearest": 'b = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (a, "", scales)',
    "linear": 'b = Resize <mode = "linear"> (a, "", scales)',
    "plain between": "c = Transpose <perm = [0, 2, 3, 1]> (a) d = Softmax (c) b = Transpose <perm = [0, 3, 1, 2]> (d)",
    "concat": "c = Sigmoid (a) d = Concat <axis = 1> (a, c) b = Conv <group = 2> (d, square)",
}


def network(block, channels, inputs=3):
    rng = np.random.default_rng(0)
    body = f"a = Conv (x, first, vector) {block.replace('= C>', f'= {channels}>')} y = Conv (b, last)"
    shapes = {
        "first": (channels, inputs, 3, 3),
        "vector": (channels,),
        "square": (channels, channels, 3, 3),
        "depthwise": (channels, 1, 3, 3),
        "last": (5, channels, 1, 1),
    }
    arrays = {name: rng.standard_normal(shape).astype("f") / 4 for name, shape in shapes.items()}
    arrays |= {"variance": np.ones(channels, "f"), "scales": np.array([1, 1, 2, 3], "f")}
    arrays |= {"low": np.float32(-0.5), "high": np.float32(1)}
    model = parse(f"g (float[n, {inputs}, 9, 8] x) => (float[n, 5, h, w] y) {{ {body} }}", 14)
    return with_weights(model, **{name: array for name, array in arrays.items() if name in body})


def weight_shapes(model):
    return {tuple(tensor.dims) for tensor in model.graph.initializer if len(tensor.dims) == 4}


@pytest.mark.parametrize("version", [OLD, NEWEST])
@pytest.mark.parametrize(("channels", "inputs"), [(32, 3), (12, 20), (24, 12)])
@pytest.mark.parametrize("name", BLOCKS)
def test_round_trip_through_the_optimizer(name, channels, inputs, version, release, tmp_path):
    original = network(BLOCKS[name], channels, inputs)
    onnx.save(original, tmp_path / "plain.onnx")
    release(version).place(tmp_path / "plain.onnx", "cpu", save_as=tmp_path / "saved.onnx")
    saved = onnx.load(tmp_path / "saved.onnx")
    if "ReorderOutput" not in ops(saved):
        pytest.skip("this CPU has no blocked layout")

    unpacked = repaired(saved, "onnx")  # the last layer's padding shows the block size

    onnx.checker.check_model(unpacked, full_check=True)
    assert weight_shapes(original) <= weight_shapes(unpacked)
    feeds = random_feeds(original)
    assert_same(run(unpacked, feeds), run(original, feeds))


def pack(weight, block):
    """OIHWBiBo."""
    padded = np.pad(weight, [(0, -size % block) for size in weight.shape[:2]] + [(0, 0)] * 2)
    outputs, channels, *kernel = padded.shape
    blocks = padded.reshape(outputs // block, block, channels // block, block, *kernel)
    return blocks.transpose(0, 2, 4, 5, 3, 1).reshape(padded.shape)


def twins(block, channels, smooth=False, declared=None):
    """Two convolutions between these channel counts: plain, and packed."""
    rng = np.random.default_rng(1)
    weights = {name: rng.standard_normal((channels[i + 1], channels[i], 3, 3)) for i, name in enumerate("vw")}
    if smooth:
        weights = {name: weight.cumsum(2).cumsum(3) for name, weight in weights.items()}
    weights = {name: weight.astype("f") for name, weight in weights.items()}
    header = f"g (float[1, {declared or channels[0]}, 6, 6] x) => (float[1, {channels[2]}, 2, 2] y)"
    plain = parse(f"{header} {{ a = Conv (x, v) b = Sigmoid (a) y = Conv (b, w) }}")
    blocked = parse(
        f"""{header} {{
            a = com.microsoft.nchwc.ReorderInput (x)
            b = com.microsoft.nchwc.Conv <activation = "Sigmoid"> (a, v)
            c = com.microsoft.nchwc.Conv (b, w)
            y = com.microsoft.nchwc.ReorderOutput <channels = {channels[2]}> (c)
        }}""",
        com_microsoft_nchwc=1,
    )
    return with_weights(plain, **weights), with_weights(blocked, **{n: pack(w, block) for n, w in weights.items()})


def assert_unpacks_to(plain, blocked, channels, **options):
    unpacked = repaired(blocked, "cpu@1.32", **options)
    feeds = {"x": np.random.default_rng(2).standard_normal((1, channels, 6, 6)).astype("f")}
    assert_same(run(unpacked, feeds), run(plain, feeds))
    assert weight_shapes(unpacked) == weight_shapes(plain)
    assert not {"a", "b", "c"} & {name for node in unpacked.graph.node for name in node.output}


@pytest.mark.parametrize("block", [8, 16])
@pytest.mark.parametrize("channels", [(16, 24, 16), (16, 16, 3), (20, 16, 16), (16, 28, 16), (32, 32, 29)], ids=str)
def test_the_structure_shows_the_block_size(block, channels):
    plain, blocked = twins(block, channels)
    assert_unpacks_to(plain, blocked, channels[0])
    assert f"contradicts --block-size {24 - block}" in refusal(blocked, "cpu@1.32", block_size=24 - block)


@pytest.mark.parametrize("block", [8, 16])
def test_trained_weights_show_the_block_size(block):
    assert_unpacks_to(*twins(block, (32, 32, 16), smooth=True), 32)


@pytest.mark.parametrize("block", [8, 16])
def test_without_evidence_the_block_size_is_asked_for(block):
    plain, blocked = twins(block, (32, 32, 16))
    for target in ("portable", "cpu@1.32", "onnx"):
        assert "--block-size" in refusal(blocked, target)
    assert onnxfix.repair(blocked, target="cpu@1.32", verify=False).model == blocked
    assert_unpacks_to(plain, blocked, 32, block_size=block)


def test_an_input_with_unknown_channels():
    assert_unpacks_to(*twins(16, (20, 16, 16), declared="c"), 20)


def test_nothing_changes_unless_everything_unpacks():
    _, blocked = twins(16, (16, 24, 16))
    blocked.graph.node[2].attribute.append(onnx.helper.make_attribute("activation", "Snake"))
    assert "'Snake' is unknown" in refusal(blocked, "cpu@1.32")
    assert onnxfix.repair(blocked, target="cpu@1.32", verify=False).model == blocked

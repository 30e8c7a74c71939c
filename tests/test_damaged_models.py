"""Mutated and cut files end in a report or in one clear error: never in a traceback or a hang."""

import faulthandler
import random

import onnx
import pytest

import onnxfix
from onnxfix.errors import InternalError
from onnxfix.files import protos
from onnxfix.rewrite.planner import Planner
from tests.helpers import FIXTURES, parse, refusal

SEEDS = sorted((FIXTURES / "cases").glob("*.onnx")) + sorted((FIXTURES / "passes").glob("*/*.onnxtxt"))
NUMBERS = [0, -1, 1, 2, 3, 7, -7, 100, 2**31, 2**62, -(2**63)]
HANG_SECONDS = 120


def pristine(path):
    return onnx.load(path) if path.suffix == ".onnx" else onnx.parser.parse_model(path.read_text())


def with_damaged_bytes(model, rng):
    content = bytearray(model.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(content), 600)) * rng.choice([1, -1])
        content[at] = rng.choice([content[at] ^ 1, content[at] ^ 1 << rng.randrange(8), rng.randrange(256)])
    return bytes(content[: rng.randrange(len(content))] if rng.random() < 0.15 else content)


def with_damaged_fields(model, rng):
    """Still a protobuf message, so that the damage reaches the passes."""
    nodes = [node for scope in protos.scopes(model) for node in scope.node]
    if nodes:
        node, names = rng.choice(nodes), ["", *(name for other in nodes for name in (*other.input, *other.output))]
        for names_of in rng.sample([node.input, node.output, []], 1):
            if names_of:
                names_of[rng.randrange(len(names_of))] = rng.choice(names)
                del names_of[rng.randint(0, len(names_of) + 3) :]
        for attribute in rng.sample(list(node.attribute), min(1, len(node.attribute))):
            attribute.i = rng.choice(NUMBERS)
            attribute.ints[:] = rng.choices(NUMBERS, k=rng.choice([len(attribute.ints)] * 3 + [1]))
            if rng.random() < 0.15:
                node.attribute.remove(attribute)
    if rng.random() < 0.3:
        rng.choice(model.opset_import or [onnx.OperatorSetIdProto()]).version = rng.choice([*range(31), *NUMBERS])
    for info in model.graph.input:
        if rng.random() < 0.1:
            info.type.tensor_type.elem_type = rng.randrange(30)
        for dim in info.type.tensor_type.shape.dim:
            if rng.random() < 0.05:
                dim.dim_value = rng.choice(NUMBERS)
        if rng.random() < 0.1:
            shape = info.type.tensor_type.shape
            del shape.dim[rng.randint(0, len(shape.dim)) :]
            shape.dim.extend([onnx.TensorShapeProto.Dimension(dim_value=2)] * rng.randrange(3))
    return model.SerializeToString()


def try_one(seed, folder):
    """Whether the damaged model got as far as a result."""
    rng = random.Random(seed)
    source = folder / "damaged.onnx"
    source.write_bytes(rng.choice([with_damaged_bytes, with_damaged_fields])(pristine(rng.choice(SEEDS)), rng))
    try:
        target = rng.choice(["portable", "cuda@1.17", "onnx@13"])
        result = onnxfix.repair(source, target, verify=False, allow_lossy=True, debug=True)
        out = result.save(folder / "out.onnx")
    except onnxfix.OnnxfixError as error:
        assert not isinstance(error, InternalError)
        assert "damaged.onnx" in str(error) or "cannot" in str(error)
        return False
    assert onnx.load(out, load_external_data=False).HasField("graph")
    return True


@pytest.mark.parametrize("batch", range(4))
def test_damage_never_escapes_as_another_exception(batch, tmp_path):
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    try:
        outcomes = {try_one(seed, tmp_path) for seed in range(batch * 150, (batch + 1) * 150)}
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert outcomes == {True, False}


def test_a_crash_in_the_planner_is_not_taken_for_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(Planner, "best", lambda planner: planner.no_such_attribute)
    with pytest.raises(AttributeError, match="no_such_attribute"):
        test_damage_never_escapes_as_another_exception(0, tmp_path)


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("Hardmax<axis = 4>(x)", "has no axis 4 in an input of rank 4"),
        ("CumSum(x, nine)", "has no axis 9"),
        ("LRN<size = 0>(x)", "has 0 as its size"),
        ("com.microsoft.FusedConv<strides = [1, -1]>(x, x)", "has -1 as its strides"),
        ("com.microsoft.FusedConv<strides = [1, 1], pads = [0, 0]>(x, x)", "of different lengths"),
        ("com.microsoft.FusedConv<strides = [1]>(x, x)", "do not fit an input of rank 4"),
        ("com.microsoft.MatMulNBits<K = 3, N = 1, block_size = -16>(x, x, x)", "has -16 as its block_size"),
        ("com.microsoft.FusedGemm(x, x)", "has an input A of rank 4"),
        ("RoiAlign<sampling_ratio = 1>(x, x, nine)", "has an input rois of rank 4"),
        (f"Split<num_outputs = {2**62}>(x)", "as its num_outputs, not 1"),
        ("Cast<to = 99>(x)", "has the unknown element type 99"),
    ],
)
def test_damage_is_named(node, words):
    text = f"g (float[1, 2, 3, 3] x) => (float[a, b, c, d] y) <int64 nine = {{9}}> {{ y = {node} }}"
    opset = {"Hardmax": 9, "Split": 18}.get(node.partition("<")[0], 11)
    assert words in refusal(parse(text, opset, com_microsoft=1), "portable", debug=True)

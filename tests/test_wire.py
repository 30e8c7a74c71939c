"""The hand-written walk over protobuf's wire format, against protobuf's own parser."""

import contextlib
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import onnxfix
from onnxfix.files import protos, reading, wire, writing
from tests.helpers import parse, saved, with_weights

tensors = st.builds(
    lambda size, seed, name: numpy_helper.from_array(np.random.default_rng(seed).integers(0, 255, size, "u1"), name),
    st.sampled_from([0, 1, 127, 128, 4090, 4097, 16383, 16384, 70_000]),
    st.integers(0, 9),
    st.text(max_size=4),
)


def graphs(depth=2):
    values = st.one_of(tensors, st.integers(-5, 2**40), st.just(0.5), *([graphs(depth - 1)] if depth else []))
    nodes = values.map(lambda value: helper.make_node("Op", ["x"], ["y"], held=value))
    return st.builds(
        lambda n, t: helper.make_graph(n, "g", [], [], t), st.lists(nodes, max_size=3), st.lists(tensors, max_size=3)
    )


models = st.builds(
    lambda graph, body: onnx.ModelProto(ir_version=8, graph=graph, functions=[onnx.FunctionProto(node=body.node)]),
    graphs(),
    graphs(1),
)


def put_back(skeleton, serialized):
    model = onnx.ModelProto.FromString(skeleton)
    for tensor in protos.tensors(protos.scopes(model)):
        if entries := {entry.key: entry.value for entry in tensor.external_data}:
            tensor.raw_data = serialized[int(entries["offset"]) :][: int(entries["length"])]
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model


@given(models, models)
def test_leaving_weights_on_disk_loses_nothing(first, second):
    serialized = (
        first.SerializeToString() + second.SerializeToString()
    )  # protobuf merges messages that follow each other
    skeleton = reading.without_weights(serialized)
    assert put_back(skeleton, serialized) == onnx.ModelProto.FromString(serialized)
    left = protos.tensors(protos.scopes(onnx.ModelProto.FromString(skeleton)))
    assert all(len(tensor.raw_data) <= reading.LEFT_ON_DISK_BYTES for tensor in left)


@given(models)
def test_splicing_weights_in_gives_protobufs_own_bytes(model):
    expected, marker, held = model.SerializeToString(), b"\xfe" * 16, []
    for tensor in protos.tensors(protos.scopes(model)):
        held.append(ir.Tensor(np.frombuffer(tensor.raw_data, "u1")))
        tensor.raw_data = marker + (len(held) - 1).to_bytes(8)
    pieces = writing.with_weights(model.SerializeToString(), marker, held)
    assert b"".join(piece if isinstance(piece, bytes) else piece.tobytes() for piece in pieces) == expected


@settings(max_examples=300)
@given(models, st.data())
def test_damage_is_refused_or_read_as_protobuf_reads_it(model, data):
    damaged = bytearray(model.SerializeToString())
    damaged[data.draw(st.integers(0, min(80, len(damaged) - 1)))] = data.draw(st.integers(0, 255))
    damaged = bytes(damaged[: data.draw(st.sampled_from([len(damaged), len(damaged) // 2 + 1]))])
    ours = theirs = None
    with contextlib.suppress(wire.WireError, DecodeError):
        ours = put_back(reading.without_weights(damaged), damaged)
    with contextlib.suppress(DecodeError):
        theirs = onnx.ModelProto.FromString(damaged)
    assert ours in (None, theirs)


def test_memory_follows_the_graph_not_the_weights(tmp_path):
    model = with_weights(
        parse("g (float[4096] x) => (float[4096] y) { y = MatMul(x, w) }", 13, 11), w=np.ones((4096, 4096), "f4")
    )
    source = saved(model, tmp_path / "in.onnx")
    onnxfix.check(source)  # imports and tables
    tracemalloc.start()
    out = onnxfix.repair(source, verify=False).save(tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.stat().st_size / 4
    assert onnx.load(out).graph.initializer == model.graph.initializer


START, END = b"\xa3\x06", b"\xa4\x06"  # of a group with the number 100


def test_groups_are_skipped_as_protobuf_skips_them():
    looks_like_weights = b"".join(wire.delimited(wire.RAW_DATA, [bytes(5000)]))
    group = START + START + END + looks_like_weights + END
    tensor = numpy_helper.from_array(np.arange(2000), "w").SerializeToString() + group
    serialized = group + b"".join(wire.delimited(7, [group, *wire.delimited(5, [tensor])]))
    skeleton = reading.without_weights(serialized)
    assert not onnx.ModelProto.FromString(skeleton).graph.initializer[0].raw_data
    assert put_back(skeleton, serialized) == onnx.ModelProto.FromString(serialized)


@pytest.mark.parametrize("broken", [START, END, START + b"\xac\x06", START * 200 + END * 200], ids=range(4))
def test_groups_are_refused_as_protobuf_refuses_them(broken):
    with pytest.raises(DecodeError):
        onnx.ModelProto.FromString(broken)
    with pytest.raises(wire.WireError):
        reading.without_weights(broken)

"""Finds the tensors in a serialized model without parsing it, so that their bytes never have to be in memory."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

Buffer = bytes | mmap.mmap
Piece = bytes | ir.TensorProtocol  # a tensor stands for its raw bytes

RAW_DATA = 9
DEEPEST = 100  # protobuf's own limit on nested messages
_VARINT, _FIXED64, _LENGTH_DELIMITED, _START_GROUP, _END_GROUP, _FIXED32 = range(6)

# The fields of onnx.proto that lead from a model to its dense tensors.
_ROUTES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}


class WireError(ValueError):
    """The bytes are not a protobuf message."""


class Truncated(WireError):
    """A field claims more bytes than there are."""


class Field(NamedTuple):
    number: int
    start: int
    payload: int | None  # where the content begins, if the field is length-delimited
    end: int


def fields(buffer: Buffer, start: int, end: int) -> Iterator[Field]:
    """The fields of a message. A protobuf group, which ONNX does not use, counts as one field with its contents."""
    position, groups = start, list[int]()
    while position < end or groups:
        tag, position = _read_varint(buffer, position, end)
        kind, payload = tag & 7, None
        if kind == _VARINT:
            _, position = _read_varint(buffer, position, end)
        elif kind == _LENGTH_DELIMITED:
            length, payload = _read_varint(buffer, position, end)
            position = payload + length
        elif kind in (_FIXED64, _FIXED32):
            position += 8 if kind == _FIXED64 else 4
        elif kind == _START_GROUP and len(groups) < DEEPEST:
            groups.append(tag >> 3)
        elif kind == _END_GROUP and groups[-1:] == [tag >> 3]:
            groups.pop()
        else:
            raise WireError(f"unexpected wire type in the field at byte {start}")
        if position > end:
            raise Truncated(f"{position - end:,} more bytes were expected")
        if not groups:
            yield Field(tag >> 3, start, payload, position)
            start = position


def edit_tensors(
    buffer: Buffer, may_hold: Callable[[int, int], bool], edit: Callable[[int, int], list[Piece]]
) -> list[Piece]:
    """The model with tensors replaced by `edit(start, end)`. Messages that fail `may_hold(start, end)` are copied."""

    def message(kind: str, start: int, end: int, depth: int) -> list[Piece]:
        if kind == "tensor":
            return edit(start, end)
        if depth > DEEPEST:
            raise WireError(f"messages are nested more than {DEEPEST} deep")
        pieces: list[Piece] = []
        for field in fields(buffer, start, end):
            if field.number in _ROUTES[kind] and field.payload is not None and may_hold(field.payload, field.end):
                inner = message(_ROUTES[kind][field.number], field.payload, field.end, depth + 1)
                pieces += [buffer[start : field.start], *delimited(field.number, inner)]
                start = field.end
        return [*pieces, buffer[start:end]]

    return message("model", 0, len(buffer), 0)


def delimited(number: int, pieces: Sequence[Piece]) -> list[Piece]:
    return [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(size(pieces)), *pieces]


def size(pieces: Sequence[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def _read_varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise Truncated("it ends inside a number")
        byte = buffer[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise WireError(f"overlong number at byte {position}")


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])

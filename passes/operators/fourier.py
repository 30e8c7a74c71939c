"""Fourier transforms of a fixed length, as a product with a constant matrix."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, need_constant, need_dim, options
from onnxfix.graph.terms import Term, check_axis, count_to, operands
from onnxfix.graph.values import Array
from onnxfix.rewrite import Unsupported, rewrites

_LARGEST_MATRIX = 4096 * 4098  # entries: a one-sided transform of 4096 samples, or 64 MiB in float32


@rewrites("DFT", opset=20)
def dft_by_matmul(op: Builder, node: ir.Node) -> ir.Value:
    """Write a DFT of fixed length as a MatMul with its sines and cosines.

    The work grows with the square of the length, so this stops at 4096 real or 2048 complex samples.
    """
    x, dft_length, given_axis = operands(op, node, 3)
    given = options(node, inverse=0, onesided=0)
    axis = check_axis(-2 if given_axis is None else need_constant(given_axis.value, "axis").item(), x.rank)
    to_real = given.inverse and given.onesided
    if dft_length is None:
        samples = need_dim(x.value, axis)
        length = 2 * (samples - 1) if to_real else samples
    else:
        length = need_constant(dft_length.value, "length").item()
    order = [*(other for other in range(x.rank - 1) if other != axis), axis, x.rank - 1]
    signal = _padded_or_cropped(x.widened(), axis, length // 2 + 1 if to_real else length)
    y = _transform(
        _transposed(signal, order), length, need_dim(x.value, -1), inverse=given.inverse, onesided=given.onesided
    )
    return _transposed(y, np.argsort(order).tolist()).to(x.dtype).value


@rewrites("STFT", opset=18)
def stft_by_matmul(op: Builder, node: ir.Node) -> ir.Value:
    """Write an STFT of fixed frame length as a Gather of the frames and a MatMul with sines and cosines.

    The work grows with the square of the frame length, so this stops at 4096 real or 2048 complex samples.
    """
    x, step, window, frame_length = operands(op, node, 4)
    if window is not None and (frame_length is None or isinstance(window.size(0), int)):
        length = need_dim(window.value, 0, "window")
    elif frame_length is not None:
        length = need_constant(frame_length.value, "frame length").item()
    else:
        length = need_dim(x.value, 1)
    hop = step.element(0)
    signal: Term = x.widened().Unsqueeze([2]) if x.rank == 2 else x.widened()
    starts = count_to(op, (x.size(1) - length) // hop + 1) * hop
    frames = signal.Gather(starts.Unsqueeze([1]) + count_to(op, length), axis=1)
    if window is not None:
        frames = frames * window.widened().Unsqueeze([1])
    parts = need_dim(signal.value, 2)
    spectra = _transform(frames, length, parts, inverse=False, onesided=options(node, onesided=1).onesided)
    return spectra.to(x.dtype).value


def _transposed(x: Term, order: list[int]) -> Term:
    return x if order == sorted(order) else x.Transpose(perm=order)


def _padded_or_cropped(x: Term, axis: int, count: int) -> Term:
    """Crop the axis, or pad it with zeros, to `count` elements."""
    missing = count - x.size(axis)
    return x if missing == 0 else x.Pad([missing if i == x.rank + axis else 0 for i in range(2 * x.rank)])


def _transform(x: Term, length: int, parts: int, *, inverse: bool, onesided: bool) -> Term:
    """Transform the second-last axis. The last axis has size `parts`: 1 for real numbers, and 2 for complex ones."""
    if parts not in (1, 2) or (onesided and parts != 1 + inverse):
        raise Unsupported("its last axis does not fit the kind of transform")
    matrix = _matrix(length, parts, inverse=inverse, onesided=onesided)
    kept = [0] * (x.rank - 2)
    samples, _, bins, output_parts = matrix.shape
    product = x.Reshape([*kept, samples * parts]).MatMul(x.like(matrix.reshape(samples * parts, -1)))
    return product.Reshape([*kept, bins, output_parts])


def _matrix(length: int, parts: int, *, inverse: bool, onesided: bool) -> Array:
    """The transform's matrix, indexed by `[sample, real or imaginary part, bin, real or imaginary part]`."""
    half, to_real = length // 2 + 1, inverse and onesided
    samples, bins = half if to_real else length, half if onesided and not inverse else length
    output_parts = 1 if to_real else 2
    if not 0 < samples * parts * bins * output_parts <= _LARGEST_MATRIX:
        raise Unsupported(f"a transform of length {length} would need too large a matrix")
    angles = (2 if inverse else -2) * np.pi * np.arange(length) / length
    rotations = np.stack([np.cos(angles), np.sin(angles), -np.sin(angles), np.cos(angles)], axis=1).reshape(-1, 2, 2)
    rotations = rotations[:, :parts, :output_parts] / (length if inverse else 1)
    matrix: Array = rotations[np.outer(np.arange(samples), np.arange(bins)) % length].transpose(0, 2, 1, 3)
    if to_real:  # these bins also stand for their conjugates, which a one-sided input leaves out
        matrix[1 : (length + 1) // 2] *= 2
    return matrix

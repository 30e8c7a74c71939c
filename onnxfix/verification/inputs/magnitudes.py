"""How large an input's real values may be, where the graph suggests that they lie far from 1."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxfix.graph import consumers, stored_tensor
from onnxfix.graph.chains import reachable, readers
from onnxfix.graph.fills import MOVES

AUDIO = 3000  # the root mean square of loud speech in 16-bit samples
PIXELS = 100  # about that of an image in bytes
POSITIONS = 1000  # the last timestep of a diffusion model, and a position in a text of a few pages
IF_SMALLER = (
    "one generated input was as large as 16-bit audio, raw pixels or late positions, "
    "so if yours are smaller, pass --inputs real.npz"
)

_ENERGIES = frozenset("DFT Pow ReduceL2 ReduceSumSquare STFT".split())
# Their results grow with their inputs, without bound.
_GROWING = MOVES.union(
    _ENERGIES,
    """Abs Add AveragePool Cast Clip Concat Conv Div Einsum FusedMatMul Gemm LeakyRelu MatMul Max MaxPool Mul Neg Pad
    ReduceMean ReduceSum Relu Sqrt Sub Sum""".split(),
)


def magnitude_of(value: ir.Value) -> int:
    """0 if nothing suggests one."""
    if not isinstance(value.type, ir.TensorType):
        return 0
    nodes = _growing_from(consumers(value))
    if value.type.dtype.is_integer():
        return POSITIONS if _are_read_by(nodes, "Cos", "Sin") else 0
    if _are_read_by(_growing_from(filter(_is_energy, nodes)), "Log", "Log1p"):
        return AUDIO
    return PIXELS if any(node.op_type == "ReduceSum" for node in nodes) and not any(map(_is_energy, nodes)) else 0


def _growing_from(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    """These nodes and those behind them, up to the first that bounds or normalizes its input."""
    found = set[ir.Node]()
    for node in filter(_grows, nodes):
        if node not in found:
            found |= {node, *filter(_grows, reachable(node, readers, _grows))}
    return found


def _grows(node: ir.Node) -> bool:
    return node.op_type in _GROWING and not (node.op_type == "Div" and stored_tensor(node.inputs[-1]) is None)


def _is_energy(node: ir.Node) -> bool:
    return node.op_type in _ENERGIES or (node.op_type == "Mul" and len(set(node.inputs)) == 1)


def _are_read_by(nodes: Iterable[ir.Node], *op_types: str) -> bool:
    return any(reader.op_type in op_types for node in nodes for reader in readers(node))

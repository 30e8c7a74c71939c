"""Whether a ReduceMean is a step of a normalization that is spelled out."""

import onnx_ir as ir

from onnxfix.graph import op_name
from onnxfix.graph.chains import Chain, producers, readers

_ROOT_MEAN_SQUARE = Chain("Pow [ReduceMean] Add Sqrt Div")


def is_in_layer_norm(mean: ir.Node) -> bool:
    """ONNX Runtime fuses that into a kernel which adds in float32."""

    def centres(sub: ir.Node) -> bool:
        return op_name(sub) == "Sub" and "Pow" in map(op_name, readers(sub))

    squared = (source for square in producers(mean) if op_name(square) == "Pow" for source in producers(square))
    return op_name(mean) == "ReduceMean" and any(map(centres, (*readers(mean), *squared)))


def is_in_rms_norm(mean: ir.Node) -> bool:
    return any(_ROOT_MEAN_SQUARE.matches(mean))

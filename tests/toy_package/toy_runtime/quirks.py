from onnxfix.graph.limits import Limit
from onnxfix.legality import Effect
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import ADAPTER_LIMIT
from onnxfix.legality.quirk import Quirk
from toy_runtime import NPU, WIDEST_CONCAT

QUIRKS = [
    Quirk(
        "Concat",
        f"Toy joins at most {WIDEST_CONCAT} tensors",
        Effect.FAILS,
        NPU.releases(last="4"),
        lambda node: len(node.inputs) > WIDEST_CONCAT,
        "TOY-3: too many operands",
        ADAPTER_LIMIT,
        example=Example(13, "(float[2] x) => (y) { y = Concat<axis = 0>(x, x, x, x) }"),
        limit=(Limit.OPERANDS, WIDEST_CONCAT),
    )
]

"""Parses ONNX Runtime's log to find which provider each node of a session was assigned to."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.graph import all_nodes
from onnxfix.graph.nodes import ASK_FOR_SIZES
from onnxfix.legality.data_flow import is_data
from onnxfix.legality.folding import is_known_at_load
from onnxfix.runtimes.runner import WHOLE_MODEL

_HOST = "CPUExecutionProvider"
_FUSED_FROM_GATHERS = ("Split", "Squeeze")  # after placement, so the log does not list them as chosen
_NEVER_SHAPE_ARITHMETIC = re.compile("Attention|Conv|Gemm|MatMul|Normalization|Pool|Resize|Softmax")

Placed = tuple[str, str]  # a node's operator and name


@dataclass(frozen=True)
class LoggedPlacement:
    """The nodes that a session put on the CPU. The log identifies nodes by name, so names should be unique."""

    refused: tuple[Placed, ...] = ()  # on the CPU: they have no kernel, or clearly are not shape arithmetic
    chosen: tuple[Placed, ...] = ()  # on the CPU, since ONNX Runtime takes them for shape arithmetic
    copies: int = 0
    read_backs: tuple[Placed, ...] = ()  # the copies to the host, each with the name of its value
    on_device: int = 0  # nodes. Each partition of a provider that compiles is one.

    @property
    def stranded(self) -> dict[str, int]:
        return dict(Counter(op for op, _ in self.refused))

    def on_host(self, graph: ir.Graph) -> list[Placed]:
        if any(op == WHOLE_MODEL for op, _ in self.refused):
            return [(node.op_type, node.name or "") for node in all_nodes(graph) if node.op_type != "Constant"]
        return [*self.refused, *self.chosen]

    def working_on_data(self, graph: ir.Graph) -> Iterator[Placed]:
        """The nodes on the CPU that read the model's data. One that the optimizer made is taken to do so."""
        nodes = {node.name: node for node in all_nodes(graph)}
        for op, name in self.on_host(graph):
            read = nodes[name].inputs if name in nodes else () if (op, name) in self.chosen else None
            is_idle = op in (*ASK_FOR_SIZES, "Identity", "MemcpyFromHost", "MemcpyToHost")
            if not is_idle and (read is None or any(is_data(value) and not is_known_at_load(value) for value in read)):
                yield op, name


def read_placement(log: Sequence[str]) -> LoggedPlacement:
    text = "\n".join(log)
    preferred = set(re.findall(r"Force fallback to CPU execution for node:? (.*?) because", text))
    no_kernel = re.findall(r"kernel not found in registries for Op type: (\w+) node name: ?([^\n\x1b]*)", text)
    placed: list[tuple[str | None, Placed]] = []
    provider = None
    for line in (line for line in log if "VerifyEachNodeIsAssignedToAnEp" in line):
        if whole := re.search(rf"All nodes placed on \[{_HOST}\]\. Number of nodes: (\d+)", line):
            return LoggedPlacement(tuple(dict.fromkeys(no_kernel)) or ((WHOLE_MODEL, ""),) * int(whole[1]))
        if heading := re.search(r"Node\(s\) placed on \[(\w+)\]", line):
            provider = heading[1]
        elif provider and (node := re.search(r"\]\s+(\w+) \((.*)\)", line)):
            placed.append((provider, (node[1], node[2])))

    def is_chosen(node: Placed) -> bool:
        if node in no_kernel or _NEVER_SHAPE_ARITHMETIC.search(node[0]):
            return False
        return node[1] in preferred or node[0] in _FUSED_FROM_GATHERS

    on_host = [node for provider, node in placed if provider == _HOST]
    # 1.16 does not log the copies as it adds them.
    copies = max(text.count("Add Memcpy"), sum(op.startswith("Memcpy") for _, (op, _) in placed))
    refused, chosen = tuple(n for n in on_host if not is_chosen(n)), tuple(filter(is_chosen, on_host))
    read_backs = re.findall(r"Add (MemcpyToHost) \w+ (.*) for \w+ExecutionProvider", text)
    whole = re.search(r"All nodes placed on \[\w+\]\. Number of nodes: (\d+)", text)
    on_device = int(whole[1]) if whole else len(placed) - len(on_host)
    return LoggedPlacement(refused, chosen, copies, tuple(read_backs), on_device)

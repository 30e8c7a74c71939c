"""A generated graph. Every tensor's value is known, so any subset of its nodes is a case too."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass(frozen=True)
class Case:
    opset: int
    nodes: tuple[onnx.NodeProto, ...]
    values: dict[str, np.ndarray]
    constants: frozenset[str]
    dynamic: frozenset[int]  # the sizes that inputs declare by a name
    exposed: frozenset[str]  # outputs, although a node reads them
    is_annotated: bool  # with the shapes that onnx infers

    @cached_property
    def model(self) -> onnx.ModelProto:
        imports = [helper.make_opsetid("", self.opset)]
        weights = [numpy_helper.from_array(self.values[name], name) for name in self._given if name in self.constants]
        inputs = [
            declared(name, array, [f"n{size}" if size in self.dynamic else size for size in array.shape])
            for name, array in self.feed.items()
        ]
        outputs = [declared(name, self.values[name], [None] * self.values[name].ndim) for name in self._results]
        graph = helper.make_graph(self.nodes, "generated", inputs, outputs, weights)
        ir_version = max(4, helper.find_min_ir_version_for(imports))
        model = helper.make_model(graph, opset_imports=imports, ir_version=ir_version)
        return onnx.shape_inference.infer_shapes(model) if self.is_annotated else model

    @property
    def feed(self) -> dict[str, np.ndarray]:
        return {name: self.values[name] for name in self._given if name not in self.constants}

    @property
    def expected(self) -> list[np.ndarray]:
        return [self.values[name] for name in self._results]

    def without(self, position: int) -> "Case":
        """What the node computed becomes an input."""
        return replace(self, nodes=self.nodes[:position] + self.nodes[position + 1 :])

    @cached_property
    def _read(self) -> list[str]:
        return list(dict.fromkeys(name for node in self.nodes for name in reads(node) if name in self.values))

    @cached_property
    def _made(self) -> list[str]:
        return [name for node in self.nodes for name in node.output]

    @property
    def _given(self) -> list[str]:
        return [name for name in self._read if name not in self._made]

    @property
    def _results(self) -> list[str]:
        return [name for name in self._made if name not in self._read or name in self.exposed]


def reads(node):
    """The names that a node and its subgraphs read."""
    return [*node.input, *(name for found in node.attribute for inner in found.g.node for name in reads(inner))]


def declared(name, array, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)

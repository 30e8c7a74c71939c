"""Applies one pass to one node, whether or not a target asks for it, and runs each form that the pass offers."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from onnxfix.errors import Unsupported
from onnxfix.graph import Builder, Editor
from onnxfix.graph.inference import infer_graph
from onnxfix.passes import built_in
from tests.helpers import assert_same, run

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


class Fixed:
    """An operand that is an initializer."""

    def __init__(self, elements, dtype=None):
        self.array = np.asarray(elements, dtype)


class Node:
    """A model of one node. Its array operands are inputs, whose sizes are dynamic on the axes that `dynamic` names."""

    def __init__(self, op_type, *operands, opset=22, outputs=1, dynamic=(), **attributes):
        names = ["" if operand is None else f"in{position}" for position, operand in enumerate(operands)]
        given = {name: operand for name, operand in zip(names, operands, strict=True) if name}
        while not names[-1]:
            names.pop()
        self.feeds = {name: np.asarray(array) for name, array in given.items() if not isinstance(array, Fixed)}
        weights = [onnx.numpy_helper.from_array(w.array, name) for name, w in given.items() if isinstance(w, Fixed)]
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(array.dtype),
                [f"{name}_{axis}" if axis in dynamic else size for axis, size in enumerate(array.shape)],
            )
            for name, array in self.feeds.items()
        ]
        results = [f"out{position}" for position in range(outputs)]
        node = helper.make_node(op_type, names, results, **attributes)
        graph = helper.make_graph([node], "g", inputs, map(helper.make_empty_tensor_value_info, results), weights)
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)

    def in_ort(self):
        return run(self.model, self.feeds)

    def forms(self, name):
        """The model after each alternative of the pass."""
        (rewrite,) = (found for found in built_in().passes if found.name == name)
        for count in itertools.count():
            model = ir.serde.deserialize_model(self.model)
            (node,) = model.graph
            node.version = model.opset_imports[""]
            infer_graph(model.graph)
            op = Builder(rewrite.opset or node.version)
            offered = rewrite.rewrite(op, node)
            drafts = (op.draft(node, one) for one in (offered if hasattr(offered, "__next__") else [offered]))
            try:
                draft = next(itertools.islice(drafts, count, None), None)
            except Unsupported:
                if not count:
                    raise
                return
            if draft is None:
                return
            Editor(model).replace(node, draft)
            model.opset_imports[""] = op.opset
            yield ir.serde.serialize_model(model)

    def after(self, name):
        """The outputs of each form, with the optimizers on, since they could undo a rewrite."""
        results = [run(model, self.feeds, optimize=True) for model in self.forms(name)]
        assert results
        return results

    def check(self, name, *expected, tolerance=1e-5):
        """Without `expected`, ONNX Runtime's own kernel says what is right."""
        want = list(expected) or self.in_ort()
        for got in self.after(name):
            assert_same(got, want, tolerance)

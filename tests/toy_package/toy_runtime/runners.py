import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from onnxfix.runtimes import Placement, RunFailure, Runner, Version
from toy_runtime import KERNELS, WIDEST_CONCAT


class Softsign(OpRun):
    """A fault that no quirk lists."""

    def _run(self, x):
        return (np.abs(x) / (1 + np.abs(x)),)


class HostRunner(Runner):
    kernels = ()

    def run(self, model, feeds):
        session = ReferenceEvaluator(str(model), new_ops=list(self.kernels))
        return [session.run(None, dict(feed)) for feed in feeds]


class NpuRunner(HostRunner):
    kernels = (Softsign,)

    def run(self, model, feeds):
        joins = (node for node in onnx.load(model).graph.node if node.op_type == "Concat")
        if self._is_old and any(len(node.input) > WIDEST_CONCAT for node in joins):
            raise RunFailure("TOY-3: too many operands")
        return super().run(model, feeds)

    def place(self, model, graph):
        taken = KERNELS | {"Constant"} | (set() if self._is_old else {"Tanh"})
        return Placement([(node.op_type, node.name) for node in graph if node.op_type not in taken])

    @property
    def _is_old(self):
        return Version.parse(self.version) < Version(5)

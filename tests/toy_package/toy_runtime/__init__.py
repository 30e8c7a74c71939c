"""A runtime that is not ONNX Runtime: an accelerator in two versions, and the host that it falls back on."""

from onnxfix.legality.kinds import Kind
from onnxfix.runtimes import Message, Runtime, Trait, Version

KERNELS = {"Add", "Concat", "Div", "Exp", "Mul", "Neg", "Sigmoid", "Softsign", "Abs"}
WIDEST_CONCAT = 3  # in version 4


class Host(Runtime):
    name, title = "toy-host", "Toy's host"
    example, meaning = "toy-host@5", "It runs every standard operator."
    product = "Toy"
    versions = (Version(4), Version(5))

    def has_kernel(self, signature, version):
        return True

    def quirks(self):
        return ()

    def start(self, pool, version):
        from toy_runtime.runners import HostRunner

        return HostRunner(self, version or "5.0")


HOST = Host()


class Npu(Runtime):
    name, title = "toy", "Toy"
    example, meaning = "toy@5", "Every node is on Toy's accelerator."
    versions = HOST.versions
    fallback = HOST

    def has_kernel(self, signature, version):
        return signature.op in KERNELS or (signature.op == "Tanh" and version >= Version(5))

    def start(self, pool, version):
        from toy_runtime.runners import NpuRunner

        return NpuRunner(self, version or "5.0", "toy accelerator")

    def messages(self):
        return [Message("toy-licence", [r"TOY-17\b"], Kind("Toy's licence has run out.", None))]


NPU = Npu()


class Half(Host):
    name, title = "toy-half", "Toy's float16 unit"
    example, meaning = "toy-half", "It runs every standard operator, in float16 whatever the type."

    def traits(self, version):
        return [Trait.ROUNDS_FLOAT32]

    def start(self, pool, version):
        return None


HALF = Half()

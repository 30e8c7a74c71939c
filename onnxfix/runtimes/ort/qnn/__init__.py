"""Qualcomm's NPU, through ONNX Runtime's QNN provider."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from onnxfix.runtimes import Message, Trait, Version
from onnxfix.runtimes.packaged import PackagedRuntime

if TYPE_CHECKING:
    from onnxfix.legality.quirk import Quirk
    from onnxfix.runtimes import Runner
    from onnxfix.runtimes.pool import Pool


class Qnn(PackagedRuntime):
    name, title = "qnn", "QNN"
    example = "qnn"
    meaning = "Every node is on Qualcomm's NPU, in one partition, and it is right at float16's tolerance."
    distributions = ("onnxruntime-qnn",)
    known = {"2.7.0": ["onnxruntime==1.32.0", "numpy"]}  # noqa: RUF012
    terms = "about 110 MB, with libraries under Qualcomm's own licence, which is not open source"
    error_label = "ORT says"
    has_fallback = True
    approximates = ("Gelu",)  # in the emulation it is off by up to 0.0015 below -1, where its values are far smaller

    def traits(self, version: Version) -> Collection[Trait]:
        return [*super().traits(version), Trait.COMPUTES_IN_FLOAT16, Trait.ROUNDS_FLOAT32, Trait.FUSES_QUANTIZERS]

    def quirks(self) -> "Iterable[Quirk]":
        """A saved copy is placed like any node, so no probe shows it."""
        from onnxfix.runtimes.ort.quirks import memcpy

        return [replace(quirk, on=self.releases()) for quirk in memcpy.QUIRKS]

    def start(self, pool: "Pool", version: str | None) -> "Runner":
        from onnxfix.runtimes.ort.qnn import npu

        return npu.start(self, pool, self.environment(pool, version))

    def messages(self) -> Sequence[Message]:
        from onnxfix.runtimes.ort.qnn.messages import MESSAGES

        return MESSAGES


RUNTIME = Qnn()

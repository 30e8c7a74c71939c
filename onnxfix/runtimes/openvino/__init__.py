"""OpenVINO's CPU plugin. Its ONNX front end, which decides most of what loads, is the same for every device."""

from collections.abc import Collection, Sequence

from onnxfix.runtimes import Message, Trait, Version
from onnxfix.runtimes.packaged import PackagedRuntime


class OpenVino(PackagedRuntime):
    name, title = "openvino", "OpenVINO"
    example = "openvino, openvino@2024.6"
    meaning = "The model compiles for OpenVINO's CPU plugin, and is right."
    distributions = ("openvino",)
    known = {"2024.6.0": ["numpy<2.2", "packaging"], "2026.5.1": ["numpy"]}  # noqa: RUF012
    terms = "about 60 MB"
    with_dependencies = False  # one of them is a telemetry client

    def traits(self, version: Version) -> Collection[Trait]:
        return [*super().traits(version), Trait.MISTAKES_EMPTY_CONSTANTS]

    def messages(self) -> Sequence[Message]:
        from onnxfix.runtimes.openvino.messages import MESSAGES

        return MESSAGES


RUNTIME = OpenVino()

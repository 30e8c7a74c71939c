"""OpenCV's DNN module. OpenCV 4 and 5 have different engines."""

from collections.abc import Collection, Sequence

from onnxfix.runtimes import Message, Trait, Version
from onnxfix.runtimes.packaged import PackagedRuntime


class OpenCv(PackagedRuntime):
    name, title = "opencv", "OpenCV"
    example = "opencv, opencv@4.14, opencv@4.6"
    meaning = "OpenCV's DNN module reads the model, and is right."
    distributions = (
        "opencv-python-headless",
        "opencv-python",
        "opencv-contrib-python",
        "opencv-contrib-python-headless",
    )
    known = {"4.6.0.66": ["numpy<2"], "4.14.0.94": ["numpy"], "5.1.0.95": ["numpy"]}  # noqa: RUF012
    terms = "about 70 MB"
    returns_mats = True

    def traits(self, version: Version) -> Collection[Trait]:
        return [*super().traits(version), *[Trait.CONSTANTS_BECOME_LAYERS] * (version.major == 4)]

    def messages(self) -> Sequence[Message]:
        from onnxfix.runtimes.opencv.messages import MESSAGES

        return MESSAGES


RUNTIME = OpenCv()

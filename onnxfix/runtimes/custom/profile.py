"""`--target FILE.json`: a runtime that is known only by the profile that `onnxfix learn` wrote."""

from pathlib import Path

from onnxfix.runtimes.probed import UsersRuntime
from onnxfix.runtimes.runtime import Choice


class Profiled(UsersRuntime):
    name, title = "profile", "the profile's runtime"
    example = "jetson.json"
    meaning = "The runtime that `onnxfix learn` wrote this profile for, judged by the profile alone."
    basis = "the profile"
    has_fallback = True  # it may have

    def claim(self, target: str) -> Choice | None:
        return Choice(self.versions, profile=Path(target).expanduser()) if target.lower().endswith(".json") else None


RUNTIME = Profiled()

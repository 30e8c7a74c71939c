"""A profile: what `onnxfix learn` found that a runtime takes, as a file. `profile.schema.json` is its format."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxfix.errors import OnnxfixError
from onnxfix.legality.knowledge import WORKS, Answer, Header, Knowledge
from onnxfix.legality.problems import Effect
from onnxfix.runtimes import Release

if TYPE_CHECKING:
    import onnx_ir as ir

FORMAT_VERSION = 1
RULES = {"refuses": Effect.FAILS, "wrong": Effect.WRONG, "strands": Effect.STRANDED}
SCHEMA = Path(__file__).with_name("profile.schema.json")


class Profile(Knowledge):
    """An operator or a type that the profile does not list counts as refused."""

    def __init__(self, load: Callable[[], Mapping[str, Any]], release: Release) -> None:
        self._load, self.release = load, release

    @cached_property
    def _content(self) -> Mapping[str, Any]:
        return self._load()

    @property
    def name(self) -> str:
        return str(self._content["runtime"])

    @classmethod
    def read(cls, path: Path, release: Release) -> "Profile":
        import jsonschema

        try:
            content = json.loads(path.read_bytes())
            version = content.get("format_version") if isinstance(content, dict) else None
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise OnnxfixError(f"{path} has the format {version}, which needs a newer onnxfix")
            jsonschema.validate(content, json.loads(SCHEMA.read_bytes()))
        except OSError as error:
            raise OnnxfixError(f"cannot read the profile {path}: {error.strerror}") from error
        except ValueError as error:
            raise OnnxfixError(f"{path} is not a profile, since it is not JSON: {error}") from error
        except jsonschema.ValidationError as error:
            cause = f"{error.json_path}: {error.message[:200]}"
            raise OnnxfixError(f"{path} is not a profile that `onnxfix learn` wrote: {cause}") from error
        return cls(lambda: content, release)

    @staticmethod
    @cache
    def shipped(path: Path, release: Release) -> "Profile":
        return Profile(lambda: json.loads(path.read_bytes()), release)

    @property
    def header(self) -> Header:
        oldest, newest = self._content["opsets"]
        return Header(oldest, newest, self._content["newest_ir"])

    @property
    def notes(self) -> list[str]:
        unfinished = f"The profile of {self.name} is unfinished, so the operators that it lacks count as refused."
        return [] if self._content["complete"] else [unfinished]

    def has(self, feature: str) -> bool:
        return feature not in self._content["lacks"]

    def answer(self, node: "ir.Node", opset: int) -> Answer:
        from onnxfix.legality import forms

        entry = self._content["operators"].get(forms.operator_of(node, opset))
        if entry is None:
            return Answer(Effect.FAILS)
        types = entry.get("types")
        if types is not None and any(
            name not in types.get(key, "").split() for key, name in forms.types_of(node, opset)
        ):
            return Answer(Effect.STRANDED if self._content["falls_back"] else Effect.FAILS)
        traits = forms.traits_of(node, opset) if RULES.keys() & entry.keys() else frozenset()
        rules = ((effect, rule) for key, effect in RULES.items() for rule in entry.get(key, ()))
        return next((Answer(effect, cause=rule) for effect, rule in rules if traits.issuperset(rule.split())), WORKS)

    def __repr__(self) -> str:
        return f"Profile({hashlib.sha256(json.dumps(self._content).encode()).hexdigest()})"


class SilentFaults(Knowledge):
    """The part of a profile that a trial may not show: the model's own nodes that are wrong for some values.

    It serves where the runtime is at hand. Whatever that refuses, it says itself, and more exactly than a profile.
    """

    def __init__(self, profile: Knowledge) -> None:
        self._profile, self.release = profile, profile.release

    @property
    def name(self) -> str:
        return self._profile.name

    @property
    def header(self) -> Header:
        return Header(1, 10**6, 10**6)

    def has(self, feature: str) -> bool:
        return True

    def answer(self, node: "ir.Node", opset: int) -> Answer:
        from onnxfix.graph import origin

        found = WORKS if node.graph is None or origin(node) else self._profile.answer(node, opset)
        # A fault that only the operands' ranks and types set off shows in any trial.
        is_by_attribute = not found.cause or re.search(r"(^| )[a-z_]+[=<>]", found.cause)
        return found if found.effect == Effect.WRONG and is_by_attribute else WORKS


def as_text(content: Mapping[str, Any]) -> str:
    """JSON with one line for each operator, so that a diff of two profiles shows what changed."""
    head = [f" {json.dumps(key)}: {json.dumps(value)}," for key, value in content.items() if key != "operators"]
    operators = (f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in content["operators"].items())
    return "\n".join(["{", *head, ' "operators": {', ",\n".join(operators), " }", "}", ""])

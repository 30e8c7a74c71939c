"""What the core knows about a runtime: what is legal in it, and how to get a `Runner` for it.

Listing the targets imports every runtime, so a runtime's module imports onnx only inside its methods.
"""

import abc
import enum
import importlib.util
import pkgutil
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from onnxfix.errors import OnnxfixError
from onnxfix.runtimes.traits import Trait
from onnxfix.runtimes.versions import NEWEST, UNVERSIONED, Release, Version
from onnxfix.signatures import Schema, Signature

if TYPE_CHECKING:
    import onnx_ir as ir

    from onnxfix.legality.check import Located
    from onnxfix.legality.kinds import Kind
    from onnxfix.legality.placement import Layout
    from onnxfix.legality.quirk import Quirk
    from onnxfix.runtimes.pool import Pool
    from onnxfix.runtimes.runner import Runner, Verb

_NUMBERS = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9})*")


class Choice(NamedTuple):
    """What the name of a target asks of a runtime."""

    versions: tuple[Version, ...]
    to_try: tuple[str, ...] = ()  # exact versions: the oldest, and the newest if it is a range
    max_opset: int | None = None
    notes: tuple[str, ...] = ()
    profile: Path | None = None  # the user's own


class Refusal(NamedTuple):
    kind: str
    message: str
    error: str = ""  # what the runtime itself says


class Message(NamedTuple):
    """An error message that `onnxfix explain` should know."""

    name: str  # the kind of problem that the message proves, unless `meaning` is given
    signs: Sequence[str]  # regular expressions, of which one has to be found
    meaning: "Kind | None" = None
    is_last_resort: bool = False  # whether it counts only if no more specific message fits


class Traffic(enum.Flag):
    """What involves the host in the middle of a run."""

    NONE = 0
    UPLOAD = enum.auto()
    READ_BACK = enum.auto()
    CONTROL_FLOW = enum.auto()


class TrafficRules(NamedTuple):
    forbidden: Traffic = Traffic.NONE  # other traffic is only a hint
    expected: Traffic = Traffic.NONE  # this traffic is not reported
    refusal: str = ""  # the runtime's error for forbidden traffic, if it refuses such a model
    copy_advice: str | None = None  # what the report says of a copy that is tolerated


class Runtime(abc.ABC):
    """A subclass needs a name and `has_kernel`. With `start`, models are tried in it too.

    The defaults describe a runtime that loads standard ONNX as it is, and has nothing to fall back on.
    """

    name: str  # as written in a target
    title: str  # as written in a sentence
    example: str  # an example of the target, for `onnxfix targets`
    meaning: str  # what the target requires, for `onnxfix targets`
    versions: tuple[Version, ...] = (UNVERSIONED,)  # those that `has_kernel` knows, the oldest first
    fallback: "Runtime | None" = None  # runs the nodes that this one has no kernel for. It has the same versions.
    verb: "Verb" = "matched"  # the strongest result that its runner can give
    places_without_device = False  # whether its sessions can be created, and their placement read, on any machine
    is_portable = False  # whether it is part of the default target
    is_reference = False  # whether the other runtimes are compared with its unoptimized outputs
    returns_mats = False  # whether its outputs lose their element types, and gain or lose axes of size 1
    is_probed = False  # whether legality comes from trying nodes in it, in place of `has_kernel`
    approximates: Collection[str] = ()  # the operators whose kernels are coarser than its arithmetic
    basis = "onnxfix's tables"  # what judges a model that is not tried in it; empty if nothing can
    option: str | None = None  # the option that chooses it as a target, if its name does not

    # What is legal.

    @abc.abstractmethod
    def has_kernel(self, signature: Signature, version: Version) -> bool:
        """Whether the runtime can run a node that fits its schema."""

    def quirks(self) -> "Iterable[Quirk]":
        """The exceptions to `has_kernel`. By default, the `QUIRKS` in a module or package `quirks` beside the class."""
        return quirks_in(f"{type(self).__module__}.quirks")

    def traits(self, version: Version) -> Collection[Trait]:
        return ()

    def schema(self, op: str, opset: int, version: Version) -> Schema | None:
        from onnxfix import schemas

        return schemas.standard_schema(op, opset)

    def own_schema(self, op: str, opset: int) -> Schema | None:
        """The newest schema of one of the runtime's non-standard operators."""
        return None

    def newest_opset(self, domain: str, version: Version) -> int | None:
        from onnxfix import schemas

        return None if domain else schemas.NEWEST_OPSET

    def newest_ir(self, version: Version) -> int:
        from onnxfix import schemas

        return schemas.NEWEST_IR

    def holds_type(self, name: str) -> bool:
        """Whether the runtime loads a model with an input or a weight of this type, even an unused one."""
        return True

    def profile(self, version: Version) -> Path | None:
        """For a runtime that is probed: what `onnxfix learn` wrote about this version."""
        return None

    # How to run a model.

    def start(self, pool: "Pool", version: str | None) -> "Runner | None":
        """A runner for this version, or for whichever is installed. None if nothing runs models.

        Raises `Unavailable` with the reason where this machine cannot run it. The pool keeps its processes, and
        installs it if the options allow that.
        """
        return None

    def installed_version(self) -> str | None:
        """The version in onnxfix's environment, if known without starting it. A bare target then means this one."""
        return None

    def is_in_users_python(self, pool: "Pool") -> bool:
        """Whether `--python` holds this runtime."""
        return False

    def objection(self, model: Path) -> Refusal | None:
        """Why the runtime's own checker rejects the file, if it has one and it does."""
        return None

    # What the runtime does to a graph while loading it.

    def folds(self, signature: Signature, version: Version) -> bool:
        """Whether the runtime constant-folds such a node at load, if its inputs are constants."""
        return False

    def inlines(self, op: str, opset: int, version: Version) -> bool:
        """Whether the runtime runs an operator's function body where it has no kernel."""
        return False

    # Where the nodes go, for a runtime that has a fallback.

    traffic = TrafficRules()

    @property
    def has_fallback(self) -> bool:
        return self.fallback is not None

    def may_leave(self, node: "ir.Node") -> bool:
        """Whether a node without a kernel does no harm by running on the fallback."""
        return False

    def host_inputs(self, signature: Signature, version: Version) -> Sequence[int]:
        """The inputs that the node's kernel reads in the host's memory."""
        return ()

    def layouts(self, model: "ir.Model", releases: frozenset[Release], found: "Iterable[Located]") -> "list[Layout]":
        """The predicted placement and copies in these releases, where any of the work involves the host."""
        return []

    # The runtime's names and messages.

    error_label = "error"  # a report puts this before the runtime's message

    @property
    def product(self) -> str:
        """The name of the product that the version numbers belong to, such as "ORT"."""
        return self.title

    @property
    def kernels(self) -> str:
        """The name of the runtime whose kernels this one has."""
        return self.name

    def unknown_operator(self, signature: Signature, version: Version) -> Refusal | None:
        """The refusal of an operator that has no schema. None if the runtime accepts it."""
        return Refusal("not-standard", f"{signature.op} is not a standard operator")

    def no_kernel(self, subject: str, op_type: str, since: int) -> tuple[str, str]:
        """The message for a node that nothing can run, and the runtime's own error."""
        return f"{self.title} does not take {subject}", ""

    def fallback_notice(self, signature: Signature) -> str:
        """What the runtime logs when it leaves a node to its fallback."""
        return ""

    def opset_error(self, opset: int) -> str:
        return ""

    def messages(self) -> Sequence[Message]:
        """For `onnxfix explain`: what its error messages mean, beyond those that its quirks name."""
        return ()

    # The runtime's versions.

    def claim(self, target: str) -> Choice | None:
        """Parse a target that means this runtime, although it does not begin with the runtime's name."""
        return None

    def choose(self, asked: str | None, onward: bool) -> Choice:
        """Parse a target's version: `asked` is the text after the `@`, and `onward` is a trailing `+`."""
        oldest, newest = self.versions[0], self.versions[-1]
        if newest == UNVERSIONED:
            if asked:
                raise OnnxfixError(f"the target {self.name} takes no version")
            return Choice(self.versions)
        if asked and not _NUMBERS.fullmatch(asked):
            raise OnnxfixError(f"the target {self.name} takes a version such as {oldest}, not {asked}")
        text = asked or self.installed_version() or str(newest)
        if (version := Version.parse(text)) < oldest:
            raise OnnxfixError(f"target {self.name}: {self.product} {text} is older than {oldest}, the oldest known")
        known = self.at(text).version
        notes = () if known == version else (f"{self.product} {text} is newer than the tables; judged as {known}.",)
        later = tuple(other for other in self.versions if other > known) if onward else ()
        first = text if text.count(".") > 1 else self.exact(version)
        return Choice((known, *later), (first, self.exact(newest)) if later else (first,), notes=notes)

    def exact(self, version: Version) -> str:
        """The patch release that is tried for a version."""
        return str(version)

    def at(self, text: str) -> Release:
        """The known release that stands for any version."""
        older = (known for known in self.versions if known <= Version.parse(text))
        return Release(self.name, max(older, default=self.versions[0]))

    def releases(self, first: str = "0", last: str | None = None) -> frozenset[Release]:
        low, high = Version.parse(first), Version.parse(last) if last else NEWEST
        return frozenset(Release(self.name, version) for version in self.versions if low <= version <= high)


def quirks_in(name: str) -> "Iterator[Quirk]":
    """The `QUIRKS` of a module, or of each module in a package."""
    parent = importlib.import_module(name.rpartition(".")[0])
    if hasattr(parent, "__path__") and importlib.util.find_spec(name):
        home = importlib.import_module(name)
        inner = [found.name for found in pkgutil.iter_modules(getattr(home, "__path__", []), f"{name}.")]
        for module in (home, *map(importlib.import_module, inner)):
            yield from getattr(module, "QUIRKS", ())

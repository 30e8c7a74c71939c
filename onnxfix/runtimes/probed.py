"""A runtime that has no table of kernels. onnxfix finds out what it takes by trying nodes in it."""

from collections.abc import Collection

from onnxfix.errors import OnnxfixError
from onnxfix.runtimes.runtime import Choice, Refusal, Runtime
from onnxfix.runtimes.traits import Trait
from onnxfix.runtimes.versions import Version
from onnxfix.signatures import Signature


class ProbedRuntime(Runtime):
    """A subclass needs a name and `start`. With `profile`, models can also be judged where it is not installed."""

    is_probed = True

    def has_kernel(self, signature: Signature, version: Version) -> bool:
        """The target's `Knowledge` decides instead, since it sees the whole node and not only its types."""
        return True

    def unknown_operator(self, signature: Signature, version: Version) -> Refusal | None:
        return None

    def traits(self, version: Version) -> Collection[Trait]:
        """Nothing is known of its loader, so the file has to be clean in each way that some runtime demands."""
        return (
            Trait.CHECKS_CALLS,
            Trait.NEEDS_UNIQUE_NODE_NAMES,
            Trait.TRUSTS_DECLARED_SHAPES,
            Trait.CONFUSES_SHADOWED_NAMES,
        )


class UsersRuntime(ProbedRuntime):
    """Stands for whichever runtime the user brings. Its runner's version is that runtime's whole name."""

    basis = ""

    @property
    def product(self) -> str:
        return ""

    def choose(self, asked: str | None, onward: bool) -> Choice:
        raise OnnxfixError(f"the target {self.name} is given as {'--target ' * (not self.option)}{self.example}")

"""What verification showed, as reports hold it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from onnxfix.legality import RUNTIMES, Release
from onnxfix.runtimes import Runtime

Verdict = Literal["passed", "failed", "inconclusive", "unverified"]
NOT_DONE = "not done"  # begins the `result` of a claim that could not be tested
CUDA = "cuda"  # the JSON format has fields of their own for its profiles


def basis(untried: Iterable[Release]) -> str:
    """What the verdict rests on for releases that the model was not tried in."""
    bases = sorted({RUNTIMES[release.runtime].basis for release in untried if release.runtime in RUNTIMES})
    return f"judged by {' and '.join(bases) or Runtime.basis} alone"


@dataclass(frozen=True)
class Claim:
    """One statement about one release. The null device computes nothing, so it never shows a match."""

    kind: str  # "matched", "placed", "dry-run", "built" or "accepted", then the runtime: "matched-cpu"
    release: str
    holds: bool | None  # None: it could not be tested
    text: str
    device: str | None = None  # the GPU's name, or "null device"
    max_error: float | None = None  # as a share of the output's largest value
    tolerance: float | None = None
    provider: str | None = None
    result: str = ""  # `text` without the runtime and the kind, for a table


@dataclass(frozen=True)
class Divergence:
    """The first tensor that differs although the nodes that compute it got the same inputs."""

    tensor: str
    author: str | None  # the pass that rewrote its producer
    detail: str
    repro: str | None = None  # the folder that holds the reproducer


@dataclass(frozen=True)
class DeviceProfile:
    """A model's placement and latency on a device that has a fallback."""

    stranded: dict[str, int]
    copies: int
    latency_ms: float | None = None  # never on the null device


@dataclass(frozen=True)
class DeviceReport:
    runtime: str  # whose kernels these are, such as "cuda"
    before: DeviceProfile | None  # None if the original does not load there
    after: DeviceProfile


@dataclass(frozen=True)
class TensorRange:
    tensor: str
    op: str
    peak: float  # the largest finite magnitude in any run, computed in float32
    is_float16: bool


@dataclass(frozen=True)
class Verification:
    verdict: Verdict
    summary: str
    claims: tuple[Claim, ...] = ()
    divergence: Divergence | None = None
    devices: tuple[DeviceReport, ...] = ()
    notes: tuple[str, ...] = ()
    worth: str | None = None  # where in the target the model was tried, if anywhere
    untried: tuple[str, ...] = ()  # the named targets that could not be tried
    ranges: tuple[TensorRange, ...] = ()  # along the graph, if float16 was emulated
    given_inputs: int = 0  # how many of the runs were on the user's own inputs

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    @property
    def cuda_before(self) -> DeviceProfile | None:
        return next((device.before for device in self.devices if device.runtime == CUDA), None)

    @property
    def cuda_after(self) -> DeviceProfile | None:
        return next((device.after for device in self.devices if device.runtime == CUDA), None)

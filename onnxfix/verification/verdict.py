"""What verification showed."""

from dataclasses import dataclass
from typing import Literal

Verdict = Literal["passed", "failed", "inconclusive", "unverified"]
TABLES_ALONE = "judged by the tables alone"


@dataclass(frozen=True)
class Claim:
    """One statement about one release. The null device computes nothing, so it never shows a match."""

    kind: str  # "matched", "placed", "dry-run" or "built", then the provider: "matched-cpu"
    release: str
    holds: bool | None  # None: it could not be tested
    text: str
    device: str | None = None  # the GPU's name, or "null device"
    max_error: float | None = None  # as a share of the output's largest value
    tolerance: float | None = None
    provider: str | None = None


@dataclass(frozen=True)
class Divergence:
    """The first tensor that differs although the nodes that compute it got the same inputs."""

    tensor: str
    author: str | None  # the pass that rewrote its producer
    detail: str
    repro: str | None = None  # the folder that holds the piece


@dataclass(frozen=True)
class CudaProfile:
    """How one model sits on CUDA."""

    stranded: dict[str, int]
    copies: int
    latency_ms: float | None = None  # never on the null device


@dataclass(frozen=True)
class Verification:
    verdict: Verdict
    summary: str
    claims: tuple[Claim, ...] = ()
    divergence: Divergence | None = None
    cuda_before: CudaProfile | None = None
    cuda_after: CudaProfile | None = None
    notes: tuple[str, ...] = ()
    worth: str | None = None  # where in the target the model was tried, if anywhere

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

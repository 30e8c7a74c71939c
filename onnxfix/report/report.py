"""The outcome of one command on one model."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from onnxfix.findings import Finding, Status, Transfer
from onnxfix.verification.claims import Verification

MET, PROBLEMS_REMAIN, BAD_INPUT, MISMATCH = 0, 1, 2, 3


@dataclass(frozen=True, kw_only=True)
class Report:
    """After `check`, nothing is `fixed`: each finding `remaining` carries the fix that `repair` would make."""

    command: str
    source: str
    target: tuple[str, ...] = ()
    changed: bool = False
    output: str | None = None
    fixed: tuple[Finding, ...] = ()
    remaining: tuple[Finding, ...] = ()
    before: dict[str, Status] = field(default_factory=dict)  # by release, such as "cuda@1.17"
    after: dict[str, Status] = field(default_factory=dict)
    copies_before: tuple[Transfer, ...] = ()  # as predicted, in the release that has the most
    copies_after: tuple[Transfer, ...] = ()
    verification: Verification | None = None
    verification_required: bool = False
    notes: tuple[str, ...] = ()
    error: str | None = None  # in a batch: why this model could not be processed at all

    @property
    def exit_code(self) -> int:
        if self.error is not None:
            return BAD_INPUT
        verdict = self.verification.verdict if self.verification else "unverified"
        if verdict == "failed":
            return MISMATCH
        unproven = self.verification_required and verdict != "passed"
        return PROBLEMS_REMAIN if unproven or any(finding.blocking for finding in self.remaining) else MET

    @property
    def ok(self) -> bool:
        """Whether the target is met."""
        return self.exit_code == MET

    @property
    def outcome(self) -> str:
        """A word or two, for a table."""
        if self.exit_code in (BAD_INPUT, MISMATCH):
            return "error" if self.error is not None else "mismatch"
        if self.ok:
            tolerated = any(finding.effect != "hint" for finding in self.remaining)
            return "repaired" if self.changed else "warnings" if tolerated else "ok"
        blockers = [finding for finding in self.remaining if finding.blocking]
        if not blockers:
            return "not verified"
        return "repairable" if all(finding.fix for finding in blockers) else "problems remain"


def worst_exit_code(reports: Iterable[Report]) -> int:
    return max((report.exit_code for report in reports), default=MET)

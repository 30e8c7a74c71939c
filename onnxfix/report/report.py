"""The outcome of repairing or checking one model."""

from dataclasses import dataclass, field

from onnxfix.findings import Finding, Status


@dataclass(frozen=True, kw_only=True)
class Report:
    source: str
    target: tuple[str, ...] = ()
    changed: bool = False
    fixed: tuple[Finding, ...] = ()
    remaining: tuple[Finding, ...] = ()
    before: dict[str, Status] = field(default_factory=dict)
    after: dict[str, Status] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not any(finding.blocking for finding in self.remaining)

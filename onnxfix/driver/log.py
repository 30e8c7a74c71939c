"""What a run of the pipeline saw and did."""

from dataclasses import dataclass, field

from onnxfix.findings import Occurrence, Premise, Transfer
from onnxfix.legality import Problem, Target


@dataclass
class Log:
    changed: bool = False
    before: list[Occurrence] = field(default_factory=list)  # only the problems that affect the target
    fixed: list[Occurrence] = field(default_factory=list)
    remaining: list[Occurrence] = field(default_factory=list)
    problems_before: set[Problem] = field(default_factory=set)  # these two include other runtimes' problems
    problems_after: set[Problem] = field(default_factory=set)
    authors: dict[str, str] = field(default_factory=dict)  # value name -> the pass that rewrote its producer
    labels: dict[str, str] = field(default_factory=dict)  # value name -> the original node that it came from
    copies_before: tuple[Transfer, ...] = ()
    copies_after: tuple[Transfer, ...] = ()
    premises: list[Premise] = field(default_factory=list)
    notes: tuple[str, ...] = ()

    def found(self, occurrence: Occurrence, target: Target) -> None:
        """Note a problem of the original."""
        self.problems_before.add(occurrence.problem)
        if target.minds(occurrence.problem):
            self.before.append(occurrence)

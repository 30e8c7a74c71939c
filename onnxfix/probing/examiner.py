"""Runs probes in a runtime: alone if that is quick, and otherwise many in one model, which is split if it fails."""

import bisect
import itertools
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxfix import files, schemas
from onnxfix.errors import BrokenRunner, Hang, shortened
from onnxfix.legality import Effect
from onnxfix.legality.knowledge import WORKS, Answer, Header
from onnxfix.probing import limits, protos
from onnxfix.probing.probes import Probe
from onnxfix.probing.samples import Samples
from onnxfix.runtimes import RunFailure, Runner, outputs_of
from onnxfix.runtimes.install.tools import Deadline
from onnxfix.runtimes.mats import Mat
from onnxfix.runtimes.runner import Feed
from onnxfix.verification.model_under_test import ModelUnderTest
from onnxfix.verification.reference.precise import converted

_OLDEST_OPSET, _OLDEST_IR, USUAL_OPSET = 7, 3, 13
_SLOW_SECONDS = 0.5  # for a one-node Add
_LEAST_SECONDS, _TIMES_AN_ADD = 20, 30  # a probe that takes longer than both has hung
_SECONDS_TO_GIVE_UP = 60  # on a runtime that has taken no Add so far
_MOST_PROBES, _MOST_BYTES = 200, 256 << 20  # in one model
_FEWEST_TO_HALVE = 4
_PROBES_A_SECOND = 200  # that an Add takes: the slower a call, the more it pays to put in one model


class Examiner:
    def __init__(self, runner: Runner, scratch: Path, deadline: Deadline, known: Header | None) -> None:
        """Raises `BrokenRunner` if no one-node Add works. `known` is what the runtime has loaded before."""
        self._runner, self._scratch, self._deadline = runner, scratch, deadline
        self._seconds, self.hangs = 0.0, Counter[str]()  # by operator
        self.rounds_float32 = runner.rounds_float32
        self.header = known if known and self._adds(known.newest_ir, known.newest_opset) else self._find_header()
        if runner.is_fed and deadline.left:  # the first run may have included an import, so time another
            self._require_sound()
        self.is_slow = not runner.is_fed or self._seconds > _SLOW_SECONDS
        self._batch_size = (
            min(1 + int(_PROBES_A_SECOND * self._seconds), _MOST_PROBES) if runner.is_fed else _MOST_PROBES
        )
        self.patience = max(_LEAST_SECONDS, _TIMES_AN_ADD * self._seconds)
        self._runner = runner.within(self.patience)

    def examine(
        self,
        probes: Mapping[str, Probe],
        samples: Samples | None = None,
        on_call: Callable[[int], object] = lambda count: None,
    ) -> dict[str, Answer]:
        """The answers, but for those that there was no time for. `on_call` is told how many there are so far."""
        answers: dict[str, Answer] = {}
        pending = list(_batches(probes, self._batch_size))[::-1]
        while pending and (self._deadline.left or len(probes) == 1):
            on_call(len(answers))
            keys = pending.pop()
            found = self._try([probes[key] for key in keys], samples)
            if isinstance(found, list):
                answers.update(zip(keys, found, strict=True))
            elif len(keys) == 1:
                answers[keys[0]] = found
            else:
                pending += _split(keys, probes, found.error)
        if any(answer.effect == Effect.FAILS for answer in answers.values()):
            self._require_sound()
        return answers

    def _try(self, probes: Sequence[Probe], samples: Samples | None) -> list[Answer] | Answer:
        """An answer for each probe, or one for all if their model does not run."""
        runner, first = self._runner, probes[0]
        company = [limits.company(first.model.ir_version, first.opset)] * runner.declines_lone_nodes
        model, feed = protos.merged([(probe.model, probe.feed) for probe in (*probes, *company)])
        stranded: set[int | None] = set()
        with protos.written(model, self._scratch) as path:
            try:
                if runner.runtime.has_fallback:
                    graph = ModelUnderTest(files.read(path), self._scratch).model.graph
                    owners = [protos.owner(name) for _, name in runner.place(path, graph).stranded]
                    stranded = {owner for owner in owners if owner != len(probes)}
                    if None in stranded or len(stranded) == len(probes):  # the optimizer may have named it
                        return Answer(Effect.STRANDED) if None in stranded else [Answer(Effect.STRANDED)] * len(probes)
                runs = list(map(outputs_of, runner.run(path, [feed])))
            except RunFailure as failure:
                self.hangs[first.op_type] += isinstance(failure, Hang) and len(probes) == 1
                return Answer(Effect.FAILS, shortened(str(failure).replace(path.name, "probe.onnx")))
        if not runner.computes:
            return [WORKS] * len(probes)
        outputs = iter(runs[0] or ())
        pairs = [(probe, [next(outputs) for _ in probe.expected]) for probe in probes]
        return [
            Answer(Effect.STRANDED) if at in stranded else self._judged(*pair, samples) for at, pair in enumerate(pairs)
        ]

    def _judged(self, probe: Probe, outputs: list[Any], samples: Samples | None) -> Answer:
        """The reference has faults too, so the outputs are right if a second implementation gives the same."""
        if not (mistake := probe.mistake(outputs, probe.expected, rounds_float32=self.rounds_float32)):
            (got, *others), want = outputs, probe.expected[0]
            is_misshapen = isinstance(got, Mat) and np.ndim(want) > 1 and got.size and got.shape != want.shape
            return Answer(Effect.HINT) if is_misshapen and not others else WORKS
        if self.rounds_float32 and probe.overflows_float16:  # the float16 analysis sees to that, for any operator
            return WORKS
        feed = _rounded(probe.feed) if self.rounds_float32 else probe.feed
        other = samples and samples.second_opinion(probe.model, feed)
        is_wrong = not other or probe.mistake(outputs, other, rounds_float32=self.rounds_float32)
        return Answer(Effect.WRONG, mistake) if is_wrong else WORKS

    def _adds(self, ir_version: int, opset: int) -> bool:
        start, found = time.monotonic(), self._try([limits.addition(ir_version, opset)], None)
        self._seconds, self._last = time.monotonic() - start, found[0] if isinstance(found, list) else found
        return self._last.effect in (None, Effect.STRANDED)  # a provider need not have an Add

    def _require_sound(self) -> None:
        """A refusal counts only if the runtime still works afterwards."""
        if not self._adds(self.header.newest_ir, self.header.newest_opset):
            self._runner.restart()
            if not self._adds(self.header.newest_ir, self.header.newest_opset):
                raise self._broken("no longer takes a one-node Add", self._last, self._runner.traceback())

    def _find_header(self) -> Header:
        def loads(ir_version: int, opset: int) -> bool:
            return not self._deadline.left or self._adds(ir_version, opset)

        ir_version, opset = self._any_header()
        ir_version += _count_leading(range(ir_version + 1, schemas.NEWEST_IR + 1), lambda other: loads(other, opset))
        newer, older = range(opset + 1, schemas.NEWEST_OPSET + 1), range(opset - 1, _OLDEST_OPSET - 1, -1)
        above, below = (_count_leading(side, lambda other: loads(ir_version, other)) for side in (newer, older))
        return Header(opset - below, opset + above, ir_version)

    def _any_header(self) -> tuple[int, int]:
        opsets = sorted(range(_OLDEST_OPSET, schemas.NEWEST_OPSET + 1), key=lambda opset: abs(opset - USUAL_OPSET))
        spread = dict.fromkeys([USUAL_OPSET, 11, _OLDEST_OPSET, schemas.NEWEST_OPSET, *opsets])
        headers = [(schemas.ir_of(one), one) for one in spread]
        headers += [(ir_version, USUAL_OPSET) for ir_version in range(_OLDEST_IR, schemas.NEWEST_IR + 1)]
        patience, first = Deadline(_SECONDS_TO_GIVE_UP), None
        for tried, header in enumerate(headers, 1):
            if self._adds(*header):
                return header
            first = first or (self._last, self._runner.traceback())
            if self.hangs.total() > 1 or (tried > 3 and not patience.left):
                break
        assert first
        raise self._broken("fails on a one-node Add at every IR version and opset that was tried", *first)

    def _broken(self, what: str, answer: Answer, traceback: str) -> BrokenRunner:
        name = f"{self._runner.runtime.title} ({self._runner})"
        return BrokenRunner(f"{name} is broken: it {what}: {answer.error}", traceback)


def identity_if_sound(runner: Runner) -> object:
    """Raises `BrokenRunner` if the runner takes no model at all."""
    with tempfile.TemporaryDirectory(prefix="onnxfix-", ignore_cleanup_errors=True) as folder:
        Examiner(runner, Path(folder), Deadline(0), Header(USUAL_OPSET, USUAL_OPSET, schemas.ir_of(USUAL_OPSET)))
    return runner.identity()


def _rounded(feed: Feed) -> Feed:
    return dict(converted(converted(feed, np.float32, np.float16), np.float16, np.float32))


def _count_leading(versions: range, works: Callable[[int], bool]) -> int:
    """How many work before the first that does not. Usually all do."""
    if not versions or works(versions[-1]):
        return len(versions)
    return bisect.bisect(versions[:-1], False, key=lambda version: not works(version))


def _batches(probes: Mapping[str, Probe], most: int) -> Iterator[list[str]]:
    """Probes of one operator stand together, since they tend to fail together."""
    ordered = sorted(probes, key=lambda key: (probes[key].opset, probes[key].op_type))
    for _, group in itertools.groupby(ordered, lambda key: probes[key].opset):
        batch, size = list[str](), 0
        for key in group:
            if batch and (len(batch) == most or size > _MOST_BYTES):
                yield batch
                batch, size = [], 0
            batch.append(key)
            size += probes[key].model.ByteSize()
        yield batch


def _split(keys: list[str], probes: Mapping[str, Probe], error: str) -> list[list[str]]:
    """Set apart the probes whose operator the error names, or else halve them. Each part is tried all the same."""
    words = set(re.findall(r"\w+", error))
    named = [key for key in keys if probes[key].op_type in words]
    if 0 < len(named) < len(keys):
        return [named, [key for key in keys if key not in named]]
    if len(keys) <= _FEWEST_TO_HALVE:
        return [[key] for key in reversed(keys)]
    return [keys[len(keys) // 2 :], keys[: len(keys) // 2]]

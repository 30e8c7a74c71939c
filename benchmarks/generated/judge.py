"""Repairs a generated graph, and holds the result against the real release."""

import re
import traceback
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import onnxfix
from onnxfix.runtimes import RunFailure, outputs_of
from onnxfix.runtimes.ort.process import HOST
from onnxfix.runtimes.ort.webgpu.adapters import WEBGPU

TOLERANCE, FLOAT16_TOLERANCE = 2e-4, 2e-2  # shares of the largest expected value, or of 1
# In the order in which they are looked for.
DISPUTED, RAISED, FALSE_OK, HARMED, UNSETTLED = FLAWS = ("disputed", "raised", "false ok", "harmed", "unsettled")


class Verdict(NamedTuple):
    kind: str  # one of FLAWS, or "unchanged", "repaired" or "refused"
    detail: str = ""


class Judge:
    """`runner` has the target's release, and `newest` the release that has to agree with onnx.reference."""

    def __init__(self, target, runner, newest, folder: Path):
        self.runtime, version = target.split("@")
        self.targets = [target] if self.runtime == WEBGPU.name else [target, f"cpu@{version}"]  # for the numbers
        self._runner, self._newest, self._folder = runner, newest, folder

    def verdict(self, case):
        onnx.save(case.model, original := self._folder / "original.onnx")
        try:
            result = self._repair(original)
            repaired = result.save(self._folder / "repaired.onnx") if result.changed else original
            again = self._repair(repaired) if result.changed else result
        except Exception as error:
            return Verdict(RAISED, f"{error!r} in {traceback.extract_tb(error.__traceback__)[-1].name}")
        fault = self._fault(case, repaired) if result.ok or result.changed else None
        if fault and result.ok:
            return Verdict(DISPUTED if self._is_disputed(case, original) else FALSE_OK, fault)
        if fault and not self._fault(case, original):
            return Verdict(HARMED, fault)
        if again.changed or again.ok != result.ok:
            return Verdict(UNSETTLED, "; ".join(finding.message for finding in (*again.fixed, *again.remaining)))
        if not result.ok:
            return Verdict("refused", result.remaining[0].message)
        return Verdict("repaired" if result.changed else "unchanged")

    def smallest(self, case, verdict):
        """Leave out nodes while the flaw stays."""
        for position in reversed(range(len(case.nodes))):
            if len(case.nodes) > 1 and (found := self.verdict(smaller := case.without(position))).kind == verdict.kind:
                case, verdict = smaller, found
        return case, verdict

    def _repair(self, path):
        return onnxfix.repair(path, self.targets, verify=False, debug=True)

    def _fault(self, case, path):
        try:
            if self.runtime == "cuda" and (fault := self._fault_on_cuda(case, path)):
                return fault
            if self.runtime == WEBGPU.name and self._runner.place(path, WEBGPU).read_backs:
                return "reads back"
            backend = WEBGPU if self.runtime == WEBGPU.name else HOST
            return _difference(case, outputs_of(self._runner.run(path, [case.feed], backend)[0]))
        except RunFailure as failure:
            return re.sub(r"Non-zero status code returned while running | Name:'.*?' Status Message", "", str(failure))

    def _fault_on_cuda(self, case, path):
        if stranded := self._runner.place(path, "cuda").stranded:
            return f"stranded: {', '.join(stranded)}"
        (shapes,) = self._runner.dry_run(path, [case.feed])
        if isinstance(shapes, RunFailure):
            raise RunFailure(f"in a dry run: {shapes}")
        if shapes is not None and list(map(tuple, shapes)) != [array.shape for array in case.expected]:
            return "in a dry run: wrong shape"
        return None

    def _is_disputed(self, case, path):
        """Whether the newest release, without its optimizer, computes something else than the reference."""
        try:
            return bool(_difference(case, outputs_of(self._newest.run(path, [case.feed], level="none")[0])))
        except RunFailure:
            return False


def _difference(case, outputs):
    has_halves = any(array.dtype == np.float16 for array in case.values.values())
    for got, want in zip(outputs, case.expected, strict=True):
        if got is None or (got.shape, got.dtype) != (want.shape, want.dtype):
            return "wrong shape or type"
        share = 0 if want.dtype.kind != "f" else FLOAT16_TOLERANCE if has_halves else TOLERANCE
        got, want = got.astype("f8"), want.astype("f8")
        if not np.allclose(got, want, rtol=0, atol=share * np.abs(want).max(initial=1)):
            return "wrong numbers"
    return None

"""Repair, check and verify one model: what the API, the command line and batch workers share."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnxfix import files, findings
from onnxfix.findings import Occurrence
from onnxfix.job import Job
from onnxfix.options import PathLike, RepairOptions, VerifyOptions
from onnxfix.report.report import MISMATCH, Report
from onnxfix.targets import Runtime, Target
from onnxfix.verification import verifier
from onnxfix.verification.machines import Machines


def repair_in_memory(job: Job, checks: VerifyOptions | None, machines: Machines) -> Report:
    if checks is None or job.repaired is None:
        return _report_on(job, None, checks, machines)
    with tempfile.TemporaryDirectory(prefix="onnxfix-") as folder:
        return _report_on(job, files.write_temporary(job.repaired, Path(folder) / "model.onnx"), checks, machines)


def repair_to_file(
    job: Job, out: PathLike, checks: VerifyOptions | None, machines: Machines
) -> tuple[Report, list[Path]]:
    """Write aside, verify those very files, then rename. Also returns the files written."""
    path = files.destination(out, job.source)
    if job.repaired is None and job.source.is_at(path):
        return _report_on(job, None, checks, machines), []
    with files.stage(job.source, job.repaired, path) as staged:
        report = _report_on(job, staged.path, checks, machines)
        if report.exit_code == MISMATCH:
            return report, []
        return replace(report, output=str(path)), staged.publish()


def check(job: Job, checks: VerifyOptions, machines: Machines) -> Report:
    """The model as it is, with the fixes that a repair would make."""
    log, target = job.log, job.target
    verification, surprises = None, list[Occurrence]()
    if checks.prove or checks.python:
        pair = verifier.Pair(job.source, job.source, target, _diagnose, premises=log.premises, listed=log.before)
        verification, surprises = verifier.verify(pair, checks, machines)
    return Report(
        command="check",
        source=job.source.name,
        target=target.names,
        remaining=findings.group([*log.fixed, *log.remaining, *surprises], target, _upgrade(job, surprises)),
        before=findings.statuses([*log.before, *surprises], target),
        after=findings.statuses([*log.remaining, *surprises], target),
        verification=verification,
        notes=target.notes,
    )


def verify(
    original: files.ModelLike,
    repaired: files.ModelLike,
    options: RepairOptions,
    checks: VerifyOptions,
    machines: Machines,
) -> Report:
    target = Target.parse(options.target)
    before, after = (files.read(model, options.data_root) for model in (original, repaired))
    premises = Job.run(before, options).log.premises
    pair = verifier.Pair(before, after, target, _diagnose, premises=premises, data_root=options.data_root)
    verification, surprises = verifier.verify(pair, checks, machines)
    return Report(
        command="verify",
        source=after.name,
        target=target.names,
        remaining=findings.group(surprises, target),
        verification=verification,
        verification_required=checks.require_verified,
        notes=target.notes,
    )


def _report_on(job: Job, written: Path | None, checks: VerifyOptions | None, machines: Machines) -> Report:
    log, target = job.log, job.target
    verification = None
    surprises: Sequence[Occurrence] = ()
    if checks:
        result = files.read(written) if written else job.source
        pair = verifier.Pair(
            job.source,
            result,
            target,
            _diagnose,
            log.authors,
            log.premises,
            log.remaining,
            log.fixed,
            job.options.data_root,
        )
        verification, surprises = verifier.verify(pair, checks, machines)
    remaining = [*log.remaining, *surprises]
    return Report(
        command="repair",
        source=job.source.name,
        target=target.names,
        changed=log.changed,
        fixed=findings.group(log.fixed, target, _upgrade(job, surprises)),
        remaining=findings.group(remaining, target, _upgrade(job, surprises)),
        before=findings.statuses(log.before if log.changed else remaining, target),
        after=findings.statuses(remaining, target),
        verification=verification,
        verification_required=bool(checks and checks.require_verified),
        notes=(*target.notes, *findings.side_effects(log.problems_before, log.problems_after, target)),
    )


def _diagnose(model: files.Source, runtime: Runtime) -> list[Occurrence]:
    return Job.run(model, RepairOptions(target=str(runtime))).log.before


def _upgrade(job: Job, surprises: Sequence[Occurrence]) -> str | None:
    """Nothing is promised for other releases once one has shown what the tables did not know."""
    return None if surprises else findings.first_sound_release(job.log.problems_before, job.target)

"""Repair, check and verify one model: what the API, the command line and batch workers share.

Verification runs in a `Pool` of processes, which also holds its options. Without one, a repair is not verified.
"""

import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from onnxfix import files, findings
from onnxfix.driver import pipeline
from onnxfix.driver.experiments import Attempt, experiment, informed
from onnxfix.driver.job import Job, narrowed
from onnxfix.driver.probing import first_job
from onnxfix.errors import OnnxfixError, owning_up
from onnxfix.files.writing import has_data_files
from onnxfix.findings import Occurrence
from onnxfix.legality import STANDARD, Target, float16
from onnxfix.options import PathLike, RepairOptions, VerifyOptions
from onnxfix.report.report import MISMATCH, Report
from onnxfix.runtimes.install.tools import Deadline
from onnxfix.runtimes.pool import Pool
from onnxfix.verification import verifier
from onnxfix.verification.claims import Verification
from onnxfix.verification.locate import reproducers
from onnxfix.verification.request import Evidence, Request


def repair_in_memory(model: files.ModelLike, options: RepairOptions, pool: Pool | None) -> tuple[Job, Report]:
    """Repair and verify. Returns the job that holds the result, and the report."""
    job = first_job(model, options, pool)
    if pool is None:
        return job, _repair_report(_untried(job), None)
    deadline = Deadline(pool.options.time_limit)

    def attempt(job: Job) -> Attempt:
        with tempfile.TemporaryDirectory(prefix="onnxfix-") as folder:
            path = None
            if repaired := job.repaired:  # stored as `save` will store it
                path = files.write_temporary(repaired, Path(folder) / "model.onnx", external=has_data_files(repaired))
            return Attempt(job, _verified(job, path, pool, deadline))

    best = experiment(job, attempt, pool, deadline)
    return best.job, _repair_report(best, pool)


def repair_to_file(
    model: PathLike, out: PathLike, options: RepairOptions, pool: Pool | None
) -> tuple[Report, list[Path], list[Path]]:
    """Write temporary files, verify them, then rename them. Returns the data files read and the files written too."""
    job = first_job(model, options, pool)
    path, read = files.destination(out, job.source), [data.path for data in job.source.data_files.values()]
    deadline = Deadline(pool.options.time_limit if pool else 0)

    def attempt(job: Job) -> Attempt:
        with contextlib.ExitStack() as stack:
            stays = job.repaired is None and job.source.is_at(path)
            staged = None if stays else stack.enter_context(files.stage(job.source, job.repaired, path))
            written = staged.path if staged and job.repaired else None
            evidence = _verified(job, written, pool, deadline) if pool else _untried(job).evidence
            return Attempt(job, evidence, staged.publish if staged else None, stack.pop_all())

    best = experiment(job, attempt, pool, deadline) if pool else attempt(job)
    with best.files:
        report = _repair_report(best, pool)
        if report.exit_code == MISMATCH or best.publish is None:
            return report, read, []
        return replace(report, output=str(path)), read, best.publish()


def check(model: files.ModelLike, options: RepairOptions, pool: Pool) -> Report:
    """Report the unchanged model's problems, with the fixes that a repair would make."""
    checks, deadline = pool.options, Deadline(pool.options.time_limit)

    def attempt(job: Job) -> Attempt:
        request = replace(_request(job, job.original), problems_after=job.log.problems_before, is_lossy=False)
        return Attempt(job, _evidence(replace(request, may_probe=True, deadline=deadline), job.options, pool))

    is_tried = checks.prove is True or checks.python or Target.of(options).needs_a_trial
    job = first_job(model, options, pool if is_tried else None)
    if is_tried:
        with owning_up(job.options.debug), informed(attempt(job), attempt, pool, deadline) as tried:
            job = tried.job
    else:
        tried = _untried(job)
    log, target, unpredicted = job.log, tried.target, list(tried.occurrences)
    before, fixed, remaining = map(tried.unrefuted, (log.before, log.fixed, log.remaining))
    return Report(
        command="check",
        source=job.source.name,
        target=target.names,
        remaining=findings.group([*fixed, *remaining, *unpredicted], target, _upgrade(job, unpredicted)),
        before=findings.statuses([*before, *unpredicted], target),
        after=findings.statuses([*remaining, *unpredicted], target),
        copies_before=log.copies_before,
        copies_after=log.copies_after,
        verification=_concluded(tried.evidence, checks) if is_tried else None,
        notes=(*target.notes, *log.notes),
    )


def verify(original: files.ModelLike, repaired: files.ModelLike, options: RepairOptions, pool: Pool) -> Report:
    before, after = Job.run(original, options), Job.run(repaired, replace(options, freeze_values={}, outputs=()))
    # This command reports only what runs show, so the tables' predictions for the target are ignored.
    outside = {problem for problem in after.log.problems_before if not after.target.minds(problem)}
    request = replace(_request(before, after.source), problems_after=outside, authors={}, is_lossy=options.allow_lossy)
    attempt = Attempt(after, _evidence(request, options, pool))
    return Report(
        command="verify",
        source=after.source.name,
        target=after.target.names,
        remaining=findings.group(attempt.occurrences, attempt.target),
        verification=_concluded(attempt.evidence, pool.options),
        verification_required=pool.options.require_verified,
        notes=after.target.notes,
    )


_NOT_CONVERTED = "Nothing was converted: the model has no float32 node that is safe in float16 on this target."


def _untried(job: Job) -> Attempt:
    if job.target.needs_a_trial:
        raise OnnxfixError(
            "--no-verify leaves nothing to judge a runner, a command or a provider by. `onnxfix learn` writes a "
            "profile, which needs no run"
        )
    return Attempt(job, Evidence(Verification("unverified", "")))


def _request(job: Job, result: files.Source) -> Request:
    log = job.log
    return Request(
        original=job.original,
        result=result,
        target=job.target,
        problems_before=log.problems_before,
        problems_after=log.problems_after,
        authors=log.authors,
        premises=log.premises,
        is_lossy=any(occurrence.fix and occurrence.fix.lossy for occurrence in log.fixed),
        frozen_shapes=job.options.freeze_shapes,
        narrowing=job.narrowing,
        read_reference=lambda model: narrowed(files.read(model, job.options.data_root), job.options)[0],
        in_standard_operators=_in_standard_operators,
    )


def _in_standard_operators(model: Path) -> ir.Model | None:
    return Job.run(model, RepairOptions(target=str(STANDARD))).repaired


def _verified(job: Job, written: Path | None, pool: Pool, deadline: Deadline) -> Evidence:
    request = replace(_request(job, files.read(written) if written else job.source), may_probe=True, deadline=deadline)
    return _evidence(replace(request, is_repair=True, converts_to_float16=job.options.float16), job.options, pool)


def _evidence(request: Request, options: RepairOptions, pool: Pool) -> Evidence:
    with owning_up(options.debug):
        return verifier.verify(request, pool)


def _concluded(evidence: Evidence, checks: VerifyOptions) -> Verification:
    """The verification to report, after saving its reproducer if one was asked for."""
    verification = evidence.verification
    if not (checks.save_repro and evidence.reproducer):
        return verification
    folder = str(reproducers.save(evidence.reproducer, Path(checks.save_repro)))
    if verification.divergence:
        return replace(verification, divergence=replace(verification.divergence, repro=folder))
    return replace(verification, notes=(*verification.notes, f"The reproducer is in {folder}."))


def _repair_report(attempt: Attempt, pool: Pool | None) -> Report:
    job, log, target, unpredicted = attempt.job, attempt.job.log, attempt.target, list(attempt.occurrences)
    remaining, upgrade = [*attempt.unrefuted(log.remaining), *unpredicted], _upgrade(job, unpredicted)
    is_converted = any(occurrence.problem.kind == float16.CONVERSION for occurrence in log.fixed)
    is_rewritten = log.changed and not (log.fixed and all(one.problem in pipeline.ASKED_FOR for one in log.fixed))
    return Report(
        command="repair",
        source=job.source.name,
        target=target.names,
        changed=log.changed,
        fixed=findings.group(log.fixed, target, upgrade),
        remaining=findings.group(remaining, target, upgrade),
        before=findings.statuses(log.before if is_rewritten else remaining, target),
        after=findings.statuses(remaining, target),
        copies_before=log.copies_before,
        copies_after=log.copies_after,
        verification=_concluded(attempt.evidence, pool.options) if pool else None,
        verification_required=bool(pool and pool.options.require_verified),
        notes=(
            *target.notes,
            *[_NOT_CONVERTED] * (job.options.float16 and not is_converted),
            *log.notes,
            *findings.side_effects(log.problems_before, log.problems_after, target),
        ),
    )


def _upgrade(job: Job, unpredicted: Sequence[Occurrence]) -> str | None:
    """The first version that needs no repair. None once a run has shown a fault that the tables lack."""
    is_unforeseen = unpredicted or job.target.observed
    return None if is_unforeseen else findings.first_sound_version(job.log.problems_before, job.target)

"""Once the whole model has failed in a runtime that is probed, the repair starts again with that runtime's answers."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from onnxfix import files
from onnxfix.driver.job import Job
from onnxfix.driver.ranks import with_ranks_from_a_run
from onnxfix.graph import dims
from onnxfix.graph.freezing import frozen_inputs
from onnxfix.legality import Target
from onnxfix.legality.knowledge import Feature
from onnxfix.legality.profile import SilentFaults
from onnxfix.options import RepairOptions
from onnxfix.probing.prober import Prober
from onnxfix.probing.samples import Samples
from onnxfix.runtimes.install.tools import Deadline
from onnxfix.runtimes.pool import Pool
from onnxfix.verification.lineup import Lineup
from onnxfix.verification.reference.evaluator import Evaluator
from onnxfix.verification.request import Evidence


def first_job(model: files.ModelLike, options: RepairOptions, pool: Pool | None) -> Job:
    """The repair to try first. A runtime that is at hand is not judged by its profile's refusals."""
    target = Target.of(options)
    if pool and target.knowledge:
        source = files.read(model, options.data_root)  # bad input is reported before anything is installed
        at_hand = {runner.release for runner in Lineup(target, pool).runners}
        knowledge = tuple(SilentFaults(one) if one.release in at_hand else one for one in target.knowledge)
        job = Job.run(source, options, replace(target, knowledge=knowledge))
    else:
        job = Job.run(model, options, target)
    return with_ranks_from_a_run(job, pool) if pool else job


@contextlib.contextmanager
def probers_for(job: Job, evidence: Evidence, pool: Pool, deadline: Deadline) -> Iterator[list[Prober]]:
    """A prober for each runner that the evidence leaves to be probed, with the feed that failed there."""
    with tempfile.TemporaryDirectory(prefix="onnxfix-", ignore_cleanup_errors=True) as folder:
        probers = []
        for runner, feed, oracle in evidence.to_probe:
            samples = Samples(feed, [*filter(None, [oracle]), Evaluator(pool)], Path(folder))
            probers.append(prober := Prober(runner, samples, Path(folder), deadline, pool.options.progress))
            prober.is_dynamic = _has_dynamic_sizes(job) and prober.has(Feature.DYNAMIC_SIZES)
        yield probers


def informed_by(probers: list[Prober], job: Job) -> Job:
    knowledge = tuple(dict.fromkeys([*probers, *job.target.knowledge]))
    return Job.run(job.source, job.options, replace(job.target, knowledge=knowledge))


def _has_dynamic_sizes(job: Job) -> bool:
    graph = job.original.load().graph
    shapes = {value: dims(value) for value in graph.inputs} | frozen_inputs(graph, job.options.freeze_shapes)
    return any(shape is None or not all(isinstance(size, int) for size in shape) for shape in shapes.values())

"""Once the whole model has failed in a runtime that is probed, the repair starts again with that runtime's answers."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from onnxfix.driver.job import Job
from onnxfix.graph import dims
from onnxfix.graph.freezing import frozen_inputs
from onnxfix.legality.knowledge import Feature
from onnxfix.probing.prober import Prober
from onnxfix.probing.samples import Samples
from onnxfix.runtimes.install.tools import Deadline
from onnxfix.runtimes.pool import Pool
from onnxfix.verification.reference.evaluator import Evaluator
from onnxfix.verification.request import Evidence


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
    """Repair again. What a runtime itself says replaces its profile."""
    live = {prober.release for prober in probers}
    others = (knowledge for knowledge in job.target.knowledge if knowledge.release not in live)
    return Job.run(job.source, job.options, replace(job.target, knowledge=(*others, *probers)))


def _has_dynamic_sizes(job: Job) -> bool:
    graph = job.source.load().graph
    shapes = {value: dims(value) for value in graph.inputs} | frozen_inputs(graph, job.options.freeze_shapes)
    return any(shape is None or not all(isinstance(size, int) for size in shape) for shape in shapes.values())

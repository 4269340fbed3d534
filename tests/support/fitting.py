"""Runs `fit` in this process without tracking, which is the fastest way to get a trained model."""

from dataclasses import dataclass, replace

import safetensors.torch

from orchestrator.config.resolution import compose_run
from orchestrator.driver.listener import RunListener
from orchestrator.driver.preparation import prepare_job
from orchestrator.inference.bundle import WEIGHTS_FILE
from orchestrator.protocol import (
    CheckpointEvent,
    JobResult,
    MetricsLoggedEvent,
    TrainingJob,
    ValidationEvent,
)
from orchestrator.storage.local import write_directory_atomically
from orchestrator.training.fit import fit


@dataclass
class FitRecord:
    """The result of one job, and the events that it sent."""

    job: TrainingJob
    result: JobResult
    events: list

    @property
    def validations(self):
        return [event for event in self.events if isinstance(event, ValidationEvent)]

    @property
    def checkpoints(self):
        return [event.content for event in self.events if isinstance(event, CheckpointEvent)]

    @property
    def points(self):
        """The metric points that MLflow would store, except for throughput."""
        return {
            (type(event).__name__, event.number): (event.step, event.metrics)
            for event in reversed(self.events)
            if isinstance(event, ValidationEvent | MetricsLoggedEvent)
        }

    def get_curve(self, name):
        return [validation.metrics[name] for validation in self.validations]

    @property
    def weights(self):
        return safetensors.torch.load(self.result.bundle[WEIGHTS_FILE])

    def save(self, directory):
        """Write the bundle to `directory`, and return that path."""
        return write_directory_atomically(directory, self.result.bundle)


def assert_resume_matches(resumed, uninterrupted):
    """Assert that `resumed` has bitwise the same result and metrics as `uninterrupted`."""
    assert resumed.result.status == uninterrupted.result.status, resumed.result.traceback
    assert resumed.result.reason == uninterrupted.result.reason
    if uninterrupted.result.best:
        assert resumed.result.best.metrics == uninterrupted.result.best.metrics
        assert resumed.result.bundle[WEIGHTS_FILE] == uninterrupted.result.bundle[WEIGHTS_FILE]
    assert resumed.points == {key: uninterrupted.points.get(key) for key in resumed.points}


def build_job(*overrides):
    return prepare_job(compose_run(list(overrides)), RunListener())


def run_fit(*overrides, on_event=lambda event: None, **options):
    """Train one job. `on_event` may return a stop reason. `options` go to `run_packed_fit`."""
    return run_packed_fit([overrides], lambda number, event: on_event(event), **options)[0]


def build_pack(members):
    jobs = [build_job(*overrides) for overrides in members]
    return tuple(replace(job, number=number) for number, job in enumerate(jobs))


def run_packed_fit(
    members, on_event=lambda number, event: None, checkpoint=None, communicator=None
):
    """Train one pack, with a list of overrides for each of `members`, and return their records."""
    first, *others = build_pack(members)
    pack = (replace(first, checkpoint=checkpoint), *others)
    events = [[] for _ in pack]

    def record_events(batch):
        for number, event in batch.items():
            events[number].append(event)
        stop_reasons = {number: on_event(number, event) for number, event in batch.items()}
        return {number: reason for number, reason in stop_reasons.items() if reason}

    results = fit(pack, record_events, communicator)
    # A job that ended early sent its result as its last event.
    return [
        FitRecord(
            job, results.get(job.number) or (job_events.pop() if job_events else None), job_events
        )
        for job, job_events in zip(pack, events, strict=True)
    ]

"""The entry points of training: `fit`, and the test loop of a user's LightningModule.

One `fit` serves a local run, a DDP rank, a trial, a packed trial and a resumed one, so they cannot
drift apart. Parity tests hold their metrics equal.
"""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Any, override

import pytorch_lightning as pl
import torch

from orchestrator.errors import is_out_of_memory
from orchestrator.inference.bundle import load_weights
from orchestrator.protocol import (
    EventChannel,
    EventEmitter,
    FileSkippedEvent,
    JobResult,
    MessageEvent,
    Pack,
    TrainingJob,
    format_out_of_memory_hint,
)
from orchestrator.training.ddp.communicator import Communicator
from orchestrator.training.loaders import PreparedDataLoaders
from orchestrator.training.pack_queue import PackQueue
from orchestrator.training.plan import apply_plan, choose_plan
from orchestrator.training.preflight import build_components, overrides_hook
from orchestrator.training.process_state import preserve_rng_state
from orchestrator.training.reporting import StopTraining
from orchestrator.training.session import train_trials
from orchestrator.training.trainer import (
    build_trainer,
    suppress_lightning_output,
    use_lightning_seed,
)
from orchestrator.training.trial_state import TrialState
from orchestrator.training.user_hooks import prepend_fit_setup, serialize_prepare_data
from orchestrator.usercode.importing import activate_snapshot


def fit(
    pack: Pack, channel: EventChannel, communicator: Communicator | None = None
) -> dict[int, JobResult]:
    """Train the jobs of `pack`, and send their events through `channel`.

    Return the results of the jobs that ran until the end of the pack, by job number. A job that
    ends earlier sends its result as an event. An exception becomes a failed result, which still
    has the best weights so far. A pack that runs out of memory is split in halves, which are
    trained one after the other.
    """
    communicator = communicator or Communicator()
    queue = PackQueue(pack, communicator.wrap_channel(channel))
    results: dict[int, JobResult] = {}
    is_interrupted = False
    while queue.pending:
        if results and not is_interrupted:
            channel(results)  # before the next checkpoint, which omits these jobs
            results = {}
        trials = [TrialState(job) for job in pack]
        pack_result = _train_next_subpack(pack, trials, queue, communicator, is_interrupted)
        if pack_result is None:
            numbers = [trial.job.number for trial in trials]
            message = f"Out of memory. Splitting its pack of {len(numbers)} trials."
            channel({numbers[0]: MessageEvent(message)})
            queue.split_current(numbers)
            trials.clear()
            gc.collect()
            torch.cuda.empty_cache()
            continue
        is_interrupted = pack_result.status == "interrupted"
        results |= {t.job.number: t.build_result(t.result or pack_result) for t in trials}
    return results


def _train_next_subpack(
    pack: Pack,
    trials: list[TrialState],
    queue: PackQueue,
    communicator: Communicator,
    is_interrupted: bool,
) -> JobResult | None:
    """Train the next subpack of `queue`, and leave its unreported trials in `trials`.

    Return the result for the trials that have none, or None if the subpack must be split.
    """
    try:
        with activate_snapshot(pack[0].code), suppress_lightning_output():
            checkpoint = queue.start_next(trials)
            if is_interrupted:  # during an earlier subpack, so only load the best weights
                if checkpoint:
                    for trial in trials:
                        trial.load_state_dict(checkpoint["monitor"]["members"][trial.job.number])
                return JobResult("interrupted")
            with use_lightning_seed(trials[0].job.spec.seed):
                train_trials(
                    pack,
                    trials,
                    checkpoint,
                    lambda events: queue.forward_events(events, trials),
                    communicator,
                )
    except StopTraining as stop:
        return stop.result
    except BaseException as error:
        if is_out_of_memory(error) and len(trials) > 1:
            return None
        result = JobResult.from_exception(error)
        if is_out_of_memory(error):
            hint = format_out_of_memory_hint(pack[0].spec)
            result = replace(result, reason=f"Out of memory. {hint}")
        for trial in trials:
            trial.result = None  # the error takes precedence
        return result
    return JobResult("finished")


def run_test_loop(job: TrainingJob, bundle: Path, emit: EventEmitter) -> dict[str, float]:
    """Test a new instance of the user's LightningModule with the weights in `bundle`.

    Return the logged metrics with a `test_` prefix, or {} if there is no `test_step` or test data.
    """
    with (
        activate_snapshot(job.code),
        suppress_lightning_output(),
        preserve_rng_state(),
        use_lightning_seed(job.spec.seed),
    ):
        components, communicator = build_components(job.spec, job.manifest), Communicator()
        module, plan = components.network, choose_plan(job, components)
        if job.data is None:
            has_test_data = overrides_hook(components.datamodule or module, "test_dataloader")
        else:
            has_test_data = job.data.manifest.get_sample_count("test") > 0
        if not (has_test_data and overrides_hook(module, "test_step")):
            return {}
        data_arguments: dict[str, Any] = {"datamodule": components.datamodule}
        if job.data is not None:
            loaders = PreparedDataLoaders(
                job.spec,
                job.data,
                module,
                plan.device,
                lambda file: emit(FileSkippedEvent(file)),
                communicator,
            )
            data_arguments = {"dataloaders": loaders.build_evaluation_loader("test")}
        serialize_prepare_data(components)
        prepend_fit_setup(components)
        with apply_plan(plan):
            callback = _LoadWeightsCallback(bundle)
            trainer = build_trainer(job, components, plan, callback, communicator)
            metrics_by_loader = trainer.test(module, verbose=False, **data_arguments)
    return {
        name if name.startswith("test") else f"test_{name}": value
        for metrics in metrics_by_loader
        for name, value in metrics.items()
    }


class _LoadWeightsCallback(pl.Callback):
    """Loads a bundle's weights when the test starts, because `setup` may create layers."""

    def __init__(self, bundle: Path) -> None:
        self._bundle = bundle

    @override
    def on_test_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        load_weights(pl_module, self._bundle)

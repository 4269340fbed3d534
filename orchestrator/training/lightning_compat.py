"""All uses of the private API of Lightning (both of its packages) and of TorchMetrics.

This covers names that start with an underscore, and the undocumented loop objects under
`Trainer.fit_loop`. Every assignment first checks that the name exists, so a rename in a new
release raises an error and does not silently disable a feature.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from functools import reduce, wraps
from itertools import islice
from types import ModuleType
from typing import Any

import torch

from orchestrator.errors import OrchestratorError

# The releases whose `self.log` and optimization loop the parity tests compare with ours.
VERIFIED_VERSIONS = ("2.6.",)

MethodSlot = tuple[Any, str]  # an object, and the name of one of its methods
LoggedMetricStates = dict[str, dict[str, torch.Tensor]]  # by logged key, then by state name

_EPOCH_LOOP = "fit_loop.epoch_loop"
_OPTIMIZATION = f"{_EPOCH_LOOP}.automatic_optimization"
# A checkpoint stores these in this order.
_PROGRESS_COUNTERS = (
    "fit_loop.epoch_progress",
    f"{_EPOCH_LOOP}.batch_progress",
    f"{_EPOCH_LOOP}.scheduler_progress",
    f"{_OPTIMIZATION}.optim_progress",
    f"{_EPOCH_LOOP}.manual_optimization.optim_step_progress",
    f"{_EPOCH_LOOP}.val_loop.batch_progress",
)
CHECKPOINTING_ATTRIBUTES = (
    *_PROGRESS_COUNTERS,
    "_checkpoint_connector._loaded_checkpoint",
    "_checkpoint_connector.restore_callbacks",
    "_checkpoint_connector.restore_model",
    "_checkpoint_connector.restore_optimizers_and_schedulers",
    "_logger_connector._callback_metrics",
    "fit_loop._data_fetcher",
    f"{_EPOCH_LOOP}._batches_that_stepped",
    f"{_EPOCH_LOOP}._results.update_metrics",
    f"{_EPOCH_LOOP}.batch_progress.current.ready",
)
_ACCELERATION_ATTRIBUTES = (
    "_results",
    "_data_connector._datahook_selector.get_instance",
    "_logger_connector._current_fx",
    "_logger_connector.should_reset_tensors",
    "lightning_module._current_fx_name",
    f"{_EPOCH_LOOP}._build_kwargs",
    f"{_EPOCH_LOOP}._results._extract_batch_size",
    f"{_EPOCH_LOOP}._results.dataloader_idx",
    f"{_EPOCH_LOOP}._results.update_metrics",
    f"{_EPOCH_LOOP}.val_loop._build_step_args_from_hook_kwargs",
    f"{_OPTIMIZATION}._skip_backward",
    f"{_OPTIMIZATION}.optim_progress.optimizer.step",
    f"{_OPTIMIZATION}.optim_progress.optimizer.zero_grad",
    f"{_OPTIMIZATION}.output_result_cls.from_training_step_output",
    f"{_OPTIMIZATION}.run",
)


class LoopStage(Enum):
    """A method of Lightning's loops, as a path from the trainer."""

    FIT = "fit_loop.run"
    EPOCH_START = "fit_loop.on_advance_start"  # calls the `on_train_epoch_start` hooks
    EPOCH = f"{_EPOCH_LOOP}.run"  # the batches and validations of one epoch
    LOADER_START = f"{_EPOCH_LOOP}.on_run_start"  # creates the epoch's data iterator
    BATCH = f"{_EPOCH_LOOP}.advance"  # fetches one batch and trains on it
    FIT_END = "fit_loop.on_run_end"  # calls the `on_train_end` hooks


def is_verified_version(lightning: ModuleType) -> bool:
    return str(lightning.__version__).startswith(VERIFIED_VERSIONS)


def check_trainer_attributes(trainer: Any) -> None:
    """Raise before training starts if `trainer` lacks a name that saving or resuming needs."""
    for path in CHECKPOINTING_ATTRIBUTES:
        _get_attribute(trainer, path)


def wrap_method(owner: Any, path: str, decorator: Callable[[Any], Any]) -> None:
    """Replace the method at the dotted `path` from `owner` by `decorator(method)`.

    Only that instance changes; its class does not.
    """
    _set_attribute(owner, path, decorator(_get_attribute(owner, path)))


def wrap_loop_stage(
    trainer: Any, stage: LoopStage, create_context: Callable[[], AbstractContextManager[object]]
) -> None:
    """Run each call of `stage` inside `create_context()`. A later wrapper encloses earlier ones.

    Lightning has no hook at a point where a batch or an epoch is completely finished.
    """

    def decorate(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def run_in_context(*args: Any, **kwargs: Any) -> Any:
            with create_context():
                return method(*args, **kwargs)

        return run_in_context

    wrap_method(trainer, stage.value, decorate)


@contextmanager
def override_method(slot: MethodSlot, replacement: Callable[..., Any]) -> Iterator[None]:
    """Shadow the method in `slot` with an instance attribute, until the block ends."""
    owner, name = slot
    _get_attribute(owner, name)
    attributes: dict[str, Any] = owner.__dict__
    previous = attributes.get(name)
    attributes[name] = replacement
    try:
        yield
    finally:
        # If the user's code assigned another method during the block, keep that one.
        if attributes.get(name) is replacement:
            del attributes[name]
            if previous is not None:
                attributes[name] = previous


def disable_sigterm_handling(trainer: Any) -> None:
    """Disable the SIGTERM handler of `trainer`, which would exit without a checkpoint.

    Also disable the broadcast with which DDP ranks poll for that signal at every step.
    """
    _set_attribute(trainer, "_signal_connector.register_signal_handlers", lambda: None)
    _set_attribute(trainer, f"{_EPOCH_LOOP}._broadcast_sigterm_tensor", lambda: None)


# Loop position. `check_trainer_attributes` has checked the names that are read directly.


def get_epoch_batch_count(trainer: Any) -> int:
    """Return the number of training batches started in the current epoch."""
    count: int = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    return count


def get_progress_counters(trainer: Any) -> tuple[list[dict[str, Any]], int]:
    """Return the states of the loops' progress counters, and the step that loggers receive."""
    states = [_get_attribute(trainer, path).state_dict() for path in _PROGRESS_COUNTERS]
    return states, trainer.fit_loop.epoch_loop._batches_that_stepped


def set_progress_counters(trainer: Any, states: list[dict[str, Any]], logging_step: int) -> None:
    for path, state in zip(_PROGRESS_COUNTERS, states, strict=True):
        _get_attribute(trainer, path).load_state_dict(state)
    _set_attribute(trainer, f"{_EPOCH_LOOP}._batches_that_stepped", logging_step)


def discard_batches(trainer: Any, batch_count: int) -> None:
    """Fetch the next `batch_count` training batches, and drop them."""
    fetcher = trainer.fit_loop._data_fetcher
    # `iter(fetcher)` would restart the data loader.
    for _ in islice(iter(lambda: next(fetcher), object()), batch_count):
        pass


def mark_batches_fetched(trainer: Any, batch_count: int) -> None:
    """Account for `batch_count` batches that the loader skips, so the epoch ends on time."""
    path = "fit_loop._data_fetcher.fetched"
    _set_attribute(trainer, path, _get_attribute(trainer, path) + batch_count)


def reload_checkpoint(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Load the module, callbacks, optimizers and schedulers from `checkpoint` during a fit."""
    connector = trainer._checkpoint_connector
    _set_attribute(trainer, "_checkpoint_connector._loaded_checkpoint", checkpoint)
    connector.restore_model()
    connector.restore_callbacks()
    connector.restore_optimizers_and_schedulers()
    connector._loaded_checkpoint = {}


# Values of `self.log`. Lightning neither checkpoints its accumulators nor reduces them over ranks.


def get_cached_callback_metrics(trainer: Any) -> dict[str, torch.Tensor]:
    """Return the mutable dict behind `trainer.callback_metrics`.

    Reading that property would compute the epoch's metrics before the epoch ends.
    """
    metrics: dict[str, torch.Tensor] = trainer._logger_connector._callback_metrics
    return metrics


def get_logged_metrics(trainer: Any) -> LoggedMetricStates:
    """Return the values that `self.log(on_epoch=True)` has accumulated in this training epoch."""
    return {
        key: {name: value.cpu() for name, value in metric.metric_state.items()}
        for key, metric in _get_attribute(trainer, f"{_EPOCH_LOOP}._results").items()
        if _get_attribute(metric, "is_tensor")
        and _get_attribute(metric, "meta.on_epoch")
        and not _get_attribute(metric, "has_reset")
    }


def restore_logged_metrics(trainer: Any, states: LoggedMetricStates) -> None:
    """Continue the current epoch's accumulators from `states`, which this function consumes.

    Lightning creates an accumulator when its key is first logged, so most are restored then.
    """
    results, epoch = _get_attribute(trainer, f"{_EPOCH_LOOP}._results"), trainer.current_epoch

    def restore(key: str) -> None:
        if state := states.pop(key, None):
            _set_accumulator_state(results[key], state)

    def decorate(update_metrics: Callable[..., None]) -> Callable[..., None]:
        def restore_and_update(key: str, value: Any, batch_size: int) -> None:
            if trainer.current_epoch == epoch:
                restore(key)
            update_metrics(key, value, batch_size)

        return restore_and_update

    for key in results:
        restore(key)
    wrap_method(results, "update_metrics", decorate)


def reduce_logged_metrics(trainer: Any, states_by_rank: list[LoggedMetricStates]) -> None:
    """Set each accumulator to its reduction over all ranks, unless it has `sync_dist=True`."""
    for key, metric in _get_attribute(trainer, f"{_EPOCH_LOOP}._results").items():
        states = [rank_states[key] for rank_states in states_by_rank if key in rank_states]
        if not states or _get_attribute(metric, "meta.sync.should"):
            continue
        is_mean = _get_attribute(metric, "meta.is_mean_reduction")
        combine = torch.sum if is_mean else _get_attribute(metric, "meta.reduce_fx")
        reduced = {name: combine(torch.stack([s[name] for s in states])) for name in states[0]}
        _set_accumulator_state(metric, reduced)
        _set_attribute(metric, "_computed", None)


def _set_accumulator_state(metric: Any, state: dict[str, torch.Tensor]) -> None:
    device = _get_attribute(metric, "value").device
    for name, value in state.items():
        _set_attribute(metric, name, value.to(device))


# TorchMetrics


def get_metric_state(metric: Any) -> dict[str, Any]:
    """Return the state of a `torchmetrics.Metric`, which its `state_dict` omits by default."""
    return {**metric.metric_state, "_update_count": metric.update_count}


def set_metric_state(metric: Any, state: dict[str, Any]) -> None:
    _get_attribute(metric, "_update_count", "TorchMetrics")
    for name, value in state.items():
        setattr(metric, name, value)


def is_metric_synced(metric: Any) -> bool:
    """Return True if `metric.compute()` reduces the state over all ranks."""
    return bool(_get_attribute(metric, "_to_sync", "TorchMetrics"))


def set_metric_synced(metric: Any, is_synced: bool) -> None:
    _set_attribute(metric, "_to_sync", is_synced, "TorchMetrics")
    metric.sync_on_compute = is_synced


# The per-step fast paths of `training.acceleration`


class LightningInternals:
    """The internals of a trainer with an attached module. The constructor checks every name."""

    def __init__(self, trainer: Any) -> None:
        for path in _ACCELERATION_ATTRIBUTES:
            _get_attribute(trainer, path)
        epoch_loop = trainer.fit_loop.epoch_loop
        self._trainer = trainer
        self._module_attributes = vars(trainer.lightning_module)
        self._logger_connector = trainer._logger_connector
        self._optimization = epoch_loop.automatic_optimization
        self.optimization_slot: MethodSlot = self._optimization, "run"
        self.training_arguments_slot: MethodSlot = epoch_loop, "_build_kwargs"
        self.validation_arguments_slot: MethodSlot = (
            epoch_loop.val_loop,
            "_build_step_args_from_hook_kwargs",
        )
        self.data_hook_owner_slot: MethodSlot = (
            trainer._data_connector._datahook_selector,
            "get_instance",
        )
        self.step_progress = self._optimization.optim_progress.optimizer.step
        self.zero_grad_progress = self._optimization.optim_progress.optimizer.zero_grad
        # Returns an object with `closure_loss` (with its graph), `loss` (detached) and `asdict`.
        self.parse_step_output: Callable[[Any], Any] = (
            self._optimization.output_result_cls.from_training_step_output
        )

    def is_backward_skipped(self) -> bool:
        """Return True during the batch norm epoch of `StochasticWeightAveraging`."""
        return bool(self._optimization._skip_backward)

    def get_hook_name(self) -> str | None:
        """Return the name of the running hook, which selects the defaults of `self.log`."""
        name: str | None = self._module_attributes["_current_fx_name"]
        return name

    def set_hook_name(self, name: str | None) -> None:
        self._module_attributes["_current_fx_name"] = name  # nn.Module.__setattr__ is slow

    def find_logged_metric(self, name: str, add_dataloader_idx: bool) -> tuple[Any, str] | None:
        """Return the collection and key that accumulate `name` in the running hook.

        Return None if `name` has not been logged there, or if the collection is due for a reset.
        """
        results, hook_name = self._trainer._results, self.get_hook_name()
        if results is None or self._logger_connector.should_reset_tensors(hook_name):
            return None
        key = f"{hook_name}.{name}"
        if add_dataloader_idx and results.dataloader_idx is not None:
            key += f".{results.dataloader_idx}"
        return (results, key) if key in results else None

    def update_logged_metric(
        self, results: Any, key: str, value: Any, batch_size: int | None
    ) -> None:
        metric = results[key]
        batch_size = results._extract_batch_size(metric, batch_size, metric.meta)
        results.update_metrics(key, value, batch_size)
        self._logger_connector._current_fx = self.get_hook_name()


def _get_attribute(owner: Any, path: str, library: str = "Lightning") -> Any:
    try:
        return reduce(getattr, path.split("."), owner)
    except AttributeError:
        raise OrchestratorError(
            f"This release of {library} has no {type(owner).__name__}.{path}, which orchestrator "
            "uses. Upgrade orchestrator, or install Lightning 2.6.6 and TorchMetrics 1.9.0."
        ) from None


def _set_attribute(owner: Any, path: str, value: Any, library: str = "Lightning") -> None:
    _get_attribute(owner, path, library)
    *parent_names, name = path.split(".")
    setattr(reduce(getattr, parent_names, owner), name, value)

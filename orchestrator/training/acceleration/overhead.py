"""Replaces Lightning's most expensive per-step methods on the trainer's objects, for each epoch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torchmetrics import Metric

from orchestrator.training.lightning_compat import (
    LightningInternals,
    LoopStage,
    MethodSlot,
    is_verified_version,
    override_method,
    wrap_loop_stage,
)
from orchestrator.training.torch_compat import get_capture_check_names

MethodReplacement = tuple[MethodSlot, Callable[..., Any]]

# `DirectStep` skips these hooks, so it applies only if none of them is overridden.
_CALLBACK_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_MODULE_HOOKS = (
    *_CALLBACK_HOOKS,
    *("backward", "optimizer_step", "optimizer_zero_grad"),
    *("configure_gradient_clipping", "clip_gradients"),
)
_TRANSFER_HOOKS = ("transfer_batch_to_device", "on_after_batch_transfer")
_NO_PROFILING = nullcontext()


def reduce_step_overhead(trainer: Any, lightning: ModuleType) -> None:
    """Apply the replacements during each training epoch of `trainer`.

    They are chosen after the epoch's start hooks, which may add callbacks or swap optimizers, and
    removed when the epoch ends or raises.
    """
    if not is_verified_version(lightning):
        return

    @contextmanager
    def apply_replacements() -> Iterator[None]:
        with ExitStack() as stack:
            for slot, replacement in list(_choose_replacements(trainer, lightning)):
                stack.enter_context(override_method(slot, replacement))
            yield

    wrap_loop_stage(trainer, LoopStage.EPOCH, apply_replacements)


def _choose_replacements(trainer: Any, lightning: ModuleType) -> Iterator[MethodReplacement]:
    internals, module = LightningInternals(trainer), trainer.lightning_module
    module_base, device = lightning.LightningModule, trainer.strategy.root_device
    yield internals.data_hook_owner_slot, cache(getattr(*internals.data_hook_owner_slot))
    yield from _cache_step_signatures(internals)
    if _inherits_hooks(module, module_base, ["log"]):
        yield (module, "log"), CachedLog(module, internals)
    if _inherits_hooks(module, module_base, _TRANSFER_HOOKS) and (
        trainer.datamodule is None
        or _inherits_hooks(trainer.datamodule, lightning.LightningDataModule, _TRANSFER_HOOKS)
    ):
        transfer = partial(_transfer_batch, device, trainer.strategy.batch_to_device)
        yield (trainer.strategy, "batch_to_device"), transfer
    if device.type == "cpu":
        # Without a GPU, PyTorch's check tries to load the NVIDIA driver library at every step.
        for optimizer in trainer.optimizers:
            for name in get_capture_check_names(optimizer):
                yield (optimizer, name), lambda: None
    if type(trainer.profiler) is lightning.profilers.PassThroughProfiler:
        yield (trainer.profiler, "profile"), lambda action_name: _NO_PROFILING
        if _supports_direct_step(trainer, lightning):
            step = DirectStep(trainer, internals, getattr(*internals.optimization_slot))
            yield internals.optimization_slot, step


def _supports_direct_step(trainer: Any, lightning: ModuleType) -> bool:
    return (
        type(trainer.strategy) is lightning.strategies.SingleDeviceStrategy
        and trainer.precision in ("32-true", "bf16-mixed")
        and _inherits_hooks(trainer.lightning_module, lightning.LightningModule, _MODULE_HOOKS)
        and all(
            _inherits_hooks(callback, lightning.Callback, _CALLBACK_HOOKS)
            for callback in trainer.callbacks
        )
    )


def _inherits_hooks(owner: object, base: type, names: Iterable[str]) -> bool:
    """Return True if `owner` overrides none of the methods `names` of `base`.

    Compare by qualified name, because a callback may come from the other Lightning package.
    """

    def is_inherited(name: str) -> bool:
        function = getattr(getattr(owner, name), "__func__", None)
        return (
            function is not None
            and not hasattr(function, "__wrapped__")
            and function.__qualname__ == getattr(base, name).__qualname__
            and function.__module__.startswith(("pytorch_lightning.", "lightning.pytorch."))
        )

    return all(map(is_inherited, names))


def _cache_step_signatures(internals: LightningInternals) -> Iterator[MethodReplacement]:
    """Inspect the signatures of `training_step` and `validation_step` once, not at every step."""
    build_training_arguments = getattr(*internals.training_arguments_slot)
    build_validation_arguments = getattr(*internals.validation_arguments_slot)
    takes_batch_index = "batch_idx" in build_training_arguments({}, None, 0)

    def get_training_arguments(arguments: dict[str, Any], batch: Any, batch_idx: int) -> Any:
        arguments["batch"] = batch
        if takes_batch_index:
            arguments["batch_idx"] = batch_idx
        return arguments

    @cache
    def get_validation_names(names: tuple[str, ...], hook_name: str) -> Any:
        return build_validation_arguments({name: name for name in names}, hook_name)

    def get_validation_arguments(arguments: dict[str, Any], hook_name: str) -> tuple[Any, ...]:
        return tuple(arguments[name] for name in get_validation_names(tuple(arguments), hook_name))

    yield internals.training_arguments_slot, get_training_arguments
    yield internals.validation_arguments_slot, get_validation_arguments


def _transfer_batch(
    root_device: torch.device,
    lightning_transfer: Callable[..., Any],
    batch: Any,
    device: torch.device | None = None,
    dataloader_idx: int = 0,
) -> Any:
    """Move a flat list of tensors directly, and leave any other `batch` to `lightning_transfer`."""
    if device is None and type(batch) is list and all(type(t) is torch.Tensor for t in batch):
        is_cuda = root_device.type == "cuda"
        return [tensor.to(root_device, non_blocking=is_cuda) for tensor in batch]
    return lightning_transfer(batch, device, dataloader_idx)


class CachedLog:
    """A `self.log` that validates each distinct call once; Lightning does so at every step.

    A new call goes to Lightning's `log`, and a repeated one directly to its accumulator.
    """

    def __init__(self, module: Any, internals: LightningInternals) -> None:
        self._module, self._internals = module, internals
        self._lightning_log = module.log
        # By collection and key: the description of the last call that Lightning accepted.
        self._accepted_calls: dict[tuple[int, str], object] = {}

    def __call__(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        if args or torch.compiler.is_compiling():
            self._lightning_log(name, value, *args, **options)
            return
        batch_size = options.pop("batch_size", None)
        description = _describe_value(value)
        accumulator = self._internals.find_logged_metric(
            name, options.get("add_dataloader_idx", True)
        )
        if description is None or accumulator is None:
            self._lightning_log(name, value, batch_size=batch_size, **options)
            return
        results, key = accumulator
        call = description, options, batch_size is None
        if self._accepted_calls.get((id(results), key)) == call:
            self._internals.update_logged_metric(
                results, key, self._convert_value(value), batch_size
            )
        else:
            self._lightning_log(name, value, batch_size=batch_size, **options)
            self._accepted_calls[id(results), key] = call

    def __reduce__(self) -> tuple[Any, ...]:
        """Give copies of the module, such as those for weight averaging, the original `log`."""
        return partial, (type(self._module).log, self._module)

    def _convert_value(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach().clone().squeeze()
        if isinstance(value, Metric):
            return value
        is_double = torch.get_default_dtype() == torch.float64
        dtype = torch.float64 if is_double else torch.float32
        return torch.tensor(value, dtype=dtype, device=self._module.device)


def _describe_value(value: object) -> object:
    """Return the properties of `value` that Lightning validates, or None if it must handle it."""
    if isinstance(value, torch.Tensor):
        return value.device if value.numel() == 1 else None
    if isinstance(value, Metric):
        return id(value), value.device
    return "number" if isinstance(value, int | float) else None


class DirectStep:
    """Lightning's automatic optimization, with the same operations but without hook dispatch."""

    def __init__(
        self, trainer: Any, internals: LightningInternals, lightning_step: Callable[..., Any]
    ) -> None:
        self._trainer, self._internals = trainer, internals
        self._lightning_step = lightning_step

    def __call__(self, optimizer: Any, batch_idx: int, arguments: Mapping[str, Any]) -> Any:
        trainer, internals = self._trainer, self._internals
        # Callbacks can change both conditions during a fit.
        if trainer.accumulate_grad_batches != 1 or internals.is_backward_skipped():
            return self._lightning_step(optimizer, batch_idx, arguments)
        results = []

        def closure() -> Any:
            results.append(self._compute_gradients(optimizer, arguments))
            if trainer.gradient_clip_val:
                trainer.lightning_module.clip_gradients(optimizer)
            return results[-1].loss

        outer_hook_name = internals.get_hook_name()
        internals.step_progress.increment_ready()
        optimizer.step(closure=closure)
        internals.step_progress.increment_completed()
        internals.set_hook_name(outer_hook_name)
        if not results:
            raise RuntimeError(
                f"{type(optimizer).__name__}.step did not call its closure, so training_step did "
                "not run. Call closure() in step."
            )
        result = results.pop()
        return {} if result.loss is None else result.asdict()

    def _compute_gradients(self, optimizer: Any, arguments: Mapping[str, Any]) -> Any:
        internals = self._internals
        with torch.enable_grad():
            internals.set_hook_name("training_step")
            output = self._trainer.strategy.training_step(*arguments.values())
            result = internals.parse_step_output(output)
            internals.zero_grad_progress.increment_ready()
            internals.zero_grad_progress.increment_started()
            optimizer.zero_grad()
            internals.zero_grad_progress.increment_completed()
            if result.closure_loss is not None:
                internals.set_hook_name("backward")
                result.closure_loss.backward()
        internals.set_hook_name("optimizer_step")
        return result

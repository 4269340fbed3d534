"""Checks that a stacked or compiled network computes the same results as the eager network.

`find_vmap_incompatibility` examines user code on the CPU, in training and evaluation mode.
`EquivalenceCheck` then compares the actual stack or compiled network, on its device and in its
precision.
"""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import FunctionType

import torch
from torch import nn

from orchestrator.data.manifest import Manifest
from orchestrator.errors import describe_root_cause, is_out_of_memory
from orchestrator.inference.bundle import copy_weights
from orchestrator.models.build import get_lightning_package
from orchestrator.protocol import TrainingJob
from orchestrator.spec.run import OptimSpec, RunSpec
from orchestrator.spec.target import TargetSpec
from orchestrator.training.loss import ClassificationLoss
from orchestrator.training.plan import ExecutionPlan
from orchestrator.training.process_state import preserve_rng_state
from orchestrator.training.step.capture import TensorSnapshot, compute_distance
from orchestrator.training.step.dropout import KEY_COUNT
from orchestrator.training.step.networks import NetworkGroup, SingleNetwork, collect_gradients
from orchestrator.training.step.stack import NetworkStack
from orchestrator.training.step.traits import build_seeded_network, inspect_network
from orchestrator.training.torch_compat import EXTRA_STATE_SUFFIX, MODULE_REGISTRY_NAMES
from orchestrator.usercode.importing import activate_snapshot

# The relative error that is allowed: a constant, plus a multiple of the error that the plan's
# precision causes in the eager network.
_TOLERANCE, _PRECISION_TOLERANCE = 0.02, 3
_FP16_LOSS_SCALE = 128
_CPU = torch.device("cpu")

PassResult = list[torch.Tensor]  # one member's logits, gradient and buffers, each flattened


@dataclass(frozen=True)
class EquivalenceCheck:
    """Compares a forward and backward pass on a synthetic batch, and restores all state."""

    plan: ExecutionPlan
    loss: ClassificationLoss
    batch_shape: tuple[int, ...]

    def compare_stack(self, stack: NetworkStack, spec: OptimSpec) -> str | None:
        """Return how the first or last member of `stack` differs from its network, or None."""
        rows = [0, stack.member_shape[0] - 1]
        try:
            for row, actual in zip(rows, self.run_pass(stack, rows), strict=True):
                network = copy.deepcopy(stack.get_network(row)).to(self.plan.device)
                if reason := self._compare_result(actual, SingleNetwork(network, spec)):
                    return reason
        except Exception as error:  # vmap does not support many operations
            if is_out_of_memory(error):
                raise
            return _describe_error(error)
        return None

    def compile_network(self, network: SingleNetwork) -> str | None:
        """Compile `network` and return None, or leave it uncompiled and return the reason."""
        self.run_pass(network, [0])  # an error of the network must not become a fallback
        try:
            network.compile(self.batch_shape[0])
            (actual,) = self.run_pass(network, [0])
            compiled, network.forward = network.forward, network.module
            reason = self._compare_result(actual, network)
            network.forward = compiled
        except Exception as error:  # the compiler may be missing, or not support the network
            reason = _describe_error(error)
        if reason:
            network.compile(None)
        return reason

    def _compare_result(self, actual: PassResult, reference: SingleNetwork) -> str | None:
        (expected,) = self.run_pass(reference, [0])
        if (error := _compute_relative_error(actual, expected)) <= _TOLERANCE:
            return None
        # In a deep network, rounding alone changes the gradient by more than any constant.
        fp32_check = replace(self, plan=replace(self.plan, precision="32"))
        (fp32_result,) = fp32_check.run_pass(reference, [0])
        rounding_error = _compute_relative_error(expected, fp32_result)
        max_error = _TOLERANCE + _PRECISION_TOLERANCE * rounding_error
        if _compute_relative_error(actual, fp32_result) <= max_error:
            return None
        return f"its results differ from the eager network's by {error:.0%}"

    def run_pass(self, networks: NetworkGroup, rows: list[int]) -> list[PassResult]:
        """Run a forward and backward pass, and return the results of the members at `rows`."""
        plan, generator = self.plan, torch.Generator().manual_seed(0)
        batch_size = self.batch_shape[0]
        features = torch.randn(self.batch_shape, generator=generator).to(plan.device)
        keys = torch.randint(KEY_COUNT, (batch_size,), generator=generator).to(plan.device)
        scale = _FP16_LOSS_SCALE if plan.precision == "16" else 1
        initial_state = TensorSnapshot(networks.get_buffers())
        try:
            with plan.allow_tf32():
                with plan.autocast():
                    logits = networks(features, keys if networks.has_dropout else None)
                (self.loss.compute(logits, keys % logits.shape[-1]).sum() * scale).backward()
            return [_collect_result(networks, logits.detach(), row, scale) for row in rows]
        finally:
            initial_state.restore()
            for block in networks.blocks:
                block.tensor.grad = None


def _collect_result(
    networks: NetworkGroup, logits: torch.Tensor, row: int, scale: int
) -> PassResult:
    member = row if networks.member_shape else ...
    gradients = [gradient / scale for gradient in collect_gradients(networks, row)]
    groups = [logits[member]], gradients, [buffer[member] for buffer in networks.get_buffers()]
    return [torch.cat([tensor.float().flatten() for tensor in group]) for group in groups if group]


def _compute_relative_error(actual: PassResult, expected: PassResult) -> float:
    def compute_error(values: torch.Tensor, target: torch.Tensor) -> float:
        norm = compute_distance(target, torch.zeros_like(target)).clamp(min=1e-12)
        return float(compute_distance(values, target) / norm)

    return max(compute_error(*pair) for pair in zip(actual, expected, strict=True))


def _describe_error(error: Exception) -> str:
    return f"it raised {type(error).__name__}: {describe_root_cause(error)[:200]}"


def find_vmap_incompatibility(jobs: Sequence[TrainingJob]) -> str | None:
    """Return why the networks of `jobs` cannot be stacked, or None if they can."""
    if (manifest := jobs[0].manifest) is None:
        return "its batches come from user-defined loaders"
    specs = list({(job.spec.seed, repr(job.spec.model)): job.spec for job in jobs}.values())
    with (
        activate_snapshot(jobs[0].code),
        preserve_rng_state(),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            _check_attributes(specs, manifest)
            has_different_seeds = len({spec.seed for spec in specs}) > 1
            if has_different_seeds and inspect_network(specs[0], manifest, _CPU).uses_global_rng:
                raise ValueError("it draws random numbers outside nn.Dropout layers")
            _check_results([specs[0], specs[-1]], manifest)
        except Exception as error:  # raised by vmap, the network or a check
            return str(error).partition("\n")[0][:200].rstrip(".") or type(error).__name__
    return None


def _check_attributes(specs: Sequence[RunSpec], manifest: Manifest) -> None:
    """Raise unless the networks differ only in weights, buffers and dropout rates.

    A stack runs the Python code and attributes of one network for all members.
    """
    first = build_seeded_network(specs[0], manifest)
    has_extra_state = any(EXTRA_STATE_SUFFIX in name for name in first.state_dict())
    if get_lightning_package(type(first)) or has_extra_state:
        raise TypeError("it is a LightningModule or defines get_extra_state")
    expected = _collect_attributes(first)
    for spec in specs[1:] if isinstance(specs[0].model, TargetSpec) else ():
        actual = _collect_attributes(build_seeded_network(spec, manifest))
        for name in sorted(actual.keys() | expected.keys()):
            if actual.get(name) != expected.get(name):
                raise ValueError(f"its {name.strip('.')} differs between trials")


def _collect_attributes(network: nn.Module) -> dict[str, object]:
    return {
        f"{path}.{name}": _make_comparable(value)
        for path, layer in network.named_modules()
        for name, value in (vars(layer) | {"class": type(layer)}).items()
        if name not in MODULE_REGISTRY_NAMES and not (type(layer) is nn.Dropout and name == "p")
    }


def _make_comparable(value: object) -> object:
    """Return a comparable form of `value`. Objects whose repr is an address compare unequal."""
    if isinstance(value, FunctionType):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, repr([closure, value.__defaults__])
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _check_results(specs: Sequence[RunSpec], manifest: Manifest) -> None:
    """Raise unless a stack reproduces the logits, gradients and saved weights of each network."""
    networks = [_build_perturbed_network(spec, manifest) for spec in specs]
    stack = NetworkStack(networks, specs[0].optim, _CPU)
    features, keys = torch.randn(4, *manifest.preprocessing.shape), torch.randint(KEY_COUNT, (4,))
    torch.default_generator.manual_seed(0)
    trained_logits = stack(features, keys)
    trained_logits.square().sum().backward()
    stack.module.eval()
    evaluated_logits = stack(features)
    for row, spec in enumerate(specs):
        single = SingleNetwork(network := _build_perturbed_network(spec, manifest), spec.optim)
        torch.default_generator.manual_seed(0)
        logits = single(features, keys)
        _check_close(trained_logits[row], logits)
        # This also raises for an unused parameter, which only a stack would decay.
        parameters = [block.tensor for block in single.blocks]
        expected = torch.autograd.grad(logits.square().sum(), parameters)
        gradients = collect_gradients(stack, row)
        _check_close(torch.cat(gradients), torch.cat([gradient.flatten() for gradient in expected]))
        _check_close(evaluated_logits[row], network.eval()(features))
        snapshot = stack.snapshot_weights(row)()
        for name, state in copy_weights(network).items():
            _check_close(snapshot[name], state)


@torch.no_grad()
def _build_perturbed_network(spec: RunSpec, manifest: Manifest) -> nn.Module:
    """Build the network with noise in its weights, because a zero layer would hide its inputs."""
    network = build_seeded_network(spec, manifest)
    for parameter in network.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.01)
    return network


def _check_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """Raise ValueError unless the tensors agree, relative to the largest value of `expected`."""
    max_error = 1e-3 * (expected.double().abs().max().item() if expected.numel() else 0) + 1e-6
    if actual.shape != expected.shape or not actual.allclose(expected, 0, max_error):
        raise ValueError("its results in a stack differ from its results outside one")

"""Saves and restores a pack that the built-in step trains.

The state is stored by job number, so it does not depend on how the trials were stacked.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from orchestrator.spec.target import TargetSpec
from orchestrator.training.checkpointing.module_state import (
    AttributeTracker,
    get_module_state,
    set_module_state,
)
from orchestrator.training.checkpointing.state import (
    CheckpointState,
    derive_seed,
    get_rng_state,
    seed_cpu_generators,
    set_rng_state,
)
from orchestrator.training.ddp.communicator import Communicator
from orchestrator.training.step.module import StepClassifier
from orchestrator.training.step.stack import NetworkStack
from orchestrator.training.trial_state import TrialState


class StepState:
    """The weights, optimizer states, training metrics and RNG state of a pack.

    To resume, call `load_state_dict` before the networks are stacked. Always call `attach` after.
    """

    def __init__(
        self,
        trials: Sequence[TrialState],
        networks: Mapping[int, nn.Module],
        communicator: Communicator,
        device: torch.device,
    ) -> None:
        """Keep a reference to `trials`, from which finished trials are removed during the fit."""
        self._trials, self._networks = trials, networks
        self._communicator, self._device = communicator, device
        self._pending_state: CheckpointState | None = None
        # Only the user's networks keep state outside their `state_dict`.
        self._attribute_trackers = {
            trial.job.number: AttributeTracker(networks[trial.job.number])
            for trial in trials
            if isinstance(trial.job.spec.model, TargetSpec)
        }

    def load_state_dict(self, state: CheckpointState) -> None:
        """Load the weights into the networks, and keep the rest of `state` for `attach`."""
        for number, network in self._networks.items():
            network.load_state_dict(state["members"][number]["weights"])
            set_module_state(network, state["members"][number]["module"], self._device)
        self._pending_state = state

    def attach(self, module: StepClassifier) -> None:
        """Seed the global generators, and restore any loaded optimizers, metrics and RNG state."""
        state, rank = self._pending_state, self._communicator.shard.rank
        self._module, self._networks, self._pending_state = module, {}, None
        if state:
            numbers = [trial.job.number for trial in self._trials]
            for number, (learner, row) in zip(numbers, module.member_rows, strict=True):
                learner.optimizer.load_state_dict(row, state["members"][number]["optimizer"])
            module.train_metrics.load_state_dict(state["totals"])
            saved_numbers = list(state["members"])
            module.train_metrics.select_members([saved_numbers.index(n) for n in numbers])
        # For random layers other than nn.Dropout. All trials of a pack with those share one seed.
        batch_count = module.train_metrics.total_batch_count
        seed = derive_seed(self._trials[0].job.spec.seed, rank, batch_count)
        seed_cpu_generators(seed)
        if self._device.type != "cpu":
            torch.manual_seed(seed)
        if state and rank < len(state["random"]):
            set_rng_state(state["random"][rank])

    def state_dict(self) -> CheckpointState:
        """Collect the state. Every rank must call this."""
        module, trial_states, stacked_numbers = self._module, {}, []
        module.flush_train_metrics()
        for trial, (learner, row) in zip(self._trials, module.member_rows, strict=True):
            number, network = trial.job.number, learner.networks.get_network(row)
            tracker, weights = self._attribute_trackers.get(number), network.state_dict()
            if isinstance(learner.networks, NetworkStack):
                stacked_numbers.append(number)
                # Saving the trial's best weights overwrites the tensors of `network`.
                weights = {name: tensor.clone() for name, tensor in weights.items()}
            trial_states[number] = {
                "weights": weights,
                "module": tracker and get_module_state(network, tracker),
                "optimizer": learner.optimizer.state_dict(row),
            }
        return {
            "members": trial_states,
            "stacked": stacked_numbers,
            "totals": module.train_metrics.state_dict(),
            "random": self._communicator.all_gather_object(get_rng_state()),
            "has_stopped": module.trainer.should_stop,
        }

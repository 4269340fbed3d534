"""Converts version 1 checkpoints of the built-in classifier into the format of `StepState`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from orchestrator.protocol import Pack
from orchestrator.spec.run import OptimSpec
from orchestrator.training.checkpointing.state import CheckpointState
from orchestrator.training.step.networks import get_trained_parameters

_NETWORK_PREFIX = "network."
# From the state names of torch's optimizers to those of `step.update_rules`.
_SLOT_NAMES = {
    "momentum_buffer": "velocity",
    "exp_avg": "mean",
    "exp_avg_sq": "square",
    "square_avg": "square",
    "acc_delta": "moved",
    "step": "steps",
}


def migrate_step_state(
    state: CheckpointState, pack: Pack, networks: Mapping[int, nn.Module]
) -> CheckpointState:
    """Convert `state` for the jobs in `networks`. `pack` must have all of the original jobs."""
    checkpoint, rank_states = state["lightning"], state["ranks"]
    trial_states: dict[int, CheckpointState | None]
    if is_stacked := "pack" in checkpoint:
        pack_indices, tensors, optimizer_state = checkpoint["pack"]
        numbers = [pack[index].number for index in pack_indices]
        trial_states = {
            number: _migrate_stacked_network(row, tensors, optimizer_state, networks[number])
            if number in networks
            else None
            for row, number in enumerate(numbers)
        }
    else:
        job, module_state = pack[0], rank_states[0]["module"]
        network = networks[job.number]
        trial_states = {
            job.number: _migrate_single_network(checkpoint, module_state, network, job.spec.optim)
        }
    return {
        "members": trial_states,
        "stacked": list(trial_states) if is_stacked else [],
        "totals": checkpoint["totals"],
        "random": [rank_state["dice"]["global"] for rank_state in rank_states],
    }


def _migrate_single_network(
    checkpoint: CheckpointState, module_state: CheckpointState, network: nn.Module, spec: OptimSpec
) -> CheckpointState:
    parameters = list(get_trained_parameters(network).values())
    indices = list(range(len(parameters)))
    if not spec.decay_biases:  # torch numbered the parameter group with weight decay first
        indices.sort(key=lambda index: parameters[index].ndim <= 1)
    slots = {
        indices[torch_index]: {_SLOT_NAMES[name]: t for name, t in state.items() if t is not None}
        for torch_index, state in checkpoint["optimizer_states"][0]["state"].items()
    }
    scaler_state = {}
    if torch_scaler := checkpoint.get("MixedPrecision"):
        scale, valid_steps = torch.tensor([torch_scaler["scale"], torch_scaler["_growth_tracker"]])
        scaler_state = {"scale": scale, "valid_steps": valid_steps}
    attributes = _strip_network_prefix(
        {f"{path}.{name}": value for (path, name), value in module_state["attributes"].items()}
    )
    network_state: CheckpointState = {
        key: _strip_network_prefix(values)
        for key, values in module_state.items()
        if key != "attributes"
    }
    network_state["attributes"] = {
        name.rpartition(".")[::2]: value for name, value in attributes.items()
    }
    return {
        "weights": _strip_network_prefix(checkpoint["state_dict"]),
        "module": network_state,
        "optimizer": {"parameters": slots, "scaler": scaler_state},
    }


def _migrate_stacked_network(
    row: int, tensors: CheckpointState, optimizer_state: CheckpointState, network: nn.Module
) -> CheckpointState:
    """Unpack `row` of a version 1 stack, where `tensors[""]` has all trained parameters, flat."""
    parameters = list(get_trained_parameters(network).values())

    def unflatten(flat: torch.Tensor) -> list[torch.Tensor]:
        chunks = flat[row].split([parameter.numel() for parameter in parameters])
        return [chunk.view(p.shape) for chunk, p in zip(chunks, parameters, strict=True)]

    # Match by position: a network without dropout layers has other names than the stack's template.
    untrained = [*(p for p in network.parameters() if not p.requires_grad), *network.buffers()]
    values = [*unflatten(tensors[""]), *(tensor[row] for name, tensor in tensors.items() if name)]
    for destination, value in zip([*parameters, *untrained], values, strict=True):
        destination.data.copy_(value)
    by_slot = {name: unflatten(flat) for name, flat in optimizer_state.items() if name != "steps"}
    slots = {
        index: {"steps": optimizer_state["steps"]}
        | {name: chunks[index] for name, chunks in by_slot.items()}
        for index in range(len(parameters))
    }
    return {
        "weights": network.state_dict(),
        "module": None,
        "optimizer": {"parameters": slots, "scaler": {}},
    }


def _strip_network_prefix(by_path: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of the Lightning module's `network`, under paths relative to it."""
    return {
        path[len(_NETWORK_PREFIX) :]: value
        for path, value in by_path.items()
        if f"{path}.".startswith(_NETWORK_PREFIX)
    }

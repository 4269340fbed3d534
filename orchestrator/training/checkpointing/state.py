"""Serialization of checkpoint state, and the state of the global random number generators."""

import io
import random
from typing import Any

import numpy as np
import torch

from orchestrator.protocol import TrainingJob

CheckpointState = dict[str, Any]


def serialize_checkpoint(state: CheckpointState) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def deserialize_checkpoint(content: bytes | None, job: TrainingJob) -> CheckpointState | None:
    """Load `content` onto the CPU.

    Arbitrary objects are unpickled only if `job` runs the user's code in any case.
    """
    if content is None:
        return None
    state: CheckpointState = torch.load(io.BytesIO(content), "cpu", weights_only=job.code is None)
    return state


def derive_seed(*entropy: int) -> int:
    """Return a 32-bit seed that depends on all of `entropy`."""
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def seed_cpu_generators(seed: int) -> None:
    """Seed Python, NumPy and torch's CPU generator.

    Unlike `seed_everything`, this does not import Lightning and skips the slower device seeding.
    """
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def get_rng_state() -> dict[str, Any]:
    """Return the state of the global generators, in types that `weights_only=True` can load."""
    algorithm, keys, *other_fields = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (algorithm, np.asarray(keys).tolist(), *other_fields),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def set_rng_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])

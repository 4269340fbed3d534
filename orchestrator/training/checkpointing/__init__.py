"""The worker's side of checkpoints: when to save one, what it contains, and how to resume from it.

A checkpoint is a dict. Its keys are a stored format, so they do not follow renames in the code.

| Key | Content | Written by |
|---|---|---|
| `monitor` | Counters, and each trial's best weights and stopping state | `PackProgress` |
| `plan` | The device, precision and compilation | `ExecutionPlan` |
| `has_stopped` | True if training has stopped early | `StepState`, `LoopState` |
| `members`, `totals`, ... | Weights and optimizers under the built-in step | `StepState` |
| `lightning`, `ranks`, ... | Lightning's checkpoint and the loop position | `LoopState` |

The driver stores and prunes the serialized checkpoints; see `CheckpointManager`.
"""

"""Code that the peers share: reading the task file of scripts/bench, and building from it."""

import json
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn


def read_task(file: str) -> SimpleNamespace:
    """Read the task. Its `rows` holds each split's sample indices, which all sides share."""
    return json.loads(Path(file).read_text(), object_hook=lambda keys: SimpleNamespace(**keys))


def build_network(task: SimpleNamespace) -> nn.Module:
    model, layers, channel_count = task.model, [], task.shape[0]
    for filters in getattr(model, "channels", ()):
        layers.append(
            nn.Conv2d(channel_count, filters, 3, padding=model.padding, bias=not model.batch_norm)
        )
        layers += [*[nn.BatchNorm2d(filters)] * model.batch_norm, nn.ReLU(), nn.MaxPool2d(2)]
        channel_count = filters
    layers.append(nn.Flatten())
    widths = [nn.Sequential(*layers)(torch.zeros(2, *task.shape)).shape[1], *model.hidden]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        layers += [nn.Dropout(model.dropout)] * (model.dropout > 0)
    if model.output == "sigmoid":  # cross-entropy over [0, z] is the binary one over z
        layers += [nn.Linear(widths[-1], 1), nn.ConstantPad1d((1, 0), 0)]
    else:
        layers.append(nn.Linear(widths[-1], task.classes))
    for layer in layers:
        if model.init == "xavier" and isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


def build_optimizer(task: SimpleNamespace, network: nn.Module, lr: float) -> torch.optim.Optimizer:
    optim = task.optim
    if optim.name in ("adam", "adamw"):
        optimizer_class = torch.optim.Adam if optim.name == "adam" else torch.optim.AdamW
        return optimizer_class(network.parameters(), lr, weight_decay=optim.weight_decay)
    nesterov = optim.name == "nesterov"
    return torch.optim.SGD(
        network.parameters(), lr, optim.momentum, weight_decay=optim.weight_decay, nesterov=nesterov
    )


def read_table(task: SimpleNamespace) -> tuple[torch.Tensor, torch.Tensor]:
    import pandas as pd

    table = pd.read_csv(task.data.path)
    labels = table.pop(task.data.target).astype("category").cat.codes
    inputs = table[task.data.columns or table.columns]
    missing_flags = inputs.isna().loc[:, lambda flags: flags.any()].add_suffix(" missing")
    inputs = pd.get_dummies(inputs.join(missing_flags)).astype("float32")
    training = inputs.iloc[task.rows.train]
    inputs = ((inputs - training.mean()) / training.std().replace(0, 1)).fillna(0)
    return torch.tensor(inputs.to_numpy()), torch.tensor(labels.to_numpy(), dtype=torch.long)


def print_epoch_end(number: int) -> None:
    """Print the line whose arrival time scripts/bench uses to time an epoch."""
    print(f"\nepoch {number}", file=sys.stderr, flush=True)


def compute_seconds_per_epoch(epoch_end_times: list[float]) -> float:
    """Return the mean time of the epochs after the first."""
    return (epoch_end_times[-1] - epoch_end_times[0]) / max(1, len(epoch_end_times) - 1)


def print_fastest(results: dict[int, dict[str, object]]) -> None:
    """Print the one of `results`, by setting, that has the shortest epoch, as JSON."""
    epoch_seconds = {setting: result["seconds_per_epoch"] for setting, result in results.items()}
    fastest = min(epoch_seconds, key=epoch_seconds.get)
    choice = {"setting": fastest, "seconds_per_epoch_by_setting": epoch_seconds}
    print("\n" + json.dumps(results[fastest] | choice))  # a progress bar may have left a line open

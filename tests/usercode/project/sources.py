"""A user's map-style datasets. They do not import orchestrator."""

import random
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, random_split


class Blobs(Dataset):
    """Three separable classes. The first feature of a sample is its index divided by `size`."""

    classes = ("red", "green", "blue")

    def __init__(self, size=90, name="unused", offset=0.0):
        self.labels = torch.arange(size) % 3
        position = torch.arange(size)[:, None] / size
        self.inputs = torch.cat([position, 3 * torch.eye(3)[self.labels]], 1) + offset

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


class NoisyBlobs(Blobs):
    def __init__(self, size=90, source="torch"):
        super().__init__(size)
        self.source, self.rng = source, np.random.default_rng()

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        sample_noise = {
            "torch": lambda: torch.rand(()).item(),
            "numpy": np.random.rand,
            "python": random.random,
            "attribute": self.rng.random,
            "unseeded": lambda: np.random.default_rng().random(),
            "rare": lambda: float(random.random() < 1e-9),
        }[self.source]
        return torch.cat([inputs[:3], inputs[3:] + sample_noise()]), label


class Files(Dataset):
    def __init__(self, root):
        self.files = sorted(Path(root).glob("*.npy"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return np.load(self.files[index]), self.files[index].stem.partition("-")[0]


class PredefinedSplits(Blobs):
    """Has predefined splits, selected by `train` as in torchvision."""

    def __init__(self, train=True, test_count=30):
        super().__init__(90 if train else test_count)


class Faulty(Blobs):
    """Sample 7 is malformed in the way that `fault` selects."""

    def __init__(self, fault, size=90):
        super().__init__(size)
        self.fault = fault

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        faults = {
            "mapping": {"inputs": inputs},
            "shape": (inputs[:2], label),
            "missing": (inputs * torch.nan, label),
            "tokens": (inputs.long(), label),
            "regression": (inputs, 0.5),
            "one_hot": (inputs, torch.eye(3)[label]),
            "range": (inputs, 3),
            "mixed": (inputs, "red"),
        }
        return faults[self.fault] if index == 7 else (inputs, label)


def build_splits(keys=None):
    splits = random_split(Blobs(), [60, 18, 12])
    return dict(zip(keys, splits, strict=True)) if keys else splits


def build_images(dtype="uint8"):
    pixels = torch.arange(40 * 64).reshape(40, 1, 8, 8) % 256
    images = pixels.byte() if dtype == "uint8" else pixels / 255 - 0.5
    return TensorDataset(images, torch.arange(40) % 2 * 2)


def build_shuffled():
    return Subset(NoisyBlobs(), np.random.default_rng().permutation(90))


def build_loader():
    return DataLoader(Blobs())


def build_datamodule(batch_size=16):
    from regression import Line

    return Line(batch_size)

"""`BatchLoader` yields the same batches as `DataLoader`, and consumes the same random numbers."""

from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    StackDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

from orchestrator.training.acceleration.batch_loader import BatchLoader, enable_batch_fetching

INPUTS = torch.randn(22, 3, 2, 2, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(22)
PAIRS = TensorDataset(INPUTS, LABELS)
Sample = namedtuple("Sample", "inputs labels")


class Pairs(Dataset):
    def __init__(self, inputs=INPUTS, labels=LABELS):
        self.inputs, self.labels = inputs, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


class Records(Pairs):
    def __getitem__(self, index):
        """Return a nested sample."""
        inputs = self.inputs[index]
        return {"inputs": [inputs, inputs], "label": self.labels[index]}


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.rand(())


class Shifted(Pairs):
    def __getitem__(self, index):
        return self.inputs[index - 1], self.labels[index]


class Summed(Pairs):
    def __getitem__(self, index):
        return self.inputs[index] + self.labels[index]


class Named(Pairs):
    def __getitem__(self, index):
        return Sample(self.inputs[index], self.labels[index])


class RandomProperty(Pairs):
    def __init__(self):
        self.labels = LABELS

    @property
    def inputs(self):
        return torch.rand(22)


def process_loader(loader):
    strategy = SimpleNamespace(process_dataloader=lambda loader: loader)
    enable_batch_fetching(strategy)
    return strategy.process_dataloader(loader)


def describe_batch(batch):
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.stride(), batch.tolist()
    items = batch.items() if isinstance(batch, dict) else enumerate(batch)
    return type(batch), [(key, describe_batch(item)) for key, item in items]


def record_epochs(loader):
    """Record two epochs, and sample the RNG between batches to detect when `loader` uses it."""
    record = []
    for _ in range(2):
        batches = iter(loader)
        for _ in range(len(loader)):
            record += [torch.rand((), generator=loader.generator).item()]
            record += [describe_batch(next(batches))]
    return record, torch.rand(()).item()


def assert_same_epochs(make_loader, is_replaced=True):
    torch.manual_seed(0)
    expected = record_epochs(make_loader())
    torch.manual_seed(0)
    loader = process_loader(make_loader())
    assert isinstance(loader, BatchLoader) == is_replaced
    assert record_epochs(loader) == expected


@pytest.mark.parametrize(
    "dataset",
    [
        PAIRS,
        INPUTS,
        TensorDataset(INPUTS.flatten(1)[:, :-1], LABELS > 3),
        random_split(random_split(PAIRS, [18, 4])[0], [15, 3])[0],
        Subset(PAIRS, torch.tensor([4, 2, 9, 9, 1, 0])),
        Subset(PAIRS, [4, 2, -1, 9, 1, 0]),
        Subset(PAIRS, range(3, 20)),
        StackDataset(pair=PAIRS, label=LABELS),
        ConcatDataset([Subset(PAIRS, np.arange(5)), Subset(PAIRS, []), PAIRS, Pairs()]),
        Pairs(),
        Pairs(INPUTS.double().numpy(), LABELS.int().numpy()),
        Records(),
    ],
    ids=lambda dataset: type(dataset).__name__,
)
def test_gathered_batches_equal_collated_samples(dataset):
    assert_same_epochs(lambda: DataLoader(dataset, 4, shuffle=True))


@pytest.mark.parametrize(
    "make_options",
    [
        lambda: {"shuffle": True, "drop_last": True, "generator": torch.Generator().manual_seed(1)},
        lambda: {"sampler": WeightedRandomSampler(range(22), 9)},
        lambda: {"shuffle": True, "num_workers": 1, "multiprocessing_context": "fork"},
        lambda: {
            "shuffle": True,
            "generator": torch.Generator().manual_seed(1),
            "num_workers": 1,
            "persistent_workers": True,
            "multiprocessing_context": "fork",
        },
    ],
    ids=["generator", "weighted", "workers", "persistent_workers"],
)
def test_loader_options_keep_order_and_rng_consumption(make_options):
    assert_same_epochs(lambda: DataLoader(PAIRS, 4, **make_options()))


@pytest.mark.parametrize(
    "dataset",
    [
        Noisy(INPUTS),
        Shifted(),
        Summed(),
        Named(),
        RandomProperty(),
        Pairs(labels=LABELS.tolist()),
        Subset(ConcatDataset([INPUTS, Noisy(INPUTS)]), [0, 30, 1]),
    ],
    ids=lambda dataset: type(dataset).__name__,
)
def test_datasets_that_compute_samples_keep_their_loader(dataset):
    assert_same_epochs(lambda: DataLoader(dataset, 4, shuffle=True), is_replaced=False)


@pytest.mark.parametrize(
    "options",
    [{"collate_fn": list}, {"batch_size": None}, {"num_workers": 1, "worker_init_fn": print}],
    ids=lambda options: list(options)[-1],
)
def test_customized_loader_is_not_replaced(options):
    loader = DataLoader(PAIRS, **options)
    assert process_loader(loader) is loader


def test_changes_to_dataset_apply_to_next_batch():
    dataset = Pairs()
    batches = iter(process_loader(DataLoader(dataset, 2)))
    assert next(batches)[1].tolist() == [0, 1]
    dataset.labels = -LABELS
    assert next(batches)[1].tolist() == [-2, -3]
    dataset.labels = list(range(100, 122))
    assert next(batches)[1].tolist() == [104, 105]

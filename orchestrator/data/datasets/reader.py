"""Construction of the Datasets of `data.dataset`, and seeded reading of their samples."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

from orchestrator.data.datasets.introspection import DatasetContents, RandomSources
from orchestrator.errors import ConfigError, DataError, InputError
from orchestrator.formatting import format_list
from orchestrator.spec.data import SPLITS, DataSpec, Split
from orchestrator.usercode.instantiation import get_parameters, instantiate, wrap_user_errors

_PROBE_SAMPLE_COUNT = 128
_MAX_WORKER_COUNT = 8
_MIN_SAMPLES_FOR_WORKERS = 2048
_SPLIT_BY_KEY: dict[str, Split] = {
    **{split: split for split in SPLITS},
    **{"valid": "val", "validation": "val"},
}

DatasetLabel = int | str


class SampleChunk(NamedTuple):
    inputs: np.ndarray
    labels: list[DatasetLabel]
    has_drawn_random_numbers: bool = False

    def compute_digest(self) -> str:
        digest = hashlib.sha256(repr((self.labels, self.inputs.dtype, self.inputs.shape)).encode())
        digest.update(self.inputs.data)
        return digest.hexdigest()

    def summarize(self) -> tuple[float, ...]:
        """Return a number for each input, which can be compared despite rounding differences."""
        values = np.abs(self.inputs.reshape(len(self.inputs), -1))
        return tuple((values @ np.linspace(1, 2, values.shape[1])).tolist())


class DatasetReader:
    """A reader of one Dataset that leaves every random number generator unchanged."""

    def __init__(self, dataset: Any, name: str, contents: DatasetContents) -> None:
        self.dataset, self.name = dataset, name
        self._is_fork_safe = contents.is_fork_safe
        self._random_sources = RandomSources(contents.generators)
        with self._random_sources.preserve_state():
            self._random_sources.set_seed(0)
            first_input = self._read_sample(0)[0]
        self.shape, self.dtype = first_input.shape, first_input.dtype

    def __len__(self) -> int:
        return len(self.dataset)

    def read_probe(self) -> SampleChunk:
        """Read a fixed number of evenly spaced samples, to detect changes cheaply."""
        count = min(len(self), _PROBE_SAMPLE_COUNT)
        return self.read_chunk(np.linspace(0, len(self) - 1, count, dtype=int).tolist())

    def read_chunk(self, indices: Sequence[int]) -> SampleChunk:
        """Read under one seed for all of `indices`, and report whether any of them used it."""
        with self._random_sources.preserve_state():
            self._random_sources.set_seed(indices[0])
            state = self._random_sources.serialize_state()
            samples = [self._read_sample(index) for index in indices]
            has_drawn = self._random_sources.serialize_state() != state
        return SampleChunk(*self._stack_samples(samples, indices), has_drawn)

    def read_seeded(self, indices: Sequence[int], seeds: Sequence[int]) -> SampleChunk:
        """Read each sample under its own seed, so that it is the same in any batch or process."""
        samples = []
        with self._random_sources.preserve_state():
            for index, seed in zip(indices, seeds, strict=True):
                self._random_sources.set_seed(seed)
                samples.append(self._read_sample(index))
        return SampleChunk(*self._stack_samples(samples, indices))

    def map_tasks[Task](
        self, read: Callable[[Task], SampleChunk], tasks: Sequence[Task], worker_count: int
    ) -> Iterator[SampleChunk]:
        """Apply `read` to `tasks` in order. A large dataset uses up to `worker_count` processes."""
        can_fork = sys.platform == "linux" and self._is_fork_safe
        if worker_count < 1 or not can_fork or len(self) < _MIN_SAMPLES_FOR_WORKERS:
            yield from map(read, tasks)
            return
        loader: DataLoader[Any] = DataLoader(
            tasks,  # type: ignore[arg-type]
            batch_size=None,
            num_workers=min(worker_count, _MAX_WORKER_COUNT),
            collate_fn=_ErrorCatcher(read),
            # Outside the command's process group, a SIGTERM leaves time to save a checkpoint.
            worker_init_fn=lambda worker_index: os.setpgrp(),
            multiprocessing_context="fork",
            generator=torch.Generator(),  # to avoid drawing from the global generator
        )
        for result in loader:
            if isinstance(result, Exception):
                raise result
            yield result

    def _read_sample(self, index: int) -> tuple[np.ndarray, DatasetLabel]:
        source = f"{self.name}[{index}]"
        try:
            item = self.dataset[index]
        except Exception:
            with wrap_user_errors(f"Reading {source}"):  # only on failure, as it is slow
                raise
        return _convert_sample(item, source)

    def _stack_samples(
        self, samples: list[tuple[np.ndarray, DatasetLabel]], indices: Sequence[int]
    ) -> tuple[np.ndarray, list[DatasetLabel]]:
        inputs = np.empty((len(samples), *self.shape), self.dtype)
        for position, (array, _) in enumerate(samples):
            if (array.shape, array.dtype) != (self.shape, self.dtype):
                raise DataError(
                    f"{self.name}[{indices[position]}] has a {array.dtype} input of shape "
                    f"{array.shape}, but sample 0 has {self.dtype} and {self.shape}. Resize or "
                    "pad all inputs to one shape and dtype."
                )
            inputs[position] = array
        if self.dtype != np.uint8 and not (is_finite := np.isfinite(inputs)).all():
            index = indices[int(is_finite.reshape(len(inputs), -1).all(1).argmin())]
            raise DataError(f"{self.name}[{index}] contains NaN or infinity. Replace those values.")
        return inputs, [label for _, label in samples]


def open_readers(spec: DataSpec) -> tuple[dict[Split, DatasetReader], DatasetContents]:
    """Build the datasets of `spec`, and return a reader for each and their contents."""
    assert spec.dataset is not None
    datasets, target = _build_datasets(spec), spec.dataset.target
    contents = DatasetContents(datasets)
    names = {split: f"{target}[{split!r}]" if len(datasets) > 1 else target for split in datasets}
    readers = {split: DatasetReader(datasets[split], names[split], contents) for split in datasets}
    training = readers["train"]
    for reader in readers.values():
        if (reader.shape, reader.dtype) != (training.shape, training.dtype):
            raise DataError(
                f"{reader.name} has {reader.dtype} inputs of shape {reader.shape}, but the "
                f"training inputs are {training.dtype} of shape {training.shape}. Make them equal."
            )
    return readers, contents


@dataclass(frozen=True)
class _ErrorCatcher:
    """A wrapper that returns an InputError, as DataLoader would add a traceback to its message."""

    read: Callable[[Any], SampleChunk]

    def __call__(self, task: Any) -> SampleChunk | Exception:
        try:
            return self.read(task)
        except InputError as error:
            return error


def _build_datasets(spec: DataSpec) -> dict[Split, Any]:
    """Call the target of `spec.dataset`, and return a Dataset for each split that it provides.

    The call is seeded with `spec.split_seed`, so that a `random_split` is equal in every process.
    """
    assert spec.dataset is not None
    settings, target = spec.dataset.model_dump(), spec.dataset.target
    random_sources = RandomSources()

    def call_target(**arguments: object) -> Any:
        with random_sources.preserve_state():
            random_sources.set_seed(spec.split_seed)
            return instantiate(settings | arguments, "data")

    datasets: dict[Split, Any]
    if uses_train_flag := _has_train_flag(target) and not {"train", "_args_"} & settings.keys():
        datasets = {"train": call_target(train=True), "test": call_target(train=False)}
    else:
        datasets = _assign_splits(call_target(), target)
    for split, dataset in datasets.items():
        _check_dataset(dataset, target, split)
    # Equal lengths suggest that the flag selects only transforms, of the same samples.
    if uses_train_flag and len(datasets["train"]) == len(datasets["test"]):
        del datasets["test"]
    return datasets


def _has_train_flag(target: str) -> bool:
    """Return True if `target` selects its split with a boolean `train`, as torchvision's do."""
    parameter = get_parameters(target, "data").get("train")
    return parameter is not None and (
        isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool")
    )


def _assign_splits(result: Any, target: str) -> dict[Split, Any]:
    if isinstance(result, tuple | list) and result and isinstance(result[0], Dataset):
        if len(result) > len(SPLITS):
            raise ConfigError(
                f"{target} returned {len(result)} datasets. Return at most three, in the order "
                "train, val, test."
            )
        result = dict(zip(SPLITS, result, strict=False))
    if not isinstance(result, Mapping):
        return {"train": result}
    datasets = {_SPLIT_BY_KEY.get(str(key)): value for key, value in result.items()}
    if None in datasets or datasets.get("train") is None or len(datasets) < len(result):
        raise ConfigError(
            f"{target} returned a mapping with the keys {format_list(map(str, result))}. "
            "Use the key train, and optionally val and test."
        )
    return {split: datasets[split] for split in SPLITS if datasets.get(split) is not None}


def _check_dataset(dataset: Any, target: str, split: Split) -> None:
    description = f"The {split} data from {target} is a {type(dataset).__name__}"
    if isinstance(dataset, DataLoader):
        raise ConfigError(f"{description}. Return its dataset instead, and set data.batch_size.")
    if hasattr(dataset, "train_dataloader"):
        raise ConfigError(
            f"{description}. A DataModule requires a LightningModule as model._target_, and only "
            "its arguments under data. Check those settings, or return a Dataset."
        )
    is_map_style = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not is_map_style:
        raise ConfigError(
            f"{description}. data._target_ must return a Dataset with __len__ and __getitem__, a "
            "mapping of such datasets by split, or a LightningDataModule."
        )
    if not len(dataset):
        raise DataError(f"The {split} dataset from {target} is empty. Check its arguments.")


def _convert_sample(item: Any, source: str) -> tuple[np.ndarray, DatasetLabel]:
    """Return a uint8 or float32 copy of `item`'s input, and its label. `source` names `item`."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        length = f" of length {len(item)}" if isinstance(item, tuple | list) else ""
        raise DataError(
            f"{source} is a {type(item).__name__}{length}. Return an (input, class) pair from "
            "__getitem__, or use a LightningModule with a LightningDataModule."
        )
    return _convert_input(item[0], source), _convert_label(item[1], source)


def _convert_input(value: Any, source: str) -> np.ndarray:
    if isinstance(value, Image.Image):
        if value.mode not in ("L", "RGB"):
            raise DataError(
                f"{source} is an image of mode {value.mode}. Convert it to RGB, L or a tensor."
            )
        return np.atleast_3d(np.asarray(value)).transpose(2, 0, 1).copy()
    array = _to_array(value)
    if array is None or array.dtype.kind not in "biuf" or not array.size:
        raise DataError(
            f"The input of {source} is a {type(value).__name__}. Return one tensor or array of "
            "numbers, or a Pillow image."
        )
    if array.dtype.kind in "iu" and array.dtype != np.uint8:
        raise DataError(
            f"The input of {source} has dtype {array.dtype}. Convert it to floats or to uint8 "
            "pixels. For token indices, use a LightningModule with a LightningDataModule."
        )
    return np.array(array, np.uint8 if array.dtype == np.uint8 else np.float32, ndmin=1)


def _convert_label(value: Any, source: str) -> DatasetLabel:
    array = None if type(value) is int else _to_array(value)
    label = array.item() if array is not None and array.size == 1 else value
    if isinstance(label, str) and label:
        return label
    if isinstance(label, int | float) and 0 <= label < 2**31 and label == int(label):
        return int(label)
    description = (
        f"is {label!r:.50}" if array is None or array.size == 1 else f"has shape {array.shape}"
    )
    raise DataError(
        f"The class of {source} {description}. Return a class index from 0, or a class name. "
        "For other targets, use a LightningModule with a LightningDataModule."
    )


def _to_array(value: Any) -> np.ndarray | None:
    try:
        if isinstance(value, torch.Tensor):
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None

"""The training split of a Dataset that is read again in every epoch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from orchestrator.data.manifest import PreparedData
from orchestrator.spec.base import FrozenModel
from orchestrator.spec.data import DataSpec

_STREAM_FILE = "stream.json"


class StreamRecord(FrozenModel):
    """The data that a worker needs to read the training split from its instance of the Dataset."""

    dataset_length: int
    dataset_indices: tuple[int, ...]  # of the training samples
    class_index_by_label: dict[str, int]
    probe_summary: tuple[float, ...] | None  # None if the samples cannot be reproduced

    def save(self, directory: Path) -> None:
        (directory / _STREAM_FILE).write_text(self.model_dump_json(), encoding="utf-8")

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls.model_validate_json((directory / _STREAM_FILE).read_bytes())


@dataclass(frozen=True)
class DatasetStream:
    """A training split that `DatasetBatchSource` reads from the Dataset.

    Indexing returns the one cached draw, which is for inspection and calibration only.
    """

    data: PreparedData
    spec: DataSpec
    core_count: int

    def __len__(self) -> int:
        return self.data.manifest.get_sample_count("train")

    def __getitem__(self, rows: Any) -> np.ndarray:
        return np.asarray(self.data.load_arrays("train")[0][rows])

    @property
    def dtype(self) -> np.dtype:
        return self[:0].dtype

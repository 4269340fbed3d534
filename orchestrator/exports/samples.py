"""Samples for checking and calibrating an export: drawn from labeled data, or synthetic."""

import json
import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from orchestrator.data.classes import UNLABELED, encode_labels
from orchestrator.data.datasets.stream import DatasetStream
from orchestrator.data.files import SplitFiles
from orchestrator.data.manifest import PreparedData, Preprocessing, get_origins_path
from orchestrator.data.preparation import locate_data
from orchestrator.data.preprocessing import preprocess_features
from orchestrator.data.readers import MissingLabelsError, ReadOptions, read_raw_dataset
from orchestrator.data.tables.readers import convert_to_table
from orchestrator.data.tables.schema import CategoryColumn, ColumnEncoding, DateColumn
from orchestrator.data.tables.table import Table
from orchestrator.data.tiers import SplitFeatures, open_split, read_labeled_data
from orchestrator.errors import DataError
from orchestrator.exports.result import SampleSource
from orchestrator.exports.signature import (
    INPUT_PIXEL_MAX,
    SECONDS_PER_DAY,
    convert_table_to_matrix,
    get_input_columns,
)
from orchestrator.inference.model import Model
from orchestrator.progress import ProgressReporter
from orchestrator.spec.data import DataSpec, Split

_MAX_FEATURE_VALUES = 2**26  # 270 MB as float32
_MIN_SAMPLE_COUNT = 8
_SYNTHETIC_MISSING_FRACTION = 0.1
_SPLIT_NAMES: dict[Split, str] = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class ExportSamples:
    description: str
    features: np.ndarray  # the input of `Model.predict_probabilities`
    labels: np.ndarray | None  # None for synthetic samples
    table: Table | None = None  # for a table model, the raw rows of `features`

    def __len__(self) -> int:
        return len(self.features)

    @property
    def source(self) -> SampleSource:
        return SampleSource(self.description, len(self), real=self.labels is not None)

    def select_rows(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            features=self.features[rows],
            labels=None if self.labels is None else self.labels[rows],
            table=None if self.table is None else _select_table_rows(self.table, rows),
        )

    def to_pipeline_input(self, preprocessing: Preprocessing) -> np.ndarray:
        """Return the samples as the one array that `InferencePipeline` takes."""
        if self.table is not None:
            return convert_table_to_matrix(self.table, preprocessing)
        values = self.features.astype(np.float32, order="C")
        if preprocessing.pixel_max is not None:
            values *= INPUT_PIXEL_MAX / preprocessing.pixel_max
        return values


class ExportSampler:
    """Draws a reproducible random subset of a model's splits, or of other labeled data."""

    def __init__(self, model: Model, spec: DataSpec, reporter: ProgressReporter) -> None:
        self._preprocessing, self._classes = model.preprocessing, model.classes
        self._spec, self._reporter = spec, reporter
        encoding = model.preprocessing.table
        self._table_encoding = encoding if encoding and encoding.columns else None
        # Several splits often come from one file.
        self._tables_by_path: dict[str, tuple[Table, np.ndarray]] = {}

    def sample_split(self, data: PreparedData, split: Split, max_count: int) -> ExportSamples:
        description = f"the {_SPLIT_NAMES[split]} split of {data.manifest.name}"
        features, labels = open_split(
            data, split, self._spec, lambda skipped_file: self._reporter.log_info(str(skipped_file))
        )
        rows = self._choose_rows(len(labels), max_count)
        if self._table_encoding is None:
            return _select_feature_samples(description, features, labels, rows)
        # The cache has only encoded rows, but the exported file must be checked on raw rows.
        row_numbers = np.array(json.loads(get_origins_path(data.directory, split).read_bytes()))
        table = self._read_split_table(split)
        return self._select_table_samples(description, table, row_numbers[rows] - 1, labels[rows])

    def sample_files(self, files: SplitFiles, max_count: int) -> ExportSamples:
        description = files.location if files.format == "image_folder" else str(files.paths[0])
        if self._table_encoding is not None:
            table, label_texts = self._read_table(files)
            class_names = self._spec.class_names or {}
            labels = encode_labels(label_texts, self._classes, class_names, table.source)
            labeled_rows = np.flatnonzero(labels != UNLABELED)
            rows = labeled_rows[self._choose_rows(len(labeled_rows), max_count)]
            return self._select_table_samples(description, table, rows, labels[rows])
        if files.format == "image_folder":  # Decode only the sampled images.
            indices = self._choose_rows(len(files.files), max_count)
            files = replace(files, files=[files.files[index] for index in indices])
        features, labels = read_labeled_data(
            files, self._spec, self._preprocessing, self._classes, ProgressReporter()
        )
        rows = self._choose_rows(len(labels), max_count)
        return _select_feature_samples(description, features, labels, rows)

    def sample_disjoint(
        self, files: SplitFiles, evaluation_count: int, calibration_count: int
    ) -> tuple[ExportSamples, ExportSamples]:
        """Return disjoint evaluation and calibration samples. Calibration gets at most half."""
        samples = self.sample_files(files, evaluation_count + calibration_count)
        if len(samples) < 2:
            raise DataError(
                f"{samples.description} has one sample, but --int8 needs separate samples for "
                "calibration and evaluation. Pass more data in data.path."
            )
        calibration_rows = _sample_indices(len(samples), min(calibration_count, len(samples) // 2))
        evaluation_rows = np.delete(np.arange(len(samples)), calibration_rows)
        return samples.select_rows(evaluation_rows), samples.select_rows(calibration_rows)

    def _choose_rows(self, row_count: int, max_count: int) -> np.ndarray:
        return _sample_indices(row_count, _limit_sample_count(max_count, self._preprocessing))

    def _read_split_table(self, split: Split) -> Table:
        splits = locate_data(self._spec, self._reporter).splits
        try:
            return self._read_table(splits.get(split, splits["train"]))[0]
        except MissingLabelsError:  # Training also ignored this file, such as a Kaggle test.csv.
            return self._read_table(splits["train"])[0]

    def _read_table(self, files: SplitFiles) -> tuple[Table, np.ndarray]:
        """Return the table in `files`, and its labels as strings."""
        encoding = self._table_encoding
        assert encoding is not None
        if (path := str(files.paths[0])) not in self._tables_by_path:
            options = ReadOptions(
                None,
                self._spec.max_bad_share,
                target=self._spec.target or encoding.target,
                columns=encoding.required_columns,
                training_columns=encoding.training_columns,
            )
            dataset = read_raw_dataset(files, options, ProgressReporter())
            if not isinstance(dataset.features, Table):
                raise DataError(f"{path} is not a table, but the model was trained on a table.")
            self._tables_by_path[path] = dataset.features, dataset.labels
        return self._tables_by_path[path]

    def _select_table_samples(
        self, description: str, table: Table, rows: np.ndarray, labels: np.ndarray
    ) -> ExportSamples:
        subset = _select_table_rows(table, rows)
        try:
            features = preprocess_features(subset, self._preprocessing, subset.source)
        except DataError:
            # Raise the error from the complete table, so that it has the file's row number.
            preprocess_features(table, self._preprocessing, table.source)
            raise
        return ExportSamples(description, features, labels, subset)


def generate_synthetic_samples(preprocessing: Preprocessing, max_count: int) -> ExportSamples:
    """Return up to `max_count` unlabeled samples with the statistics in `preprocessing`."""
    rng, count = np.random.default_rng(0), _limit_sample_count(max_count, preprocessing)
    description = "random values with the training data's mean and standard deviation"
    if columns := get_input_columns(preprocessing):
        table = convert_to_table(
            {column.name: _generate_column(column, count, rng) for column in columns}
        )
        features = preprocess_features(table, preprocessing, table.source)
        return ExportSamples(description, features, None, table)
    features = rng.standard_normal((count, *preprocessing.shape), np.float32)
    channels_last_view = np.moveaxis(features, 1, -1)
    channels_last_view *= preprocessing.std
    channels_last_view += preprocessing.mean
    if preprocessing.pixel_max is not None:
        features.clip(0, preprocessing.pixel_max, out=features)
    return ExportSamples(description, features, None)


def _generate_column(column: ColumnEncoding, count: int, rng: np.random.Generator) -> np.ndarray:
    if isinstance(column, CategoryColumn):
        return rng.choice(np.array([*column.values, "", "never seen"], object), count)
    values = rng.normal(column.scale.mean, column.scale.std, count)
    values[rng.random(count) < _SYNTHETIC_MISSING_FRACTION] = np.nan
    if isinstance(column, DateColumn):
        return (values * SECONDS_PER_DAY).astype("datetime64[s]")
    return values


def _limit_sample_count(requested_count: int, preprocessing: Preprocessing) -> int:
    """Reduce `requested_count` to fit _MAX_FEATURE_VALUES, but not below _MIN_SAMPLE_COUNT."""
    max_count = max(_MIN_SAMPLE_COUNT, _MAX_FEATURE_VALUES // math.prod(preprocessing.shape))
    return min(requested_count, max_count)


def _sample_indices(population: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` sorted, distinct indices below `population`, with a fixed seed."""
    rng = np.random.default_rng(0)
    return np.sort(rng.choice(population, min(population, max_count), replace=False))


def _select_table_rows(table: Table, rows: np.ndarray) -> Table:
    return replace(table, columns=tuple(cells.take(rows) for cells in table.columns))


def _select_feature_samples(
    description: str, features: SplitFeatures, labels: np.ndarray, rows: np.ndarray
) -> ExportSamples:
    if isinstance(features, np.ndarray | DatasetStream):
        return ExportSamples(description, np.asarray(features[rows]), labels[rows])
    images, readable_rows = features.read_rows(rows)
    return ExportSamples(description, images, labels[readable_rows])

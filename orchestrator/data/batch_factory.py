"""Selection of the batch implementation for a split: arrays, streamed images or a Dataset."""

from collections.abc import Iterable

import numpy as np

from orchestrator.data.batches import (
    UNSHARDED,
    ArrayBatchSource,
    ArrayEvaluationBatches,
    Batch,
    BatchSource,
    Normalizer,
    Shard,
)
from orchestrator.data.datasets.batches import DatasetBatchSource
from orchestrator.data.datasets.stream import DatasetStream
from orchestrator.data.streamed.batches import StreamedBatchSource, StreamedEvaluationBatches
from orchestrator.data.streamed.stream import ImageStream
from orchestrator.data.tiers import SplitFeatures


def create_batch_source(
    features: SplitFeatures, labels: np.ndarray, normalizer: Normalizer
) -> BatchSource:
    if isinstance(features, ImageStream):
        return StreamedBatchSource(features, labels, normalizer)
    if isinstance(features, DatasetStream):
        return DatasetBatchSource(features, normalizer)
    return ArrayBatchSource(features, labels, normalizer)


def create_evaluation_batches(
    features: SplitFeatures,
    labels: np.ndarray,
    normalizer: Normalizer,
    shard: Shard = UNSHARDED,
    batch_size: int | None = None,
) -> Iterable[Batch]:
    """Return a reusable iterable over the samples of `shard`, in order and without augmentation."""
    rows = shard.get_range(len(labels))
    if isinstance(features, ImageStream):
        return StreamedEvaluationBatches(features, labels, normalizer, rows, batch_size)
    row_slice = slice(rows.start, rows.stop)
    return ArrayEvaluationBatches(features[row_slice], labels[row_slice], normalizer, batch_size)

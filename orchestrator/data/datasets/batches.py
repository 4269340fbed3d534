"""Training batches from a Dataset with random transforms, seeded by seed, epoch and index."""

from collections.abc import Iterator

import numpy as np
import torch

from orchestrator.data.batches import BatchPlan, IndexedBatch, Normalizer
from orchestrator.data.datasets.reader import SampleChunk, open_readers
from orchestrator.data.datasets.stream import DatasetStream, StreamRecord
from orchestrator.errors import DataError
from orchestrator.spec.data import AugmentSpec

_SEED_STREAM = 0xDA7A  # distinct from the RNG streams of `BatchPlan`
_PROBE_TOLERANCE = 0.01  # another machine may decode or resize an image slightly differently


class DatasetBatchSource:
    """A `BatchSource` for a Dataset. Create and use it while the user's code is importable."""

    def __init__(self, stream: DatasetStream, normalizer: Normalizer) -> None:
        self._normalizer = normalizer
        self._worker_count = stream.core_count - 1
        self._record = record = StreamRecord.load(stream.data.directory)
        self._dataset_indices = np.array(record.dataset_indices)
        self._reader = reader = open_readers(stream.spec)[0]["train"]
        summary = record.probe_summary
        if len(reader) != record.dataset_length or (
            summary and not np.allclose(summary, reader.read_probe().summarize(), _PROBE_TOLERANCE)
        ):
            raise DataError(
                f"{reader.name} returns different samples here than when the data was prepared. "
                "Give all nodes the same files and libraries, and seed any shuffle in its "
                "constructor."
            )

    def get_remaining_augmentation(self, augmentation: AugmentSpec) -> AugmentSpec:
        return augmentation

    def iter_epoch(self, plan: BatchPlan, epoch: int, start_batch: int) -> Iterator[IndexedBatch]:
        order, size = self._dataset_indices[plan.get_epoch_order(epoch)], plan.batch_size
        rng = np.random.default_rng([plan.seed, _SEED_STREAM, epoch])
        seeds = rng.integers(2**32, size=len(self._reader))
        starts = range(start_batch * size, len(order), size)
        batches = [order[start : start + size] for start in starts]

        def read_batch(batch: np.ndarray) -> SampleChunk:
            indices = batch[plan.get_load_indices(len(batch))]
            return self._reader.read_seeded(indices.tolist(), seeds[indices].tolist())

        chunks = self._reader.map_tasks(read_batch, batches, self._worker_count)
        for chunk, batch in zip(chunks, batches, strict=True):
            inputs = self._normalizer(torch.from_numpy(chunk.inputs))
            yield inputs, self._encode_labels(chunk), plan.get_load_indices(len(batch))

    def _encode_labels(self, chunk: SampleChunk) -> torch.Tensor:
        """Use the labels that were just read, because a random transform may change them."""
        try:
            indices = [self._record.class_index_by_label[str(label)] for label in chunk.labels]
        except KeyError as error:
            raise DataError(
                f"{self._reader.name} returned the class {error}, which did not occur when the "
                "data was prepared. List all classes in its `classes` attribute."
            ) from None
        return torch.tensor(indices, dtype=torch.int64, device=self._normalizer.device)

"""Training and evaluation batches from an `ImageStream`, complete or as one rank's shard."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from orchestrator.data.batches import (
    Batch,
    BatchPlan,
    IndexedBatch,
    Normalizer,
    get_default_evaluation_batch_size,
)
from orchestrator.data.images import ImageSource
from orchestrator.data.prefetch import prefetch, upload
from orchestrator.data.streamed.cpu_decoder import DecodeTransform, JpegReader, decode_on_cpu
from orchestrator.data.streamed.gpu_decoder import DeferredJpeg, select_gpu_decoder
from orchestrator.data.streamed.stream import HostBatch, ImageStream
from orchestrator.spec.data import AugmentSpec

_BatchRequest = tuple[np.ndarray, Sequence[DecodeTransform]]  # rows, and the transform of each


class _StreamedLoader:
    def __init__(self, stream: ImageStream, labels: np.ndarray, normalizer: Normalizer) -> None:
        self.stream, self.labels, self.normalizer = stream, labels, normalizer
        device = normalizer.device
        self.gpu_decoder = select_gpu_decoder(stream.jpeg_decoder, stream.decoder, device)
        self._reader = JpegReader(len(stream), check_for_gpu=self.gpu_decoder is not None)

    def _load_batches(
        self, requests: Iterable[_BatchRequest]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, np.ndarray]]:
        """Yield normalized features and labels on the device, and the rows that were readable."""
        normalizer, moments = self.normalizer, None
        if normalizer.device.type == "cpu" and not self.gpu_decoder:
            # Normalize each image right after decoding, while it is still in the CPU cache.
            moments = normalizer.mean.numpy(), normalizer.std.numpy()
        tasks = ((request[0], partial(self._decode_file, request)) for request in requests)
        host_batches = self.stream.read_batches(tasks, moments)
        batches = prefetch(host_batches, self._upload_batch, normalizer.device)
        for images, labels, rows, errors in batches:
            self.stream.report_errors(errors)  # on this thread, as the callback is not thread-safe
            yield images if moments else normalizer(images), labels, rows

    def _decode_file(
        self, request: _BatchRequest, source: ImageSource, index: int
    ) -> np.ndarray | DeferredJpeg:
        rows, transforms = request
        transform, jpeg = transforms[index], None
        if self.gpu_decoder or transform.min_crop_area:
            jpeg = self._reader.read(source, rows[index])
        if jpeg and jpeg.is_gpu_decodable:
            return jpeg, transform
        return decode_on_cpu(self.stream.decoder, source, transform, jpeg)

    def _upload_batch(
        self, batch: HostBatch[DeferredJpeg]
    ) -> tuple[torch.Tensor, torch.Tensor, np.ndarray, dict[int, str]]:
        device = self.normalizer.device
        if self.gpu_decoder:
            images = self.gpu_decoder.complete_batch(batch.images, batch.deferred)
        else:
            images = upload(batch.images, device)
        return images, upload(self.labels[batch.rows], device), batch.rows, batch.errors


class StreamedEvaluationBatches(_StreamedLoader):
    """Every readable image of `rows` once, in order and without augmentation."""

    def __init__(
        self,
        stream: ImageStream,
        labels: np.ndarray,
        normalizer: Normalizer,
        rows: range,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(stream, labels, normalizer)
        self.rows = rows
        self.batch_size = batch_size or get_default_evaluation_batch_size(stream.decoder.shape)

    def __len__(self) -> int:
        return max(1, math.ceil(len(self.rows) / self.batch_size))

    def __iter__(self) -> Iterator[Batch]:
        rows, size = np.arange(self.rows.start, self.rows.stop), self.batch_size
        transforms = [DecodeTransform()] * size
        requests = ((rows[start : start + size], transforms) for start in range(0, len(rows), size))
        for features, labels, readable_rows in self._load_batches(requests):
            if len(readable_rows):
                yield features, labels


class StreamedBatchSource(_StreamedLoader):
    """A `BatchSource` that crops and flips during decoding, while an image is full-size uint8."""

    def get_remaining_augmentation(self, augmentation: AugmentSpec) -> AugmentSpec:
        return augmentation.model_copy(update={"crop": 0, "flip": False})

    def iter_epoch(self, plan: BatchPlan, epoch: int, start_batch: int) -> Iterator[IndexedBatch]:
        order = plan.get_epoch_order(epoch)
        # Indexed by row, because bad files are missing from their batches.
        index_in_batch = np.empty(plan.sample_count, np.int64)
        index_in_batch[order] = np.arange(len(order)) % plan.batch_size
        requests = _generate_requests(plan, order, epoch, start_batch)
        for features, labels, rows in self._load_batches(requests):
            yield features, labels, index_in_batch[rows]


def _generate_requests(
    plan: BatchPlan, order: np.ndarray, epoch: int, start_batch: int
) -> Iterator[_BatchRequest]:
    size, spec = plan.batch_size, plan.augmentation
    for batch in range(start_batch, plan.batches_per_epoch):
        rows = order[batch * size : (batch + 1) * size]
        rng = plan.create_decoding_rng(epoch * plan.batches_per_epoch + batch)
        draws = rng.random((len(rows), 5))
        indices = plan.get_load_indices(len(rows))
        transforms = [
            DecodeTransform(spec.crop, crop_draws, spec.flip and flip_draw < 0.5)
            for *crop_draws, flip_draw in draws[indices].tolist()
        ]
        yield rows[indices], transforms

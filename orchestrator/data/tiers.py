"""The choice between the decoded and the streamed tier, and uniform access to a split in either."""

import math
from collections.abc import Callable

import numpy as np

from orchestrator.data.classes import UNLABELED, encode_labels
from orchestrator.data.datasets.stream import DatasetStream
from orchestrator.data.files import SplitFiles
from orchestrator.data.images import ImageDecoder, infer_image_size
from orchestrator.data.manifest import PreparedData, Preprocessing, SkippedFile
from orchestrator.data.readers import ReadOptions, format_skipped_files, read_raw_dataset
from orchestrator.data.streamed.stream import FileIndex, ImageListing, ImageStream
from orchestrator.errors import DataError
from orchestrator.progress import ProgressReporter
from orchestrator.spec.data import DataSpec, Split

# A constant instead of a fraction of memory, so that every machine chooses the same tier.
MAX_DECODED_BYTES = 4 * 10**9
_SIZE_SAMPLE_COUNT = 100

SplitFeatures = np.ndarray | ImageStream | DatasetStream


def should_stream(spec: DataSpec, splits: list[SplitFiles], decoder: ImageDecoder | None) -> bool:
    """Return True to stream `splits`. Raise DataError if `spec.tier` does not apply to them."""
    is_in_s3 = any(files.objects is not None for files in splits)
    if decoder is None or any(files.format != "image_folder" for files in splits):
        if is_in_s3 or spec.tier == "streamed":
            cause = "Data in S3" if is_in_s3 else "data.tier=streamed"
            raise DataError(
                f"{cause} requires every split to be an image folder, because only those can be "
                "streamed. Check data.tier and the data paths."
            )
        return False
    if spec.tier == "auto":
        # Random crops need the full-size image, which the decoded tier does not keep.
        if is_in_s3 or spec.augment.crop > 0:
            return True
        return compute_decoded_bytes(splits, decoder) > MAX_DECODED_BYTES
    if is_in_s3 and spec.tier == "decoded":
        raise DataError(
            "data.tier=decoded does not apply to images in S3, which are always streamed. "
            "Set data.tier=auto, or copy the images to this machine."
        )
    return spec.tier == "streamed"


def compute_decoded_bytes(splits: list[SplitFiles], decoder: ImageDecoder) -> int:
    return sum(len(split_files.files) for split_files in splits) * math.prod(decoder.shape)


def create_decoder(spec: DataSpec, training_files: SplitFiles | None) -> ImageDecoder | None:
    """Return the decoder for `training_files`, or None if they are not images."""
    if training_files is None or training_files.format != "image_folder":
        return None
    root, files = training_files.root, training_files.files
    sample = [] if training_files.objects else files[:: max(1, len(files) // _SIZE_SAMPLE_COUNT)]
    side = spec.image_size
    size = (side, side) if side else infer_image_size([root / file for file in sample])
    return ImageDecoder(spec.channels or 3, *size, spec.resize)


def open_split(
    data: PreparedData,
    split: Split,
    spec: DataSpec,
    on_bad_file: Callable[[SkippedFile], object],
    thread_count: int | None = None,
) -> tuple[SplitFeatures, np.ndarray]:
    """Return the features and class indices of `split`.

    `on_bad_file` is called once for each streamed file that fails to decode.
    """
    if (root := data.manifest.streamed_from.get(split)) is None:
        return data.load_arrays(split)
    if spec.dataset is not None:
        return DatasetStream(data, spec, thread_count or 1), data.load_labels(split)
    decoder = ImageDecoder.from_preprocessing(data.manifest.preprocessing)
    assert decoder is not None
    index = FileIndex.load(root, data.directory, split)
    stream = ImageStream(
        index, decoder, spec, on_bad_file, thread_count, match_predict=split == "test"
    )
    return stream, data.load_labels(split)


def read_labeled_data(
    split_files: SplitFiles,
    spec: DataSpec,
    preprocessing: Preprocessing,
    classes: tuple[str, ...],
    reporter: ProgressReporter,
) -> tuple[SplitFeatures, np.ndarray]:
    """Return the features and class indices of new data, without creating a cache entry.

    `preprocessing` and `classes` are those of a trained model. Unlabeled rows are skipped.
    """
    decoder = ImageDecoder.from_preprocessing(preprocessing)
    # Ignore the training settings that force a tier, so that size and location decide.
    auto_spec = spec.model_copy(
        update={"tier": "auto", "augment": spec.augment.model_copy(update={"crop": 0})}
    )
    # A stream cannot rescale its pixels from the range 0 to 255.
    can_stream = preprocessing.pixel_max == 255
    if decoder and can_stream and should_stream(auto_spec, [split_files], decoder):
        return _stream_labeled_images(split_files, spec, decoder, classes, reporter)
    if split_files.objects is not None:
        raise DataError(
            f"Cannot stream {split_files.location}: the model was not trained on 8-bit images. "
            "Copy the images to this machine."
        )
    table = preprocessing.table
    options = ReadOptions(
        decoder,
        spec.max_bad_share,
        target=spec.target or (table.target if table else None),
        columns=table.required_columns if table else (),
        training_columns=table.training_columns if table else (),
        feature_count=math.prod(preprocessing.shape),
    )
    dataset = read_raw_dataset(split_files, options, reporter)
    labels = encode_labels(dataset.labels, classes, spec.class_names or {}, dataset.source)
    features = dataset.preprocess_features(preprocessing)
    reporter.log_info(f"Evaluating on {dataset.source}")
    for note in dataset.notes:
        reporter.log_info(note)
    if dataset.skipped:
        skipped_list = format_skipped_files(dataset.skipped)
        reporter.log_info(f"Skipped these unusable files:\n{skipped_list}")
    is_labeled = labels != UNLABELED
    if is_labeled.all():
        return np.require(features, requirements="W"), labels
    reporter.log_info(f"Unlabeled rows skipped: {np.count_nonzero(~is_labeled):,}.")
    return features[is_labeled], labels[is_labeled]


def _stream_labeled_images(
    split_files: SplitFiles,
    spec: DataSpec,
    decoder: ImageDecoder,
    classes: tuple[str, ...],
    reporter: ProgressReporter,
) -> tuple[ImageStream, np.ndarray]:
    def report_bad_file(skipped: SkippedFile) -> None:
        reporter.log_info(str(skipped))

    listing = ImageListing(split_files, spec.max_bad_share)
    dataset = listing.dataset
    reporter.log_info(f"Evaluating on {dataset.source}")
    for skipped in dataset.skipped:
        report_bad_file(skipped)
    labels = encode_labels(dataset.labels, classes, spec.class_names or {}, dataset.source)
    return ImageStream(listing.build_index(), decoder, spec, report_bad_file), labels

"""Conversion of `predict` inputs (paths, images, arrays and tables) to raw feature arrays."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from orchestrator.data.files import escape_path, is_image, list_images
from orchestrator.data.images import ImageDecoder, decode_files
from orchestrator.data.manifest import Preprocessing, SkippedFile
from orchestrator.data.preprocessing import preprocess_features
from orchestrator.data.readers import allocate_image_buffer, format_skipped_files
from orchestrator.data.tables.ctf import read_ctf
from orchestrator.data.tables.files import is_ctf
from orchestrator.data.tables.schema import CategoryColumn
from orchestrator.errors import DataError
from orchestrator.formatting import format_list
from orchestrator.progress import ProgressReporter

NamedFeatures = tuple[list[str], np.ndarray]  # one name per sample, and the samples' features


def read_inputs(
    inputs: Any, preprocessing: Preprocessing, reporter: ProgressReporter
) -> Iterator[NamedFeatures]:
    """Yield the features of `inputs` in order. See `Model.predict` for the accepted types."""
    if isinstance(inputs, Iterator) or _is_path_series(inputs, preprocessing):
        inputs = list(inputs)
    items = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if not items or getattr(inputs, "shape", ())[:1] == (0,):
        return
    if all(isinstance(item, str | os.PathLike) for item in items):
        yield from _read_paths([os.fsdecode(item) for item in items], preprocessing, reporter)
        return
    names, features = convert_values(inputs, preprocessing)
    for warning in list_unseen_category_warnings(features, preprocessing):
        reporter.log_info(warning)
    yield names, features


def convert_values(values: Any, preprocessing: Preprocessing) -> NamedFeatures:
    """Convert non-empty `values`: Pillow images, an array or a table.

    Strings in `values` are never treated as paths, so `values` may come from an HTTP request.
    """
    items = values if isinstance(values, list | tuple) else [values]
    if all(isinstance(item, Image.Image) for item in items):
        features = _convert_images(list(items), preprocessing)
    elif isinstance(items[0], Mapping) or hasattr(items[0], "iloc"):
        features = _convert_table(values, preprocessing)
    else:
        features = _convert_array(values, preprocessing)
    return [str(index) for index in range(len(features))], features


def read_table_file(
    file_name: str, preprocessing: Preprocessing, reporter: ProgressReporter
) -> NamedFeatures:
    """Read the table or CNTK text file `file_name`. Samples are named FILE:ROW, from row 1."""
    path = Path(file_name)
    if is_ctf(path):
        values, _ = read_ctf(path, int(np.prod(preprocessing.shape)))
        features = preprocess_features(values, preprocessing, str(path))
    else:
        from orchestrator.data.tables.readers import read_table

        encoding = preprocessing.table
        table = read_table(path, (encoding.target, *encoding.required_columns) if encoding else ())
        features = preprocess_features(table, preprocessing, str(path))
        for warning in (*table.notes, *list_unseen_category_warnings(features, preprocessing)):
            reporter.log_info(warning)
    return [f"{file_name}:{row}" for row in range(1, len(features) + 1)], features


def list_unseen_category_warnings(features: np.ndarray, preprocessing: Preprocessing) -> list[str]:
    """Return a warning for each category column in which most values were unseen in training.

    Such a column probably uses other spellings than the training data.
    """
    warnings, start = [], 0
    for column in preprocessing.table.columns if preprocessing.table else ():
        encoded, start = features[:, start : start + column.width], start + column.width
        if not isinstance(column, CategoryColumn) or column.rare_count:
            continue
        if (unseen_count := np.count_nonzero(~encoded.any(1))) > len(encoded) / 2:
            known_values = format_list(filter(None, column.values), 5)
            warnings.append(
                f"Column {column.name}: {unseen_count:,} of {len(encoded):,} values are not among "
                f"the training categories ({known_values})."
            )
    return warnings


def _is_path_series(inputs: Any, preprocessing: Preprocessing) -> bool:
    return (
        preprocessing.pixel_max is not None
        and getattr(inputs, "ndim", None) == 1
        and all(isinstance(item, str | os.PathLike) for item in inputs)
    )


def _read_paths(
    paths: list[str], preprocessing: Preprocessing, reporter: ProgressReporter
) -> Iterator[NamedFeatures]:
    files = [file for path in paths for file in _expand_path(path)]
    for are_images, group in groupby(files, key=is_image):
        if are_images:
            yield _read_image_files(list(group), preprocessing, reporter)
        else:
            yield from (read_table_file(file, preprocessing, reporter) for file in group)


def _expand_path(path: str) -> list[str]:
    """Return `path`, or the images below it if it is a directory.

    Paths stay strings, because `Path` would normalize the name that a prediction reports.
    """
    path = os.path.expanduser(path)  # noqa: PTH111
    if not os.path.exists(path):  # noqa: PTH110
        raise DataError(f"{path or 'An empty path'} does not exist. Check the path.")
    if not Path(path).is_dir():
        return [path]
    if images := list_images(Path(path)):
        return [f"{path.rstrip('/')}/{image}" for image in images]
    raise DataError(f"{path} contains no images. Pass images, image directories or a table.")


def _read_image_files(
    paths: list[str], preprocessing: Preprocessing, reporter: ProgressReporter
) -> NamedFeatures:
    decoder = _require_decoder(preprocessing, paths[0])
    images = allocate_image_buffer(len(paths), decoder, Path(tempfile.gettempdir()))
    failures = decode_files(list(map(Path, paths)), decoder, images, "Decoding images", reporter)
    # Skipping an image would misalign the predictions with the inputs.
    if failures:
        files = [
            SkippedFile(file=escape_path(paths[index]), reason=reason)
            for index, reason in failures.items()
        ]
        raise DataError(
            f"Cannot decode these images. Repair or remove them:\n{format_skipped_files(files)}"
        )
    return paths, preprocessing.scale_uint8_images(images)


def _convert_images(images: list[Image.Image], preprocessing: Preprocessing) -> np.ndarray:
    decoder = _require_decoder(preprocessing, "The input")
    decoded = np.empty((len(images), *decoder.shape), np.uint8)
    for index, image in enumerate(images):
        try:
            decoded[index] = decoder.decode_image(image)
        except Exception as error:  # Pillow reads files lazily, and raises many exception types.
            raise DataError(
                f"Cannot decode image {index} ({error}). "
                "Check that its file is complete and still open."
            ) from None
    return preprocessing.scale_uint8_images(decoded)


def _convert_table(values: Any, preprocessing: Preprocessing) -> np.ndarray:
    from orchestrator.data.tables.readers import convert_to_table

    table = convert_to_table(values)
    return preprocess_features(table, preprocessing, table.source)


def _convert_array(values: Any, preprocessing: Preprocessing) -> np.ndarray:
    has_columns = preprocessing.has_columns
    try:
        array = np.asarray(_convert_tensors(values), dtype=object if has_columns else None)
    except (ValueError, TypeError, RuntimeError):
        array = None
    if has_columns and array is not None and array.ndim in (1, 2):
        return _convert_table(np.atleast_2d(array), preprocessing)
    if array is None or array.dtype.kind not in "buif" or array.ndim == 0:
        raise DataError(
            f"Cannot predict from this {type(values).__name__}. Pass paths, Pillow images, a "
            f"table, or a numeric array whose samples have shape {preprocessing.shape}."
        )
    # Add a batch dimension to a single sample. A batch of one gives the same result either way.
    if array.size == np.prod(preprocessing.shape) and (array.ndim == 1 or len(array) > 1):
        array = array[None]
    return preprocess_features(array, preprocessing, "The array")


def _convert_tensors(values: Any) -> Any:
    """Convert tensors in `values` to arrays, including CUDA, bfloat16 and autograd tensors."""
    if hasattr(values, "detach"):  # Duck typing, so that the table worker imports no torch.
        return values.detach().cpu().float().numpy()
    if isinstance(values, list | tuple) and hasattr(values[0], "detach"):
        return [_convert_tensors(value) for value in values]
    return values


def _require_decoder(preprocessing: Preprocessing, source: str) -> ImageDecoder:
    if (decoder := ImageDecoder.from_preprocessing(preprocessing)) is None:
        raise DataError(f"{source} is an image, but this model was not trained on images.")
    return decoder

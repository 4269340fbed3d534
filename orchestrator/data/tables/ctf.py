"""The reader for the CNTK text format (CTF): `|digit 0 0 1 |pixels 0 .5 3:1 |# comment`."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.tables.files import MAX_CELLS, make_empty_error, read_utf8
from orchestrator.errors import DataError
from orchestrator.formatting import format_list

_LABEL_STREAM_NAME = re.compile(r"(?i)labels?|class(es)?|targets?|digits?|y|l")
_FEATURE_STREAM_NAME = re.compile(r"(?i)features?|pixels?|inputs?|images?|x|f")
_SPARSE_VALUES = re.compile(rb"(\d{1,9}:[^\s:]+(\s+|$))*")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass
class _CtfStream:
    """The unparsed text and the line number of one named stream in each sample."""

    path: Path
    name: str
    texts: list[bytes] = field(default_factory=list)
    line_numbers: list[int] = field(default_factory=list)

    def make_error(self, row: int, message: str) -> DataError:
        return DataError(f"{self.path}, line {self.line_numbers[row]}: |{self.name} {message}")


def read_ctf(
    path: Path, feature_count: int | None = None
) -> tuple[NDArray[np.uint8 | np.float32], NDArray[np.object_] | None]:
    """Return raw features of shape (rows, `feature_count`), and label strings if `path` has any.

    The features are uint8 if that is lossless. `feature_count` is inferred if it is None.
    """
    streams = _split_streams(path)
    if len(streams) > 2:
        raise DataError(
            f"{path} has the streams {format_list(stream.name for stream in streams)}. "
            "Keep one stream of features and one of labels."
        )
    label_stream = _find_label_stream(streams) if len(streams) == 2 else None
    feature_stream = next(stream for stream in streams if stream is not label_stream)
    features = _parse_matrix(feature_stream, feature_count)
    labels = None if label_stream is None else _parse_labels(label_stream)
    as_uint8 = features.clip(0, 255).astype(np.uint8)
    return (as_uint8 if np.array_equal(as_uint8, features) else features), labels


def _split_streams(path: Path) -> list[_CtfStream]:
    streams: dict[bytes, _CtfStream] = {}
    previous_id = b""
    for line_number, line in enumerate(read_utf8(path).splitlines(), 1):
        sequence_id, *fields = (text.strip() for text in line.split(b"|"))
        entries = [[*text.split(None, 1), b""] for text in fields if text[:1] not in b"#"]
        location = f"{path}, line {line_number}"
        if sequence_id and not (sequence_id.isdigit() and fields):
            raise DataError(f"{location}: expected streams like `|labels 0 1 |features 0.5 2`.")
        if not entries:
            continue
        if sequence_id and sequence_id == previous_id:
            raise DataError(f"{location} continues a sequence. Put each sample on one line.")
        previous_id = sequence_id
        names = [entry[0] for entry in entries]
        streams = streams or {name: _CtfStream(path, name.decode()) for name in names}
        if sorted(names) != sorted(streams):
            expected = " and ".join(f"|{stream.name}" for stream in streams.values())
            raise DataError(f"{location}: expected {expected}, once each, as in the first sample.")
        for name, text, *_ in entries:
            streams[name].texts.append(text)
            streams[name].line_numbers.append(line_number)
    if not streams:
        raise make_empty_error(path)
    return list(streams.values())


def _find_label_stream(streams: list[_CtfStream]) -> _CtfStream:
    """Identify the labels among two `streams` by name, or else by their one-hot values."""
    for candidates in (
        [stream for stream in streams if _LABEL_STREAM_NAME.fullmatch(stream.name)],
        [stream for stream in streams if not _FEATURE_STREAM_NAME.fullmatch(stream.name)],
        [stream for stream in streams if _is_one_hot(stream)],
    ):
        if len(candidates) == 1:
            return candidates[0]
    first, second = streams
    raise DataError(
        f"{first.path}: either |{first.name} or |{second.name} could be the labels. "
        "Name the one-hot stream |labels."
    )


def _is_one_hot(stream: _CtfStream) -> bool:
    """Check the first 100 samples of `stream`."""
    samples = (_parse_sample(stream, row)[1] for row in range(min(100, len(stream.texts))))
    return all(values[values != 0].tolist() == [1] for values in samples)


def _parse_labels(stream: _CtfStream) -> NDArray[np.object_]:
    matrix = _parse_matrix(stream, None)
    classes: np.ndarray
    if matrix.shape[1] == 1 and b":" not in stream.texts[0]:  # a class index instead of one-hot
        classes = matrix[:, 0]
        is_valid = classes == classes.round()
    else:
        classes = matrix.argmax(axis=1)
        is_valid = (np.count_nonzero(matrix, axis=1) == 1) & (matrix.max(axis=1) == 1)
    if not is_valid.all():
        message = "is not one-hot. Mark exactly one class with a 1."
        raise stream.make_error(int(is_valid.argmin()), message)
    return np.array([str(int(index)) for index in classes.tolist()], dtype=object)


def _parse_matrix(stream: _CtfStream, width: int | None) -> NDArray[np.float32]:
    """Return a row for each sample of `stream`.

    The default `width` is that of the first dense sample, or else the highest sparse index plus 1.
    """
    samples = [_parse_sample(stream, row) for row in range(len(stream.texts))]
    min_widths = [
        len(values) if indices is None else int(indices.max(initial=0)) + 1
        for indices, values in samples
    ]
    dense_widths = (len(values) for indices, values in samples if indices is None)
    width = width or next(dense_widths, max(min_widths))
    if width * len(samples) > MAX_CELLS:
        raise stream.make_error(
            int(np.argmax(min_widths)),
            f"implies {width:,} values per sample, over the limit of {MAX_CELLS:,} values in "
            "total. Use fewer samples or features.",
        )
    matrix = np.zeros((len(samples), width), np.float32)
    for row, (indices, values) in enumerate(samples):
        if indices is None and len(values) != width:
            raise stream.make_error(row, f"has {len(values):,} values. Expected {width:,}.")
        if min_widths[row] > width:
            raise stream.make_error(row, f"has index {min_widths[row] - 1}. Use 0 to {width - 1}.")
        matrix[row, slice(None) if indices is None else indices] = values
    return matrix


def _parse_sample(
    stream: _CtfStream, row: int
) -> tuple[NDArray[np.int32] | None, NDArray[np.float32]]:
    """Return the indices of sample `row`, or None if it is dense, and its values."""
    text = stream.texts[row]
    is_sparse = b":" in text or not text
    if is_sparse and not _SPARSE_VALUES.fullmatch(text):
        token = next(token for token in text.split() if not _SPARSE_VALUES.fullmatch(token))
        raise stream.make_error(row, f"has {_quote_token(token)}. Write index:value.")
    text = text.replace(b":", b" ")
    if (numbers := _parse_floats(text)) is None:
        token = next(token for token in text.split() if _parse_floats(token) is None)
        raise stream.make_error(row, f"has {_quote_token(token)}, not a number. Correct it.")
    if is_sparse:
        return numbers[::2].astype(np.int32), numbers[1::2].astype(np.float32)
    return None, numbers.astype(np.float32)


def _parse_floats(text: bytes) -> NDArray[np.float64] | None:
    """Return the numbers in `text`, or None if any token is not a finite float32."""
    try:
        numbers = np.loadtxt([text], ndmin=1, comments=None) if text else np.empty(0)
    except ValueError:
        return None
    return numbers if (np.abs(numbers) <= _FLOAT32_MAX).all() else None


def _quote_token(token: bytes) -> str:
    return repr(token[:40].decode(errors="replace"))

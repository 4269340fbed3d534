"""Request bodies: receiving within the size and time limits, and parsing of JSON and multipart."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, override

import numpy as np
from pydantic_core import from_json
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from orchestrator.data.manifest import Preprocessing
from orchestrator.errors import DataError
from orchestrator.formatting import format_list
from orchestrator.inference.inputs import NamedFeatures, convert_values
from orchestrator.serving.limits import RequestLimits, RequestTooLargeError, format_megabytes

JSON_MEDIA_TYPE = "application/json"
MULTIPART_MEDIA_TYPE = "multipart/form-data"
_UPLOAD_HINT = "Upload files as multipart/form-data, as in `curl -F files=@FILE`"
_ROWS_SYNTAX = '{"inputs": [{"COLUMN": VALUE, ...}, ...]}'
_STROKES_SYNTAX = '{"strokes": [[[x, y], [x, y], ...], ...]}'


def is_multipart(request: Request) -> bool:
    """Return True for a multipart body and False for JSON. Respond with 415 to any other body."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type not in (JSON_MEDIA_TYPE, MULTIPART_MEDIA_TYPE):
        raise HTTPException(
            415, f"{_UPLOAD_HINT}, or send JSON with Content-Type: {JSON_MEDIA_TYPE}."
        )
    if request.headers.get("content-encoding", "identity") != "identity":
        raise HTTPException(415, "Content-Encoding is not supported. Send an uncompressed body.")
    return media_type == MULTIPART_MEDIA_TYPE


async def receive_json_body(request: Request, limits: RequestLimits) -> bytes:
    chunks = _receive_chunks(request, limits.json_bytes, limits.silent_seconds)
    return b"".join([chunk async for chunk in chunks])


@asynccontextmanager
async def receive_files(request: Request, limits: RequestLimits) -> AsyncIterator[list[UploadFile]]:
    """Yield the uploaded files in order, regardless of their field names, and then close them."""
    parser = _UploadParser(request, limits)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(400, f"{error.message} {_UPLOAD_HINT}.") from None
    try:
        if not parser.is_complete:
            raise HTTPException(400, f"The upload is truncated. {_UPLOAD_HINT}.")
        files = [file for _, file in form.multi_items() if isinstance(file, UploadFile)]
        if not files:
            raise HTTPException(400, f"The request has no file. {_UPLOAD_HINT}.")
        yield files
    finally:
        await form.close()


class _UploadParser(MultiPartParser):
    """Starlette's parser, with a distinct error for too many files, and truncation detection.

    The base class raises one exception type for all errors, and ignores a truncated last file.
    """

    def __init__(self, request: Request, limits: RequestLimits) -> None:
        chunks = _receive_chunks(request, limits.upload_bytes, limits.silent_seconds)
        super().__init__(request.headers, chunks, max_files=limits.files + 1)
        self.is_complete = False
        self._file_count, self._max_file_count = 0, limits.files

    @override
    def on_part_end(self) -> None:
        super().on_part_end()
        self._file_count += isinstance(self.items[-1][1], UploadFile)
        if self._file_count > self._max_file_count:
            raise RequestTooLargeError(
                f"The request has more than {self._max_file_count:,} files. "
                "Split it into several requests."
            )

    @override
    def on_end(self) -> None:
        self.is_complete = True


async def _receive_chunks(
    request: Request, max_bytes: int, timeout_seconds: float
) -> AsyncGenerator[bytes, None]:
    def check_size(byte_count: int) -> None:
        if byte_count > max_bytes:
            raise RequestTooLargeError(
                f"The body exceeds the limit of {format_megabytes(max_bytes)}. "
                "Split it into several requests."
            )

    check_size(int(request.headers.get("content-length", 0)))
    received_bytes, has_more = 0, True
    while has_more:
        try:
            async with asyncio.timeout(timeout_seconds):
                message = await request.receive()
        except TimeoutError:
            detail = f"No data was received for {timeout_seconds:g} s. Retry the request."
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunk, has_more = message.get("body", b""), message.get("more_body", False)
        received_bytes += len(chunk)
        check_size(received_bytes)
        yield chunk


def parse_json_inputs(
    body: bytes, preprocessing: Preprocessing, limits: RequestLimits
) -> NamedFeatures:
    """Validate the JSON `body` of POST /predict, and convert its "inputs" to features."""
    shape = list(preprocessing.shape)
    array_syntax = f'{{"inputs": [SAMPLE, ...]}}, where SAMPLE is an array of shape {shape}'
    syntax = _ROWS_SYNTAX if preprocessing.has_columns else array_syntax
    inputs = _parse_single_key(body, "inputs", syntax)
    inputs = [inputs] if isinstance(inputs, dict) else inputs
    if not isinstance(inputs, list) or not inputs:
        raise DataError(f'"inputs" must be a non-empty list. Send {syntax}.')
    if preprocessing.has_columns or isinstance(inputs[0], dict):
        return convert_values(_validate_rows(inputs, limits), preprocessing)
    if (array := _convert_to_finite_array(inputs)) is None:
        raise DataError(
            f'"inputs" must contain only finite numbers, in lists of equal length. Send {syntax}, '
            "or upload files."
        )
    limits.check_sample_count(array.size // math.prod(preprocessing.shape))
    return convert_values(array, preprocessing)


def parse_json_strokes(body: bytes, limits: RequestLimits) -> list[np.ndarray]:
    """Validate the JSON `body` of POST /digit, and return its strokes, of shape (points, 2)."""
    strokes = _parse_single_key(body, "strokes", _STROKES_SYNTAX)
    if not isinstance(strokes, list) or not all(
        isinstance(stroke, list) and stroke for stroke in strokes
    ):
        raise DataError(f'"strokes" must be a list of lists of points. Send {_STROKES_SYNTAX}.')
    if sum(map(len, strokes)) > limits.stroke_points:
        raise RequestTooLargeError(
            f"The drawing has more than {limits.stroke_points:,} points. Clear it and draw again."
        )
    arrays = []
    for array in map(_convert_to_finite_array, strokes):
        if array is None or array.shape[1:] != (2,):
            raise DataError(f"Each point must be two finite numbers. Send {_STROKES_SYNTAX}.")
        arrays.append(array.astype(np.float64))
    return arrays


def _parse_single_key(body: bytes, key: str, syntax: str) -> Any:
    """Return the value of `key`, the only key of the JSON `body`. Errors quote `syntax`."""
    try:
        parsed = from_json(body, allow_inf_nan=False)  # This parser also limits the nesting depth.
    except ValueError as error:
        raise DataError(
            f"The body is not valid JSON ({error}). Send {syntax}. JSON has no NaN or Infinity; "
            "use null for a missing value."
        ) from None
    if not isinstance(parsed, dict) or parsed.keys() != {key}:
        raise DataError(f'The body must be an object whose only key is "{key}". Send {syntax}.')
    return parsed[key]


def _convert_to_finite_array(values: list[Any]) -> np.ndarray | None:
    """Return `values` as float32, or None if they are ragged, non-numeric or non-finite."""
    try:
        with np.errstate(over="ignore"):
            array = np.array(values, np.float32)
    except (ValueError, TypeError, OverflowError):
        return None
    return array if np.isfinite(array).all() else None


def _validate_rows(inputs: list[Any], limits: RequestLimits) -> list[Any]:
    """Return `inputs` as rows: objects, or lists of cells in the training file's column order."""
    rows: list[Any] = inputs if isinstance(inputs[0], dict | list) else [inputs]
    limits.check_sample_count(len(rows))
    row_type, column_count = type(rows[0]), len(rows[0])
    for index, row in enumerate(rows):
        if type(row) is not row_type or (row_type is list and len(row) != column_count):
            raise DataError(
                f"Input {index} differs from input 0 in type or length. Send {_ROWS_SYNTAX}."
            )
        cells = row.values() if row_type is dict else row
        if any(isinstance(cell, dict | list) for cell in cells):
            raise DataError(
                f"Input {index} has a list or an object in a cell. Use a number, a string, true, "
                f"false or null, as in {_ROWS_SYNTAX}."
            )
        if row_type is dict and (mismatched_keys := row.keys() ^ rows[0].keys()):
            raise DataError(
                f"Only one of inputs 0 and {index} has {format_list(sorted(mismatched_keys))}. "
                "Use the same columns in every row, with null for a missing value."
            )
    if column_count > limits.json_columns or column_count * len(rows) > limits.json_cells:
        raise RequestTooLargeError(
            f"The rows have more than {limits.json_columns:,} columns or {limits.json_cells:,} "
            "cells. Send fewer rows per request, with only the model's columns."
        )
    return rows

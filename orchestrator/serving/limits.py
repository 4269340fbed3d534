"""Resource limits for one request. Imports no torch, because the table worker uses it."""

import math
from dataclasses import dataclass, replace
from typing import Self

from orchestrator.errors import DataError

_MAX_OUTPUT_VALUES = 2_000_000
_MAX_INPUT_VALUES = 50_000_000


class RequestTooLargeError(DataError):
    """A request exceeds one of the `RequestLimits`. The server responds with status 413."""


@dataclass(frozen=True)
class RequestLimits:
    """The maximum sizes and durations of one request."""

    # The field names are the keys of "limits" in GET /model.
    upload_bytes: int = 100_000_000
    json_bytes: int = 20_000_000
    silent_seconds: float = 30  # the read timeout for each chunk of the body
    files: int = 1000
    samples: int = 100_000
    picture_pixels: int = 65_000_000
    request_pixels: int = 1_000_000_000
    stroke_points: int = 20_000
    json_columns: int = 20_000
    json_cells: int = 5_000_000
    unpacked_bytes: int = 200_000_000
    table_memory_bytes: int = 2_000_000_000
    table_seconds: float = 60

    def adapt_to_model(self, shape: tuple[int, ...], class_count: int) -> Self:
        """Return a copy with a lower `samples` limit if `shape` or `class_count` is large."""
        max_samples = min(_MAX_OUTPUT_VALUES // class_count, _MAX_INPUT_VALUES // math.prod(shape))
        return replace(self, samples=min(self.samples, max(1, max_samples)))

    def check_sample_count(self, count: int) -> None:
        if count > self.samples:
            raise RequestTooLargeError(
                f"The request has {count:,} rows or images, but the limit is {self.samples:,}. "
                "Split it into several requests."
            )


def format_megabytes(byte_count: int) -> str:
    return f"{byte_count / 1e6:,g} MB"

"""The in-memory table that the readers of all formats return."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.tables.cells import BoolArray, Cells, fold_text, normalize_text
from orchestrator.data.tables.files import make_empty_error
from orchestrator.data.tables.notation import detect_common_decimal_mark
from orchestrator.data.tables.schema import DecimalMark
from orchestrator.errors import DataError


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns of equal length. Without a header, the names are the indices "0", "1"..."""

    source: str
    names: tuple[str, ...]
    columns: tuple[Cells, ...] = field(repr=False)
    has_header: bool = True
    delimiter: str = ""
    notes: tuple[str, ...] = ()  # messages about rows that the reader dropped or padded

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, name: str) -> Cells:
        return self._column_by_name[self.find_column(name) or name]

    def find_column(self, name: str) -> str | None:
        """Return the column name that matches `name`, ignoring case, spaces and underscores."""
        if name in self._column_by_name:
            return name
        candidates = self._names_by_key.get(_get_name_key(name), [])
        if len(candidates) > 1:
            candidates = [other for other in candidates if fold_text(other) == fold_text(name)]
        return candidates[0] if candidates else None

    def check_cells(self, name: str, is_invalid: BoolArray, message: str) -> None:
        """Raise DataError with `message` for the first row of column `name` that `is_invalid`."""
        if count := int(is_invalid.sum()):
            row = int(is_invalid.argmax())
            value = str(self[name][row].as_py())[:60]
            summary = f" The column has {count:,} such cells." if count > 1 else ""
            raise DataError(
                f"{self.source}, data row {row + 1}, column {name}: {value!r} {message}{summary}"
            )

    @cached_property
    def decimal_mark(self) -> DecimalMark | None:
        return detect_common_decimal_mark(self.columns)

    @cached_property
    def _column_by_name(self) -> dict[str, Cells]:
        return dict(zip(self.names, self.columns, strict=True))

    @cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name in self.names:
            groups.setdefault(_get_name_key(name), []).append(name)
        return groups


def build_table(
    source: str,
    header: Sequence[str] | None,
    columns: Iterable[Cells],
    delimiter: str = "",
    notes: Sequence[str] = (),
) -> Table:
    """Return a table with unique column names, without the columns that are empty and unnamed."""
    cells = [_normalize_type(column) for column in columns]
    if not cells or not len(cells[0]):
        raise make_empty_error(source)
    messages = tuple(f"{source}: {note}." for note in notes)
    if header is None:
        # In a single row, an empty last cell is more likely a missing value than a stray delimiter.
        while len(cells) > 1 and len(cells[-1]) > 1 and _is_blank(cells[-1]):
            cells.pop()
        names = tuple(map(str, range(len(cells))))
        return Table(source, names, tuple(cells), False, delimiter, messages)
    indices = [i for i, name in enumerate(header) if name.strip() or not _is_blank(cells[i])] or [0]
    names = _deduplicate_names([normalize_text(header[i]) or f"Unnamed: {i}" for i in indices])
    return Table(source, names, tuple(cells[i] for i in indices), True, delimiter, messages)


def _get_name_key(name: str) -> str:
    return fold_text(name).replace(" ", "").replace("_", "")


def _deduplicate_names(names: Sequence[str]) -> tuple[str, ...]:
    """Add numeric suffixes to repeated `names`, so that they match a DataFrame of the file."""
    unique_names: dict[str, None] = {}
    for name in names:
        candidate, suffix = name, 0
        while candidate in unique_names:
            suffix += 1
            candidate = f"{name}.{suffix}"
        unique_names[candidate] = None
    return tuple(unique_names)


def _is_blank(cells: Cells) -> bool:
    return not pc.any(pc.not_equal(cells.cast(pa.string()), "")).as_py()


def _normalize_type(cells: Cells) -> Cells:
    """Cast `cells` to numbers, UTC timestamps, or trimmed strings without nulls."""
    cell_type = cells.type
    if pa.types.is_dictionary(cell_type):
        return _normalize_type(cells.cast(cell_type.value_type))
    if pa.types.is_integer(cell_type) or pa.types.is_floating(cell_type):
        return cells
    if pa.types.is_decimal(cell_type):
        return cells.cast(pa.float64())
    if pa.types.is_duration(cell_type):
        return cells.cast(pa.duration("ms"), safe=False).cast(pa.int64())
    if pa.types.is_timestamp(cell_type) or pa.types.is_date(cell_type):
        return cells.cast(pa.timestamp("us"), safe=False)
    try:
        texts = cells.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # lists, structs and binary values
        texts = pa.chunked_array([["" if v is None else str(v) for v in cells.to_pylist()]])
    return pc.utf8_trim_whitespace(texts.fill_null(""))

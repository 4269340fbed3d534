"""Text views of a dataset."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.table import Table

from orchestrator.console.output import add_row, create_table
from orchestrator.data.manifest import Manifest
from orchestrator.data.readers import format_skipped_files

if TYPE_CHECKING:
    from orchestrator.commands.inspect_data import DataReport


def format_data_summary(manifest: Manifest) -> str:
    split_sizes = ", ".join(
        f"{manifest.get_sample_count(split):,} {split}" for split in manifest.class_counts
    )
    shape = manifest.preprocessing.shape
    inputs = f"{shape[0]} inputs" if len(shape) == 1 else "x".join(map(str, shape))
    tier = "; streamed" if manifest.streamed_from else ""
    return f"{manifest.name}: {split_sizes}; {inputs}; {len(manifest.classes)} classes{tier}"


def format_data_warnings(manifest: Manifest, max_files: int = 20) -> list[str]:
    """Return the messages in `manifest`, and a list of up to `max_files` skipped files."""
    if not manifest.skipped:
        return list(manifest.notes)
    skipped_files = format_skipped_files(manifest.skipped, max_files)
    return [*manifest.notes, f"Skipped these unusable files:\n{skipped_files}"]


def render_data_report(report: "DataReport") -> Iterator[RenderableType]:
    manifest = report.manifest
    yield f"{format_data_summary(manifest)}; fingerprint {manifest.fingerprint}\n"
    yield from (_render_class_balance(manifest), "")
    if report.columns:
        table = create_table("column", "type")
        for name, column_type in report.columns.items():
            add_row(table, name, column_type)
        yield from (table, "")
    yield from format_data_warnings(manifest, max_files=len(manifest.skipped))
    for split, duplicates in report.duplicates.items():
        yield (
            f"{duplicates.count:,} of the {manifest.get_sample_count(split):,} {split} samples "
            "have the same inputs as a training sample."
        )
        yield from (f"  {sample} = {train_sample}" for sample, train_sample in duplicates.examples)
    if report.mosaic:
        yield f"Mosaic of preprocessed samples: {report.mosaic}"


def _render_class_balance(manifest: Manifest) -> Table:
    table = create_table("class", *(f">{split}" for split in manifest.class_counts), ">fraction")
    for index, name in enumerate(manifest.classes):
        counts = [class_counts[index] for class_counts in manifest.class_counts.values()]
        train_fraction = counts[0] / manifest.get_sample_count("train")
        add_row(table, name, *(f"{count:,}" for count in counts), f"{train_fraction:.1%}")
    return table

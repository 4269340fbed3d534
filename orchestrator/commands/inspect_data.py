"""The `data` command: validation and a summary of the data, without training."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from orchestrator.commands.invocation import Invocation
from orchestrator.config.resolution import compose_run
from orchestrator.data.inspection import DuplicateSamples, find_duplicates, save_mosaic
from orchestrator.data.manifest import Manifest, SkippedFile
from orchestrator.data.tiers import open_split
from orchestrator.driver.listener import RunListener
from orchestrator.driver.preparation import InputCache
from orchestrator.errors import InputError
from orchestrator.spec.data import DataSpec, Split
from orchestrator.storage.local import ensure_home_subdirectory


@dataclass(frozen=True)
class DataReport:
    """A dataset's manifest, the samples that duplicate training samples, and a mosaic image."""

    manifest: Manifest
    duplicates: dict[Split, DuplicateSamples]
    mosaic: Path | None

    @property
    def columns(self) -> dict[str, str]:
        table = self.manifest.preprocessing.table
        return dict(table.describe_columns()) if table else {}

    def to_json(self) -> dict[str, Any]:
        return self.manifest.model_dump(mode="json", exclude={"preprocessing"}) | {
            "shape": self.manifest.preprocessing.shape,
            "sizes": {
                split: self.manifest.get_sample_count(split) for split in self.manifest.class_counts
            },
            "columns": self.columns,
            "duplicates": {split: asdict(samples) for split, samples in self.duplicates.items()},
            "mosaic": self.mosaic and str(self.mosaic),
        }


def inspect_data(
    invocation: Invocation, listener: RunListener, mosaic: Path | None = None
) -> DataReport:
    """Prepare the data and read every sample. For images, save a mosaic to the path `mosaic`."""
    spec = compose_run(invocation.overrides, invocation.config_dir)
    inputs = InputCache(spec, listener)
    spec = inputs.resolve_dataset(spec)
    if (data := inputs.get_dataset(spec)) is None or not isinstance(spec.data, DataSpec):
        raise InputError(
            "Cannot inspect user-defined DataLoaders. Set data.path, or set data._target_ to a "
            "Dataset."
        )
    skipped_files: list[SkippedFile] = []
    splits = {
        split: open_split(data, split, spec.data, skipped_files.append)[0]
        for split in data.manifest.class_counts
    }
    with listener.track_task("Reading every sample", sum(map(len, splits.values()))) as advance:
        duplicates = find_duplicates(data, splits, advance)
    manifest = data.manifest.model_copy(
        update={"skipped": (*data.manifest.skipped, *skipped_files)}
    )
    if manifest.preprocessing.pixel_max is None:
        return DataReport(manifest, duplicates, None)
    mosaic = mosaic or ensure_home_subdirectory("mosaics") / f"{manifest.fingerprint}.png"
    try:
        save_mosaic(data, splits["train"], spec.data.augment, spec.seed, mosaic)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot save --mosaic={mosaic}: {error}. Use a .png path in an existing directory."
        ) from None
    return DataReport(manifest, duplicates, mosaic)

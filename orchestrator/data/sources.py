"""The local files that data settings refer to, for uploading them to a cluster."""

import os
from dataclasses import dataclass
from pathlib import Path

from orchestrator.data.discovery import detect_layout
from orchestrator.data.download import download_dataset
from orchestrator.data.preparation import locate_data
from orchestrator.data.tiers import create_decoder, should_stream
from orchestrator.progress import ProgressReporter
from orchestrator.spec.data import DataSpec, is_s3_uri


@dataclass(frozen=True)
class LocalDataSource:
    root: Path  # a file or a directory
    files: tuple[str, ...]  # only the data files, relative to the parent of `root`
    is_streamed: bool

    @property
    def name(self) -> str:
        return self.root.name

    def get_path(self, file: str) -> str:
        return f"{self.root.parent}/{file}"


def find_local_sources(spec: DataSpec, reporter: ProgressReporter) -> dict[str, LocalDataSource]:
    """Return the source for each value of `spec.get_origins()` that is not in S3."""
    splits = locate_data(spec, reporter).splits
    is_streamed = should_stream(spec, [*splits.values()], create_decoder(spec, splits.get("train")))
    sources = {}
    for key, origin in spec.get_origins().items():
        if is_s3_uri(origin):
            continue
        path: Path | str = origin
        if spec.download and not getattr(spec, key):
            path = download_dataset(spec.download, reporter)
        # Resolve only paths with "..", because the name of a symlink is the name of the dataset.
        root = Path(os.path.realpath(path) if ".." in Path(path).parts else path)
        layout = detect_layout(root, spec.kind if key == "path" else "auto")
        files = dict.fromkeys(
            f"{split_files.root.relative_to(root.parent).as_posix()}/{file}".removeprefix("./")
            for split_files in layout.splits.values()
            for file in split_files.files
        )
        sources[origin] = LocalDataSource(root, tuple(files), is_streamed)
    return sources

"""Writes a row's resolved settings to a file for the peers, so that all sides do the same work."""

import gzip
import json
from pathlib import Path

from orchestrator.config.resolution import compose_sweep
from orchestrator.data.discovery import detect_layout
from orchestrator.data.manifest import PreparedData, get_origins_path
from orchestrator.data.preparation import prepare_data
from orchestrator.data.streamed.stream import FileIndex
from orchestrator.patching import patch_environment
from orchestrator.progress import ProgressReporter
from orchestrator.sweeps.pruning import SuccessiveHalvingPruner
from orchestrator.sweeps.sampling import TrialSampler


def write_task(
    overrides: list[str], is_sweep: bool, scratch: Path, max_trials: int | None = None
) -> Path:
    config = compose_sweep(overrides)
    spec, sampler = config.base_spec, TrialSampler(config.search, config.base_spec)
    pruner = SuccessiveHalvingPruner(config.search, spec)
    with patch_environment({"ORCHESTRATOR_HOME": str(scratch)}):
        data = prepare_data(spec.data, ProgressReporter())
    preprocessing, path = data.manifest.preprocessing, Path(spec.data.path)
    if path.is_file():
        kind, source = "table", path
    elif any(path.glob("*-ubyte.gz")):
        kind, source = "idx", _unpack_mnist(path, scratch)
    elif data.manifest.streamed_from:
        kind, source = "photos", path
    else:
        kind, source = "images", detect_layout(str(path)).splits["train"].root
    rates = []
    if is_sweep and spec.sweep.stop_at:
        rates = [config.search.space["optim.lr"].low, config.search.space["optim.lr"].high]
    elif is_sweep:  # the rates that orchestrator will sample
        rates = [sampler.ask()[1]["optim.lr"] for _ in range(config.search.trial_count)]
    if kind == "photos":
        rows = {split: _list_streamed_files(data, split) for split in ("train", "val")}
    else:
        rows = _get_split_indices(
            data, ("train", "val", "test") if kind == "table" else ("train", "val")
        )
    task = spec.model_dump(mode="json") | {
        "kind": kind,
        "source": str(source),
        "shape": preprocessing.shape,
        "classes": len(data.manifest.classes),
        "mean": [value / 255 for value in preprocessing.mean],
        "std": [value / 255 for value in preprocessing.std],
        "rows": rows,
        "rates": rates[:max_trials],
        "grace": min(pruner.get_rungs(spec.train.validation_count), default=None),
    }
    file = scratch / "task.json"
    file.write_text(json.dumps(task))
    return file


def write_breast_cancer_table(scratch: Path) -> Path:
    """Write the Wisconsin breast cancer table, by Wolberg, Street and Mangasarian."""
    from sklearn.datasets import load_breast_cancer

    load_breast_cancer(as_frame=True).frame.to_csv(scratch / "breast_cancer.csv", index=False)
    return scratch / "breast_cancer.csv"


def _unpack_mnist(directory: Path, scratch: Path) -> Path:
    """Unpack the IDX files into torchvision's directory layout."""
    raw = scratch / "MNIST" / "raw"
    raw.mkdir(parents=True, exist_ok=True)
    for file in directory.glob("*.gz"):
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    return scratch


def _list_streamed_files(data: PreparedData, split: str) -> dict[str, object]:
    index = FileIndex.load(data.manifest.streamed_from[split], data.directory, split)
    return {"root": index.root, "names": [index[row][0] for row in range(len(index))]}


def _get_split_indices(data: PreparedData, splits: tuple[str, ...]) -> dict[str, list[int]]:
    origins = {
        name: json.loads(get_origins_path(data.directory, name).read_bytes()) for name in splits
    }
    sorted_origins = sorted(
        origin for split_origins in origins.values() for origin in split_origins
    )
    index_by_origin = {origin: index for index, origin in enumerate(sorted_origins)}
    return {
        name: [index_by_origin[origin] for origin in split_origins]
        for name, split_origins in origins.items()
    }

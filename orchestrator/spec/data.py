"""The `data` settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator
from pydantic_core import PydanticCustomError

from orchestrator.spec.base import (
    FractionBelowOne,
    FrozenModel,
    NonEmptyStr,
    NonNegativeFloat,
    PositiveInt,
    Seed,
    StrictBool,
)
from orchestrator.spec.target import TargetSpec

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
DataFormat = Literal["idx", "cifar", "table", "ctf", "image_folder"]
PATH_KEYS = ("path", "val_path", "test_path")
ResizeMode = Literal["stretch", "crop"]
JpegDecoder = Literal["auto", "cpu", "gpu"]
FRACTION_OR_COUNT_ERROR = "fraction_or_count"  # a pydantic error type
# The working and home directories that data paths are relative to, if not this process's.
_PATH_BASE: ContextVar[tuple[Path, Path] | None] = ContextVar("path_base", default=None)


def is_s3_uri(path: str | None) -> bool:
    return path is not None and path.startswith("s3://")


def _resolve_data_path(path: str) -> str:
    if is_s3_uri(path):
        return path.rstrip("/")
    if "://" in path:
        raise ValueError("must be a local file or directory, or an s3:// prefix of images")
    if base := _PATH_BASE.get():
        working_directory, home_directory = base
        is_in_home = f"{path}/".startswith("~/")
        return str(home_directory / path[2:] if is_in_home else working_directory / path)
    return str(Path(path).expanduser().absolute())


@contextmanager
def resolve_paths_against(working_directory: Path, home_directory: Path) -> Iterator[None]:
    """Resolve data paths in the block as on the machine that submitted the job."""
    token = _PATH_BASE.set((working_directory, home_directory))
    try:
        yield
    finally:
        _PATH_BASE.reset(token)


def _validate_fraction_or_count(value: object) -> float:
    if type(value) is int and value >= 0:
        return value
    if type(value) is float and 0 <= value < 1:
        return value
    raise PydanticCustomError(
        FRACTION_OR_COUNT_ERROR, "must be a fraction below 1, or an integer number of samples"
    )


def _validate_nonzero_size(value: float) -> float:
    if value == 0:
        raise ValueError("must be above 0, since the best weights are chosen on validation data")
    return value


DataLocation = Annotated[NonEmptyStr, AfterValidator(_resolve_data_path)]
PixelCount = Annotated[int, Field(strict=True, ge=0, le=512)]
FractionOrCount = Annotated[float | int, PlainValidator(_validate_fraction_or_count)]


class AugmentSpec(FrozenModel):
    flip: StrictBool
    rotation: Annotated[NonNegativeFloat, Field(le=180)]
    zoom: FractionBelowOne
    shift: PixelCount
    crop: FractionBelowOne  # the minimum area fraction of a random crop; 0 disables cropping
    cutout: PixelCount
    mixup: NonNegativeFloat
    cutmix: NonNegativeFloat

    @property
    def is_enabled(self) -> bool:
        return any(vars(self).values())

    @property
    def mixes_samples(self) -> bool:
        return bool(self.mixup or self.cutmix)


class DownloadSpec(FrozenModel):
    url: NonEmptyStr
    md5: dict[NonEmptyStr, NonEmptyStr]


class DataSpec(FrozenModel):
    name: NonEmptyStr | None
    kind: Literal["auto", DataFormat]
    path: DataLocation | None
    val_path: DataLocation | None
    test_path: DataLocation | None
    download: DownloadSpec | None
    dataset: TargetSpec | None = None  # the user's Dataset, instead of files
    class_names: dict[NonEmptyStr, NonEmptyStr] | None
    target: NonEmptyStr | None
    columns: Annotated[tuple[NonEmptyStr, ...], Field(min_length=1)] | None
    val_size: Annotated[FractionOrCount, AfterValidator(_validate_nonzero_size)]
    test_size: FractionOrCount
    split_seed: Seed
    train_limit: PositiveInt | None
    test_limit: PositiveInt | None
    image_size: Annotated[PositiveInt, Field(le=2048)] | None
    channels: Literal[1, 3] | None
    resize: ResizeMode
    max_bad_share: FractionBelowOne
    normalize: Literal["standard", "unit"]
    tier: Literal["auto", "decoded", "streamed"]
    disk_cache_gb: NonNegativeFloat
    jpeg_decoder: JpegDecoder
    batch_size: PositiveInt
    augment: AugmentSpec

    def get_origins(self) -> dict[str, str]:
        """Return the identity of each data source, by the path key that can point to a copy.

        An identity is a path or, for a download, its MD5 checksums.
        """
        downloaded = {"path": " ".join(self.download.md5.values())} if self.download else {}
        return downloaded | {key: path for key in PATH_KEYS if (path := getattr(self, key))}

    def get_preparation_settings(self) -> dict[str, Any]:
        """Return the settings that determine the data cache. The others apply per batch."""
        per_batch_keys = {"batch_size", "augment", "disk_cache_gb", "jpeg_decoder"}
        settings = self.model_dump(mode="json", exclude=per_batch_keys)
        if self.dataset is None:  # keeps the keys of older caches and journals valid
            del settings["dataset"]
        return settings | {"crops": self.augment.crop > 0}

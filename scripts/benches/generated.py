"""Generates data sets for the benchmarks."""

import gzip
import os
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import csv
from sklearn.datasets import load_digits, load_sample_images

_DISTINCT_PHOTO_COUNT = 200


def write_photos(
    directory: Path,
    count: int,
    class_count: int,
    width: int,
    quality: int = 93,
    aspect: float = 3 / 4,
) -> Path:
    """Write `count` crops of scikit-learn's two photos; all but the first 200 are hard links."""
    rng = np.random.default_rng(0)
    sources = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    files: list[str] = []
    for label in range(class_count):
        (directory / f"n{label:08}").mkdir(parents=True)
    for index in range(count):
        file = f"{directory}/n{index % class_count:08}/n{index % class_count:08}_{index}.JPEG"
        if index >= _DISTINCT_PHOTO_COUNT:
            os.link(files[index % _DISTINCT_PHOTO_COUNT], file)
            continue
        left, top = rng.integers(0, (140, 52)).tolist()
        crop = sources[index % 2].crop((left, top, left + 500, top + 375))
        crop.resize((width, int(width * aspect)), Image.Resampling.LANCZOS).save(
            file, quality=quality
        )
        files.append(file)
    return directory


def write_imagenet_like(directory: Path) -> Path:
    """Write 40 training batches and one validation batch of JPEGs of ImageNet's typical size."""
    return write_photos(directory, 41 * 256, 100, 500, quality=97)


def write_cifar10_like(directory: Path) -> Path:
    for split, count in (("train", 50_000), ("test", 10_000)):
        write_photos(directory / split, count, 10, 32, aspect=1)
    return directory


def write_mnist_like(directory: Path) -> Path:
    """Write IDX files of MNIST's size, from scikit-learn's digits, enlarged and with noise."""
    rng, digits = np.random.default_rng(0), load_digits()
    enlarged = np.pad(digits.images.repeat(3, 1).repeat(3, 2) * 14, ((0, 0), (2, 2), (2, 2)))
    directory.mkdir(parents=True)
    for prefix, count in (("train", 60_000), ("t10k", 10_000)):
        rows = rng.integers(0, len(enlarged), count)
        images = enlarged.astype(np.uint8)[rows] + rng.integers(0, 32, (count, 28, 28), np.uint8)
        for name, array in (("images", images), ("labels", digits.target[rows].astype(np.uint8))):
            header = struct.pack(f">2x2B{array.ndim}I", 8, array.ndim, *array.shape)
            file = directory / f"{prefix}-{name}-idx{array.ndim}-ubyte.gz"
            file.write_bytes(gzip.compress(header + array.tobytes(), compresslevel=0))
    return directory


def write_titanic_like(directory: Path) -> Path:
    """Write a table with the size and the columns that `experiment=titanic` reads."""
    rng, row_count = np.random.default_rng(0), 891
    is_female, ticket_class = rng.random(row_count) < 0.35, rng.integers(1, 4, row_count)
    columns = {
        "Survived": (rng.random(row_count) < 0.5 + 0.5 * is_female - 0.14 * ticket_class) * 1,
        "Pclass": ticket_class,
        "Sex": np.where(is_female, "female", "male"),
        "Age": pa.array(rng.integers(1, 70, row_count), mask=rng.random(row_count) < 0.2),
        "SibSp": rng.poisson(0.5, row_count),
        "Parch": rng.poisson(0.4, row_count),
        "Fare": rng.exponential(60 / ticket_class).round(2),
    }
    directory.mkdir(parents=True)
    csv.write_csv(pa.table(columns), directory / "titanic.csv")
    return directory / "titanic.csv"


def write_table(file: Path, row_count: int) -> Path:
    """Write 50 columns: floats with missing values, integers, categories, date, id and label."""
    rng = np.random.default_rng(0)
    categories = np.array(["north", "south", "east", "west", "up", "down", "in", "out"])
    columns = {
        f"x{n}": pa.array(
            rng.normal(50, 20, row_count).round(4), mask=rng.random(row_count) < 0.1 * (n < 5)
        )
        for n in range(30)
    }
    columns |= {f"n{n}": rng.integers(0, 1000, row_count) for n in range(7)}
    columns |= {f"c{n}": rng.choice(categories, row_count) for n in range(10)}
    columns["day"] = np.datetime64("2020-01-01") + rng.integers(0, 1500, row_count)
    columns |= {"id": np.arange(row_count), "label": rng.choice(categories[:3], row_count)}
    csv.write_csv(pa.table(columns), file)
    return file

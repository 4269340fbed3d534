"""The command-line options that name data sets."""

import argparse
from collections.abc import Iterable
from pathlib import Path

SOURCES = {
    "titanic": "Kaggle's training table",
    "mnist": "a directory with the four gzipped IDX files",
    "cats_dogs": "a directory with training_set and test_set",
    "cifar10": "a directory of images, with train and test",
    "photos": "a directory of JPEG files like ImageNet's, with a subdirectory for each class",
}


def add_source_options(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    for name in names:
        parser.add_argument(
            "--" + name.replace("_", "-"),
            metavar="PATH",
            type=lambda path: Path(path).resolve(),
            help=SOURCES[name],
        )

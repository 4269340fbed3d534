"""The mapping from label strings to class indices, which the training data fixes for all splits."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from orchestrator.data.tables.booleans import map_boolean_aliases
from orchestrator.errors import DataError
from orchestrator.formatting import format_list

UNLABELED = -1


def find_classes(
    labels: np.ndarray, class_names: Mapping[str, str], source: str
) -> tuple[str, ...]:
    """Return the distinct `labels` in natural sort order, renamed by `class_names`."""
    sorted_labels = sorted(set(labels.tolist()) - {""}, key=_get_natural_sort_key)
    classes = tuple(dict.fromkeys(class_names.get(label, label) for label in sorted_labels))
    if len(classes) < 2:
        content = f"a single class, {classes[0]}" if classes else "no labeled samples"
        raise DataError(f"{source} has {content}. Add samples so that it has at least two classes.")
    return classes


def encode_labels(
    labels: np.ndarray, classes: Sequence[str], class_names: Mapping[str, str], source: str
) -> np.ndarray:
    """Return the index in `classes` of each label, or `UNLABELED` for an empty label.

    Without an exact match, `Cat` matches the class `cat`, and `1` matches the class `true`.
    """
    exact = {name: index for index, name in enumerate(classes)}
    folded = {_fold_label(name): index for name, index in exact.items()}
    folded |= {alias: folded[name] for alias, name in map_boolean_aliases(folded).items()}
    texts = labels.tolist()
    index_by_label = {"": UNLABELED}
    unknown_labels = []
    for label in set(texts) - {""}:
        name = class_names.get(label, label)
        if (index := exact.get(name, folded.get(_fold_label(name)))) is None:
            unknown_labels.append(label)
        else:
            index_by_label[label] = index
    if unknown_labels:
        raise DataError(
            f"{source} has classes that the training data lacks: "
            f"{format_list(sorted(unknown_labels))}. Rename or remove them. "
            f"The training classes are {format_list(classes)}."
        )
    return np.fromiter(map(index_by_label.__getitem__, texts), np.int64, len(texts))


def _fold_label(label: str) -> str:
    return unicodedata.normalize("NFC", label).strip().casefold()


def _get_natural_sort_key(label: str) -> tuple[list[str | int], str]:
    tokens = re.split(r"([0-9]{1,18})", label.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], label

"""The seeded, stratified train/validation/test split."""

import numpy as np

from orchestrator.data.classes import UNLABELED
from orchestrator.errors import DataError
from orchestrator.spec.data import SPLITS, DataSpec, Split

# For each split: the input split that its samples come from, and their row indices there.
SplitPlan = dict[Split, tuple[Split, np.ndarray]]


def plan_splits(labels: dict[Split, np.ndarray], spec: DataSpec) -> SplitPlan:
    """Keep the splits in `labels`, and hold out any missing ones from the training rows.

    Unlabeled rows are dropped. `spec.train_limit` and `spec.test_limit` are applied last.
    """
    plan: SplitPlan = {
        split: (split, np.flatnonzero(indices != UNLABELED)) for split, indices in labels.items()
    }
    labeled_count = len(plan["train"][1])
    # Hold out the test rows first, so that they do not depend on the validation size.
    sizes: dict[Split, float] = {"test": spec.test_size, "val": spec.val_size}
    for split, size in sizes.items():
        if split in plan or size == 0:
            continue
        rows = plan["train"][1]
        count = size if isinstance(size, int) else max(1, round(size * labeled_count))
        order = _shuffle_stratified(labels["train"][rows], spec.split_seed, omit_one_per_class=True)
        if count > len(order):
            raise DataError(
                f"data.{split}_size={size} requires {count:,} samples, but only {len(order):,} of "
                f"the {labeled_count:,} can be held out from training. Lower it, or add data."
            )
        plan[split] = "train", np.sort(rows[order[:count]])
        plan["train"] = "train", np.delete(rows, order[:count])
    limits: dict[Split, int | None] = {"train": spec.train_limit, "test": spec.test_limit}
    for split, limit in limits.items():
        if limit is not None and split in plan:
            source, rows = plan[split]
            order = _shuffle_stratified(labels[source][rows], spec.split_seed)
            plan[split] = source, np.sort(rows[order[:limit]])
    return {split: plan[split] for split in SPLITS if split in plan}


def count_classes(
    labels: dict[Split, np.ndarray], plan: SplitPlan, class_count: int
) -> dict[Split, tuple[int, ...]]:
    """Return the number of samples of each class in each split of `plan`."""
    return {
        split: tuple(np.bincount(labels[source][rows], minlength=class_count).tolist())
        for split, (source, rows) in plan.items()
    }


def _shuffle_stratified(
    labels: np.ndarray, seed: int, omit_one_per_class: bool = False
) -> np.ndarray:
    """Return shuffled indices of `labels` such that every prefix keeps the class proportions.

    With `omit_one_per_class`, one sample of each class is omitted, so that it stays in training.
    """
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    class_size = np.repeat(counts, counts)
    index_in_class = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    order = np.argsort((index_in_class + 0.5) / class_size, kind="stable")
    if omit_one_per_class:
        order = order[(index_in_class < class_size - 1)[order]]
    indices: np.ndarray = grouped[order]
    return indices

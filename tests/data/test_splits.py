import numpy as np
import pytest
from data.writers import make_pixels, prepare_path, write_idx
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.resolution import compose_run
from orchestrator.data.splits import plan_splits
from orchestrator.errors import DataError

SPEC = compose_run([]).data
LABELS = np.arange(200) % 4


def split_rows(labels, **settings):
    plan = plan_splits({"train": labels}, SPEC.model_copy(update=settings))
    return {split: rows.tolist() for split, (_, rows) in plan.items()}


@given(
    counts=st.lists(st.integers(5, 200), min_size=2, max_size=8),
    val_size=st.floats(0.05, 0.25),
    test_size=st.floats(0.05, 0.25),
    seed=st.integers(0, 2**32 - 1),
)
def test_splits_partition_rows_and_are_stratified(counts, val_size, test_size, seed):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    splits = split_rows(labels, val_size=val_size, test_size=test_size, split_seed=seed)
    assert sorted(row for rows in splits.values() for row in rows) == list(range(len(labels)))
    assert set(labels[splits["train"]]) == set(labels)
    for split, fraction in (("val", val_size), ("test", test_size)):
        assert len(splits[split]) == max(1, round(fraction * len(labels)))
        class_counts = np.bincount(labels[splits[split]], minlength=len(counts))
        assert np.abs(class_counts - fraction * np.array(counts)).max() < 3


def test_test_rows_depend_only_on_split_seed():
    assert split_rows(LABELS) == split_rows(LABELS) != split_rows(LABELS, split_seed=1)
    assert split_rows(LABELS)["test"] == split_rows(LABELS, val_size=50, train_limit=8)["test"]
    assert prepare_path(None, "seed=1").directory == prepare_path(None, "seed=2").directory


def test_limits_are_stratified():
    splits = split_rows(LABELS, train_limit=40, test_limit=8)
    assert np.bincount(LABELS[splits["train"]]).tolist() == [10] * 4
    assert np.bincount(LABELS[splits["test"]]).tolist() == [2] * 4


def test_singleton_class_stays_in_training_split():
    assert 200 in split_rows(np.append(LABELS, 4), val_size=0.45, test_size=0.45)["train"]


def test_split_larger_than_data_raises_data_error():
    with pytest.raises(DataError, match=r"data\.val_size=500"):
        split_rows(LABELS, val_size=500)


def test_pixel_moments_use_only_training_split(tmp_path):
    write_idx(tmp_path, "train", make_pixels(40) // 2, LABELS[:40])
    write_idx(tmp_path, "test", make_pixels(40), LABELS[:40])
    data = prepare_path(tmp_path, "data.val_size=0.5")
    features, standard = data.load_arrays("train")[0], data.manifest.preprocessing
    assert (*standard.mean, *standard.std) == pytest.approx((features.mean(), features.std()))
    unit = prepare_path(tmp_path, "data.normalize=unit").manifest.preprocessing
    assert (unit.mean, unit.std) == ((0,), (255,))


def test_column_scale_uses_only_training_split(tmp_path):
    lines = (f"{n**2 + 0.5},{n % 2}\n" for n in range(40))
    (tmp_path / "t.csv").write_text("x,label\n" + "".join(lines))
    features = prepare_path(tmp_path / "t.csv").load_arrays("train")[0]
    assert (features.mean(), features.std()) == pytest.approx((0, 1), abs=1e-6)

from itertools import islice

import numpy as np
import pytest
import torch
from data.writers import prepare_path
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.resolution import compose_run
from orchestrator.data.augmentation import augment_batch, compute_crop_box, sample_augmentation
from orchestrator.data.batches import (
    ArrayBatchSource,
    ArrayEvaluationBatches,
    BatchPlan,
    Normalizer,
    iter_training_batches,
)

NO_AUGMENTATION = compose_run([]).data.augment
FRACTIONS = st.floats(0, 1, exclude_max=True)


@pytest.fixture(scope="module")
def normalizer():
    preprocessing = prepare_path(None, "data.normalize=unit").manifest.preprocessing
    return Normalizer(preprocessing, torch.device("cpu"))


def make_augmentation(**settings):
    return NO_AUGMENTATION.model_copy(update=settings)


def make_indexed_images(count):
    """Return random images, each labeled with its index."""
    return np.random.default_rng(0).integers(0, 17, (count, 1, 8, 8), np.uint8), np.arange(count)


def augment_images(images, spec, labels=None):
    parameters = sample_augmentation(spec, np.random.default_rng(0), len(images), images.shape)
    batch = augment_batch(images, labels, 3, spec, torch.from_numpy(parameters))
    return batch[0] if labels is None else batch


def iter_batches(images, labels, normalizer, plan, start_batch=0):
    source = ArrayBatchSource(images, labels, normalizer)
    return iter_training_batches(source, plan, len(labels), start_batch)


def concatenate_batches(batches):
    return map(torch.cat, zip(*batches, strict=True))


def compute_dot_positions(**settings):
    """Return the augmented positions of a dot 8 pixels right of the center, as complex numbers."""
    images = torch.zeros(200, 1, 33, 49)
    images[:, 0, 16, 32] = 1
    warped = augment_images(images, make_augmentation(**settings))[:, 0].numpy()
    y, x = np.mgrid[-16:17, -24:25]
    return (warped * (x + 1j * y)).sum((1, 2)) / warped.sum((1, 2))


@given(count=st.integers(1, 60), batch_size=st.integers(1, 70), seed=st.integers(0, 9))
def test_epoch_yields_each_sample_once_with_its_label(normalizer, count, batch_size, seed):
    images, labels = make_indexed_images(count)
    plan = BatchPlan(count, batch_size, NO_AUGMENTATION, seed)
    batches = islice(iter_batches(images, labels, normalizer, plan), plan.batches_per_epoch)
    features, indices = concatenate_batches(batches)
    assert sorted(indices.tolist()) == list(range(count))
    assert torch.equal(features, torch.from_numpy(images)[indices] / 16)


@given(batch_size=st.integers(1, 12), start=st.integers(0, 30))
def test_start_batch_matches_skipping_earlier_batches(normalizer, batch_size, start):
    augmentation = make_augmentation(rotation=30, crop=0.5, cutout=2, mixup=1)
    arguments = *make_indexed_images(23), normalizer, BatchPlan(23, batch_size, augmentation, 1)
    expected = list(islice(iter_batches(*arguments), start, start + 5))
    torch.testing.assert_close(list(islice(iter_batches(*arguments, start), 5)), expected)


def test_augmentation_differs_by_image_and_epoch(normalizer):
    images = np.repeat(make_indexed_images(1)[0], 8, axis=0)
    plan = BatchPlan(8, 8, make_augmentation(rotation=70), 0)
    two_epochs = islice(iter_batches(images, np.arange(8), normalizer, plan), 2)
    features, _ = concatenate_batches(two_epochs)
    assert len(features.unique(dim=0)) == 16


def test_evaluation_batches_are_ordered_and_unaugmented(normalizer):
    images, labels = make_indexed_images(2053)
    features, indices = concatenate_batches(ArrayEvaluationBatches(images, labels, normalizer))
    assert indices.tolist() == labels.tolist()
    assert torch.equal(features, torch.from_numpy(images) / 16)


def test_flip_and_shift_move_by_integer_pixels():
    assert set(compute_dot_positions(flip=True).round(3)) == {8, -8}
    offsets = set((compute_dot_positions(shift=1) - 8).round(3))
    assert offsets == {x + 1j * y for x in (-1, 0, 1) for y in (-1, 0, 1)}


def test_rotation_preserves_distance_and_covers_range():
    positions = compute_dot_positions(rotation=70)
    assert np.abs(positions) == pytest.approx(8, abs=0.2)
    angles = np.angle(positions, deg=True)
    assert (angles.min(), angles.max()) == pytest.approx((-70, 70), abs=3)


def test_zoom_covers_range():
    scales = compute_dot_positions(zoom=0.2).real / 8
    assert (scales.min(), scales.max()) == pytest.approx((0.8, 1.2), abs=0.03)


@given(st.lists(FRACTIONS, min_size=4, max_size=4), st.integers(1, 5000), st.integers(1, 5000))
def test_crop_box_is_inside_image_with_bounded_aspect_ratio(draws, width, height):
    left, top, box_width, box_height = compute_crop_box(draws, 0.08, width, height)
    assert 0 <= left < left + box_width <= width + 1e-9
    assert 0 <= top < top + box_height <= height + 1e-9
    assert 0.749 < box_width / box_height < 1.334


def test_crop_of_decoded_images_covers_area_range():
    gradients = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, 64)] * 2, indexing="ij"))
    crops = augment_images(gradients.expand(300, -1, -1, -1), make_augmentation(crop=0.3))
    areas = (crops.amax((2, 3)) - crops.amin((2, 3))).prod(1)
    assert (areas.min().item(), areas.max().item()) == pytest.approx((0.3, 0.97), abs=0.04)


def test_cutout_zeroes_square():
    images = augment_images(torch.ones(99, 3, 20, 30), make_augmentation(cutout=5))
    zero_counts = (images == 0).sum((1, 2, 3))
    assert 0 < zero_counts.min() < zero_counts.max() == 3 * 25


@pytest.mark.parametrize("setting", ["mixup", "cutmix"])
def test_mixed_labels_equal_pixel_fractions(setting):
    labels = torch.arange(40) % 3
    images = torch.eye(3)[labels][:, :, None, None].expand(-1, -1, 9, 14)
    mixed, soft_labels = augment_images(images, make_augmentation(**{setting: 1}), labels)
    torch.testing.assert_close(soft_labels, mixed.mean((2, 3)))
    assert len(soft_labels.amax(1).unique()) > 15

"""Training on three DDP ranks matches training in a single process."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from orchestrator.data.batches import Shard
from orchestrator.inference.model import Model
from orchestrator.protocol import FileSkippedEvent
from support.fitting import assert_resume_matches, run_fit
from support.ranks import open_process_group

# 53 samples in batches of 13 leave a last batch of one sample, so two ranks get none.
SMALL = ("train.epochs=2", "data.train_limit=53", "data.batch_size=13", "data.val_size=31")
SMALL += ("model.hidden=[16]", "optim=nesterov", "compute.device=cpu")
CNN = "model=cnn model.channels=[4] model.dropout=0"
USER_CODE = ("train.epochs=3", "model._target_=stateful.Module", "data._target_=stateful.Data")
USER_CODE += ("compute.device=cpu",)


@pytest.fixture(scope="module")
def run_ddp_fit(tmp_path_factory):
    with open_process_group(3, tmp_path_factory.mktemp("group")) as fit:
        yield fit


def assert_runs_close(run, reference, ignored_metrics=()):
    assert run.result.status == "finished", run.result.traceback
    for actual, expected in zip(run.validations, reference.validations, strict=True):
        assert (actual.step, actual.score) == (expected.step, expected.score)
        for name in expected.metrics.keys() - set(ignored_metrics):
            assert actual.metrics[name] == pytest.approx(expected.metrics[name], rel=1e-4), name
    torch.testing.assert_close(run.weights, reference.weights, rtol=0, atol=1e-5)


@given(count=st.integers(0, 200), world_size=st.integers(1, 40), min_count=st.integers(1, 2))
def test_shards_partition_samples_evenly(count, world_size, min_count):
    shards = [Shard(rank, world_size).get_range(count, min_count) for rank in range(world_size)]
    sizes = [len(shard) for shard in shards if shard] or [0]
    assert [row for shard in shards for row in shard] == list(range(count))
    assert min(count, min_count) <= min(sizes) >= max(sizes) - 1
    assert len(sizes) == max(1, min(world_size, count // min_count))


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "data.val_size=2 data.batch_size=2",
        "train.class_weights={3:9} train.label_smoothing=0.1 train.clip_norm=0.5",
        "train.accumulate=2 optim.schedule=cosine",
        "model.dropout=0.4",
        "model.dropout=0.4 callbacks.idle._target_=pytorch_lightning.Callback",
        "train.steps=7 train.reports=2 data.val_size=2 train.accumulate=2",
        f"{CNN} model.batch_norm=false data.augment.rotation=9 data.augment.mixup=1",
        f"{CNN} model.batch_norm=false data.augment.flip=true data.augment.cutout=2 "
        "data.augment.cutmix=1 train.class_weights=balanced",
    ],
)
def test_classifier_matches_single_process(run_ddp_fit, overrides):
    rank_zero, *other_ranks = run_ddp_fit(*SMALL, *overrides.split())
    assert_runs_close(rank_zero, run_fit(*SMALL, *overrides.split()))
    expected = [([], rank_zero.result.bundle)] * 2
    assert [(rank.events, rank.result.bundle) for rank in other_ranks] == expected


def test_streamed_images_with_corrupt_file_match_single_process(run_ddp_fit, tmp_path):
    rng = np.random.default_rng(0)
    for index in range(29):
        (directory := tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (12, 12, 3), np.uint8)).save(
            directory / f"{index}.png"
        )
    (tmp_path / "a" / "4.png").write_bytes(b"not an image")
    overrides = ("data=image_folder", f"data.path={tmp_path}", "data.augment.crop=0.5")
    overrides += ("data.image_size=8", "data.batch_size=5", "train.epochs=2", "data.val_size=2")
    overrides += ("optim=sgd", "compute.device=cpu")
    ranks = run_ddp_fit(*overrides)
    assert_runs_close(ranks[0], run_fit(*overrides))
    skipped_files = {
        event.file.file
        for rank in ranks
        for event in rank.events
        if isinstance(event, FileSkippedEvent)
    }
    assert skipped_files == {str(tmp_path / "a" / "4.png")}


def test_batch_norm_metrics_match_saved_model(run_ddp_fit, tmp_path):
    run = run_ddp_fit(*SMALL, *CNN.split(), "data.batch_size=5")[0]
    evaluation = Model(run.save(tmp_path / "bundle")).score(*run.job.data.load_arrays("val"))
    assert (evaluation.correct, evaluation.total) == run.result.best.score
    assert evaluation.loss == pytest.approx(run.result.best.metrics["val_loss"], rel=1e-5)


def test_user_module_and_loaders_match_single_process(run_ddp_fit, project):
    run = run_ddp_fit(*USER_CODE)[0]
    assert_runs_close(run, run_fit(*USER_CODE))
    assert run.get_curve("seen") == run.get_curve("counted") == [13] * 3


@pytest.mark.parametrize(
    "override", ["data.batch_size=11", "model._target_=stateful.ManualOptimization"]
)
def test_user_module_with_idle_rank_or_manual_optimization_matches(run_ddp_fit, project, override):
    assert_runs_close(
        run_ddp_fit(*USER_CODE, override)[0],
        run_fit(*USER_CODE, override),
        ["train_loss", "train_acc"],
    )


def test_whole_batch_fetching_matches_per_sample_fetching(run_ddp_fit, project):
    assert_resume_matches(
        run_ddp_fit(*USER_CODE, "data.tensors=true")[0], run_ddp_fit(*USER_CODE)[0]
    )


def test_random_dataset_matches_single_process(run_ddp_fit, project):
    overrides = ("data._target_=sources.NoisyBlobs", *SMALL[:3], *SMALL[4:])
    assert_runs_close(run_ddp_fit(*overrides)[0], run_fit(*overrides))


def test_user_module_on_built_in_data_matches_single_process(run_ddp_fit, project):
    overrides = (*SMALL[:4], "model._target_=autoencoder.Autoencoder", "compute.device=cpu")
    assert_runs_close(run_ddp_fit(*overrides)[0], run_fit(*overrides), ["train_loss"])


@pytest.mark.parametrize(
    "overrides",
    [
        (*SMALL, "model=cnn", "model.channels=[4]", "model.hidden=[3000,100]"),
        (*USER_CODE, "data.noise=0.1"),
    ],
)
def test_ddp_resume_is_bitwise_identical(run_ddp_fit, project, overrides):
    overrides += ("checkpoint.every_seconds=0", "model.dropout=0.3")
    uninterrupted = run_ddp_fit(*overrides)[0]
    assert len(uninterrupted.checkpoints) >= 3
    for checkpoint in uninterrupted.checkpoints[:5]:
        assert_resume_matches(run_ddp_fit(*overrides, checkpoint=checkpoint)[0], uninterrupted)


@pytest.mark.parametrize("overrides", [SMALL, USER_CODE])
def test_world_size_can_change_mid_epoch(run_ddp_fit, project, monkeypatch, overrides):
    monkeypatch.setattr("orchestrator.training.step.module.MAX_CHUNK_LENGTH", 3)
    overrides += ("checkpoint.every_seconds=0", "train.accumulate=2")
    single, distributed = run_fit(*overrides), run_ddp_fit(*overrides)[0]
    for resumed in (
        run_ddp_fit(*overrides, checkpoint=single.checkpoints[0])[0],
        run_fit(*overrides, checkpoint=distributed.checkpoints[0]),
    ):
        assert_runs_close(resumed, single, ["train_loss", "train_acc"])


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", [SMALL, USER_CODE])
def test_nccl_on_all_gpus_matches_single_process(tmp_path, project, overrides):
    overrides += ("compute.device=cuda",)
    with open_process_group(torch.cuda.device_count(), tmp_path, "nccl") as fit:
        assert_runs_close(fit(*overrides)[0], run_fit(*overrides))

"""A user's Dataset as prepared data."""

import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

import orchestrator
from orchestrator.config.resolution import compose_run
from orchestrator.data.batch_factory import create_batch_source
from orchestrator.data.batches import BatchPlan, Normalizer, Shard
from orchestrator.data.datasets import reader
from orchestrator.data.tiers import open_split
from orchestrator.driver.listener import RunListener
from orchestrator.driver.preparation import prepare_job
from orchestrator.errors import ConfigError, DataError, InputError
from orchestrator.training.preflight import build_components
from orchestrator.usercode.importing import activate_snapshot
from support.fitting import assert_resume_matches, build_job, run_fit, run_packed_fit

pytestmark = pytest.mark.usefixtures("project")
SMALL_RUN = ("model.hidden=[8]", "data.batch_size=16", "optim.lr=0.05", "train.epochs=3")


def build_dataset_job(target, *overrides):
    return build_job(f"data._target_=sources.{target}", *overrides)


def get_sizes(job):
    return [job.manifest.get_sample_count(split) for split in ("train", "val", "test")]


def read_epoch(job, epoch, start_batch=0, core_count=1, **changes):
    """Return the inputs of each training batch."""
    plan = replace(
        BatchPlan(job.manifest.get_sample_count("train"), 16, job.spec.data.augment, 0), **changes
    )
    normalizer = Normalizer(job.manifest.preprocessing, torch.device("cpu"))
    with activate_snapshot(job.code):
        split = open_split(job.data, "train", job.spec.data, print, core_count)
        source = create_batch_source(*split, normalizer)
        return [inputs.tolist() for inputs, _, _ in source.iter_epoch(plan, epoch, start_batch)]


def collect_samples(batches):
    return sorted(sample for batch in batches for sample in batch)


def test_data_keys_are_split_into_arguments_and_settings():
    job = build_dataset_job(
        "Blobs", "data.size=60", "data.name=x", "data.val_size=9", "data.batch_size=8"
    )
    data = job.spec.data
    assert data.dataset.model_dump() == {"_target_": "sources.Blobs", "size": 60, "name": "x"}
    assert (data.name, data.batch_size, get_sizes(job)) == ("Blobs", 8, [45, 9, 6])
    explicit = build_job(
        *("data.dataset._target_=sources.Blobs", "data.dataset.size=60", "data.dataset.name=x"),
        *("data.val_size=9", "data.batch_size=8"),
    )
    assert (explicit.spec, explicit.data) == (job.spec, job.data)


def test_network_gets_floats_unchanged_and_uint8_scaled():
    normalized = build_dataset_job("build_images", "data.dtype=float")
    pixels = build_dataset_job("build_images")
    expected = np.array(collect_samples(read_epoch(pixels, 0)), np.float32)
    assert (expected.min(), expected.max()) == (0, 1)
    np.testing.assert_array_equal(collect_samples(read_epoch(normalized, 0)), expected - 0.5)
    assert [job.manifest.preprocessing.pixel_max for job in (pixels, normalized)] == [255, None]


def test_class_indices_keep_their_logits_and_names():
    assert build_dataset_job("build_images").manifest.classes == ("0", "1", "2")  # 1 has no samples
    renamed = build_dataset_job("build_splits", "data.class_names={green:lime}")
    assert renamed.manifest.classes == ("red", "lime", "blue")
    inputs, labels = renamed.data.load_arrays("test")
    assert inputs[:, 1:].argmax(1).tolist() == labels.tolist()


@pytest.mark.parametrize(
    ("overrides", "expected_sizes"),
    [
        ("build_splits", [60, 18, 12]),
        ("build_splits data.keys=[train,test,validation]", [60, 12, 18]),
        ("PredefinedSplits", [81, 9, 30]),
        ("PredefinedSplits data.test_count=90", [72, 9, 9]),
        ("PredefinedSplits data.train=false", [24, 3, 3]),
    ],
)
def test_returned_splits_are_kept_and_missing_ones_held_out(overrides, expected_sizes):
    assert get_sizes(build_dataset_job(*overrides.split())) == expected_sizes


def test_random_split_follows_split_seed_and_leaves_global_rng_unchanged():
    state = torch.get_rng_state()
    first, other_run, other_split = (
        build_dataset_job("build_splits", override).manifest.fingerprint
        for override in ("seed=1", "seed=2", "data.split_seed=1")
    )
    assert first == other_run != other_split
    assert torch.equal(torch.get_rng_state(), state)


def test_cache_is_reused_until_files_or_code_change(project):
    class ScanCounter(RunListener):
        scan_count = 0

        @contextmanager
        def track_task(self, label, *_):
            self.scan_count += label.startswith("Reading")
            yield lambda amount: None

    def compute_fingerprint(*overrides):
        spec = compose_run(["data._target_=sources.Files", "data.root=arrays", *overrides])
        return prepare_job(spec, counter).manifest.fingerprint

    (project / "arrays").mkdir()
    for index in range(300):
        np.save(project / f"arrays/{'ab'[index % 2]}-{index:03}.npy", [float(index)])
    counter = ScanCounter()
    fingerprints = [compute_fingerprint(), compute_fingerprint("model._target_=nets.Net")]
    assert counter.scan_count == 1
    np.save(project / "arrays/a-002.npy", [-1.0])  # not among the samples of the probe
    fingerprints.append(compute_fingerprint())
    source = project / "sources.py"
    source.write_text(source.read_text().replace("return np.load", "return (index == 1) + np.load"))
    fingerprints.append(compute_fingerprint())
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints)) == 3


@pytest.mark.parametrize("source", ["torch", "numpy", "python", "attribute"])
def test_random_dataset_is_read_again_and_reproducibly(source):
    job = build_dataset_job("NoisyBlobs", f"data.source={source}")
    first_epoch = read_epoch(job, 0)
    assert read_epoch(job, 0, start_batch=2) == first_epoch[2:]
    assert collect_samples(read_epoch(job, 0, batch_size=7)) == collect_samples(first_epoch)
    assert collect_samples(read_epoch(job, 1)) != collect_samples(first_epoch)
    assert collect_samples(read_epoch(job, 0, seed=1)) != collect_samples(first_epoch)
    assert "one fixed draw" in job.manifest.notes[1]
    assert len(job.manifest.notes) == 2


def test_ranks_and_worker_processes_read_identical_samples(monkeypatch):
    job = build_dataset_job("NoisyBlobs")
    expected = read_epoch(job, 0)
    halves = [read_epoch(job, 0, shard=Shard(rank, 2)) for rank in range(2)]
    assert [first + second for first, second in zip(*halves, strict=True)] == expected
    monkeypatch.setattr(reader, "_MIN_SAMPLES_FOR_WORKERS", 0)
    assert read_epoch(job, 0, core_count=3) == expected
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with pytest.raises(DataError, match=r"^sources.Faulty\[7\] contains"):
        build_dataset_job("Faulty", "data.fault=missing", "data.size=600")


@pytest.mark.parametrize(
    ("overrides", "is_streamed", "note"),
    [
        ("NoisyBlobs data.source=rare", True, "read again in every epoch"),
        ("NoisyBlobs data.source=unseeded", True, "cannot be repeated"),
        ("NoisyBlobs data.tier=decoded", False, "all epochs use one draw"),
        ("Blobs data.tier=streamed", True, ""),
    ],
)
def test_randomness_is_reported_and_tier_overrides_it(overrides, is_streamed, note):
    job, second_job = build_dataset_job(*overrides.split()), build_dataset_job(*overrides.split())
    assert bool(job.manifest.streamed_from) == is_streamed
    assert note in " ".join(job.manifest.notes)
    assert job.manifest.fingerprint == second_job.manifest.fingerprint
    assert len(collect_samples(read_epoch(job, 0))) == 72


def test_dataset_that_differs_between_instances_is_rejected():
    with pytest.raises(DataError, match="returns different samples here"):
        read_epoch(build_dataset_job("build_shuffled"), 0)


def test_random_dataset_resume_is_bitwise_identical():
    overrides = ("data._target_=sources.NoisyBlobs", *SMALL_RUN, "model.dropout=0.2")
    overrides += ("checkpoint.every_seconds=0",)
    uninterrupted = run_fit(*overrides)
    assert_resume_matches(
        run_fit(*overrides, checkpoint=uninterrupted.checkpoints[0]), uninterrupted
    )


@pytest.mark.parametrize("target", ["Blobs", "NoisyBlobs"])
def test_packed_trial_matches_single_run(target):
    overrides = (f"data._target_=sources.{target}", *SMALL_RUN)
    packed = run_packed_fit([overrides, (*overrides, "optim.lr=0.001")])[0]
    assert packed.get_curve("val_loss") == pytest.approx(
        run_fit(*overrides).get_curve("val_loss"), rel=1e-3
    )


def test_sweep_model_evaluates_and_predicts(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ray", None)  # simulates an installation without Ray
    overrides = ["data._target_=sources.Blobs", *SMALL_RUN, "data.size=90,120"]
    result = orchestrator.sweep([*overrides, "tracking.pictures=false"])
    assert result.metrics["test_acc"] == 1
    copy = shutil.copytree(result.model, tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    assert orchestrator.evaluate(result.model).accuracy == 1
    assert orchestrator.load(copy).predict(np.array([[0.5, 0, 0, 3]]))[0].label == "blue"
    with pytest.raises(DataError, match=r"runs code: sources\.Blobs.*--trust"):
        orchestrator.evaluate(copy)
    assert orchestrator.evaluate(copy, trust=True).accuracy == 1


def test_inspect_data_supports_random_dataset():
    report = orchestrator.inspect_data(["data._target_=sources.NoisyBlobs"])
    assert report.to_json()["sizes"] == {"train": 72, "val": 9, "test": 9}


def test_function_for_lightning_module_is_classified_by_its_result():
    module = "model._target_=regression.Regression"
    assert build_dataset_job("build_datamodule", module, "data.batch_size=4").data is None
    assert build_dataset_job("build_splits", module, "data.batch_size=4").spec.data.batch_size == 4


def test_pretrained_network_rejects_normalized_images():
    job = build_dataset_job("build_images", "data.dtype=float")
    model = compose_run(["model=resnet18", "model.pretrained=true"]).model
    with pytest.raises(ConfigError, match="without Normalize"):
        build_components(job.spec.model_copy(update={"model": model}), job.manifest)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("Faulty data.fault=mapping", r"Faulty\[7\] is a dict. Return an \(input, class\) pair"),
        ("Faulty data.fault=shape", r"Faulty\[7\] has a float32 input of shape \(2,\)"),
        ("Faulty data.fault=tokens", "has dtype int64"),
        ("Faulty data.fault=regression", r"class of sources.Faulty\[7\] is 0.5"),
        ("Faulty data.fault=one_hot", r"has shape \(3,\). Return a class index"),
        ("Faulty data.fault=range", "class index 3, but its `classes`"),
        ("Faulty data.fault=mixed", "both class indices and class names"),
        ("Faulty data.fault=other", r"Faulty\[7\] raised KeyError at sources.py:\d+"),
        ("Faulty", "Set data.fault"),
        ("Blobs data.sizes=3", "data.sizes is not an argument"),
        ("Blobs data.size=0", "is empty"),
        ("Blobs data.batch_size=0", "data.batch_size=0: must be"),
        ("Blobs data.path=files", "data.path applies to files"),
        ("build_splits data.keys=[train,dev,test]", "mapping with the keys train, dev, test"),
        ("build_loader", "is a DataLoader. Return its dataset"),
        ("build_datamodule", "requires a LightningModule as model._target_"),
    ],
)
def test_invalid_dataset_raises_clear_error(overrides, message):
    with pytest.raises(InputError, match=message):
        build_dataset_job(*overrides.split())

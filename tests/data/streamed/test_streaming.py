import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import islice, product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

import orchestrator
from orchestrator.data import tiers
from orchestrator.data.augmentation import compute_crop_box
from orchestrator.data.batch_factory import create_evaluation_batches
from orchestrator.data.batches import BatchPlan, Normalizer, Shard, iter_training_batches
from orchestrator.data.images import BadImageError, ImageDecoder
from orchestrator.data.streamed.batches import StreamedBatchSource
from orchestrator.data.streamed.cpu_decoder import DecodeTransform, JpegReader, decode_on_cpu
from orchestrator.data.tiers import open_split
from orchestrator.errors import DataError
from orchestrator.storage.bounded_cache import BoundedCache
from orchestrator.storage.s3 import S3DataStore
from support.fitting import build_job, run_fit
from support.stores import open_mlflow_client

SMALL_RUN = ("data=image_folder", "data.image_size=16", "data.batch_size=8", "train.epochs=2")
MODES_AND_SUFFIXES = [("RGB", "jpg"), ("RGBA", "png"), ("CMYK", "JPG"), ("P", "gif")]


def write_images(root, count=20):
    """Write red-tinted and blue-tinted images in several sizes, formats and modes."""
    rng = np.random.default_rng(0)
    for split, (channel, label) in product(("train", "test"), ((0, "r"), (2, "b"))):
        (root / split / label).mkdir(parents=True)
        for index in range(count if split == "train" else 5):
            pixels = rng.integers(0, 120, (*rng.integers(20, 90, 2), 3), np.uint8)
            pixels[..., channel] += 120
            mode, suffix = MODES_AND_SUFFIXES[index % 4]
            Image.fromarray(pixels).convert(mode).save(root / split / label / f"{index}.{suffix}")
    return root


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def crop_stream(image_directory):
    """Return a stream, its row indices to use as labels, its normalizer and its augmentation."""
    overrides = f"data.path={image_directory}", "data.augment.crop=0.2", "data.augment.flip=true"
    job = build_job(*SMALL_RUN, *overrides)
    normalizer = Normalizer(job.manifest.preprocessing, torch.device("cpu"))
    stream, labels = open_split(job.data, "train", job.spec.data, on_bad_file=print)
    return stream, np.arange(len(labels)), normalizer, job.spec.data.augment


def test_decoded_and_streamed_tiers_give_equal_losses(image_directory):
    overrides = *SMALL_RUN, f"data.path={image_directory}", "data.normalize=unit"
    decoded, streamed = (run_fit(*overrides, f"data.tier={t}") for t in ("decoded", "streamed"))
    assert streamed.job.manifest.streamed_from
    assert not decoded.job.manifest.streamed_from
    assert streamed.get_curve("val_loss") == decoded.get_curve("val_loss")


def test_decoded_size_selects_tier(image_directory, monkeypatch):
    monkeypatch.setattr(tiers, "MAX_DECODED_BYTES", 50 * 3 * 20 * 20)
    small, large = (
        build_job(*SMALL_RUN, f"data.path={image_directory}", f"data.image_size={side}").manifest
        for side in (20, 21)
    )
    assert (bool(small.streamed_from), bool(large.streamed_from)) == (False, True)
    assert large.preprocessing.mean == pytest.approx(small.preprocessing.mean, abs=1)
    assert large.preprocessing.std == pytest.approx(small.preprocessing.std, abs=1)


@settings(max_examples=25)
@given(batch_size=st.integers(1, 12), start=st.integers(0, 20), world_size=st.integers(1, 5))
def test_shards_from_any_start_form_global_batches(crop_stream, batch_size, start, world_size):
    stream, rows, normalizer, augmentation = crop_stream
    augmentation = augmentation.model_copy(update={"cutmix": 1, "shift": 2})

    def iter_batches(shard, start_batch):
        plan = BatchPlan(len(rows), batch_size, augmentation, seed=3, shard=shard)
        source = StreamedBatchSource(stream, rows, normalizer)
        return iter_training_batches(source, plan, len(rows), start_batch)

    global_batches = list(islice(iter_batches(Shard(), 0), start, start + 3))
    by_rank = [islice(iter_batches(Shard(r, world_size), start), 3) for r in range(world_size)]
    for expected, *shards in zip(global_batches, *by_rank, strict=True):
        joined = map(torch.cat, zip(*(shard for shard in shards if len(shard[1])), strict=True))
        torch.testing.assert_close(tuple(joined), expected)


@pytest.mark.parametrize("world_size", [1, 5, 40])
def test_ranks_evaluate_each_sample_once(crop_stream, world_size):
    stream, rows, normalizer, _ = crop_stream
    evaluated_rows = [
        row
        for rank in range(world_size)
        for _, batch in create_evaluation_batches(stream, rows, normalizer, Shard(rank, world_size))
        for row in batch
    ]
    assert sorted(evaluated_rows) == list(rows)


def test_crops_differ_by_epoch_and_keep_labels(crop_stream):
    stream, rows, normalizer, augmentation = crop_stream
    source = StreamedBatchSource(stream, rows, normalizer)
    epochs = islice(iter_training_batches(source, BatchPlan(len(rows), 99, augmentation, 0), 2), 2)
    images, image_rows = map(torch.cat, zip(*epochs, strict=True))
    assert len(images.unique(dim=0)) == 2 * len(rows)
    is_red = (images[:, 0] - images[:, 2]).mean((1, 2)) > 0
    assert is_red.tolist() == [stream.index[row][0].startswith("r/") for row in image_rows.tolist()]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("side", [12, 150])
@pytest.mark.parametrize("variant", ["RGB", "L", "CMYK", "rotated", "progressive", "PNG"])
def test_crop_matches_pillow_crop_of_upright_image(variant, side, channels):
    y, x = np.mgrid[:300, :400]
    image = Image.fromarray(np.dstack([x * 0.6, y * 0.8, x * 0 + 90]).astype(np.uint8))
    image, file = image.convert(variant if variant in ("L", "CMYK") else "RGB"), io.BytesIO()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6 if variant == "rotated" else 1
    stored = image.rotate(90, expand=True) if variant == "rotated" else image
    image_format = "PNG" if variant == "PNG" else "JPEG"
    stored.save(file, image_format, exif=exif, progressive=variant == "progressive")
    decoder, draws = ImageDecoder(channels, side, side, "stretch"), [0.3, 0.7, 0.9, 0.2]
    left, top, width, height = compute_crop_box(draws, 0.08, 400, 300)
    expected = decoder.decode_image(image.crop((left, top, left + width, top + height)))

    def decode_crop(source):
        jpeg = JpegReader(1, check_for_gpu=False).read(source, 0)
        return decode_on_cpu(decoder, source, DecodeTransform(0.08, draws), jpeg)

    assert np.abs(decode_crop(file) - expected.astype(int)).mean() < 3
    with pytest.raises(BadImageError, match="truncated"):
        decode_crop(io.BytesIO(file.getvalue()[:-200]))


def test_bad_files_are_reported_once_and_fail_run_over_limit(tmp_path, capsys):
    root = write_images(tmp_path)
    (root / "train/r/empty.jpg").touch()
    truncated = root / "test/b/0.jpg"
    truncated.write_bytes(truncated.read_bytes()[:700])
    (root / "train/b/0.jpg").write_text("not an image")
    overrides = [*SMALL_RUN, f"data.path={root}", "data.tier=streamed"]
    result = orchestrator.train(overrides)
    artifact = open_mlflow_client().download_artifacts(result.run_id, "left_out.txt", str(tmp_path))
    bad_names = "empty.jpg", "test/b/0.jpg", "train/b/0.jpg"
    for text in (capsys.readouterr().err, (tmp_path / artifact).read_text()):
        assert [text.count(name) for name in bad_names] == [1, 1, 1]
    assert orchestrator.evaluate(result).total == 9
    assert len(orchestrator.inspect_data(overrides).manifest.skipped) == 3

    for path in (root / "train/r").glob("*.png"):
        path.write_text("not an image")
    assert "data.max_bad_share" in run_fit(*overrides).result.reason


@pytest.mark.parametrize("recipe", ["imagenette", "imagenet", "cifar10_fast"])
def test_large_image_recipe_trains(recipe, image_directory):
    overrides = "data.image_size=32", "data.batch_size=8", "data.val_size=4", "train.steps=2"
    overrides += "compute.precision=32", "optim.lr=1e-4"
    run = run_fit(f"experiment={recipe}", f"data.path={image_directory}", *overrides)
    assert run.result.status == "finished", run.result.traceback
    assert ("val_top5_acc" in run.result.best.metrics) == recipe.startswith("image")


def test_s3_matches_local_disk_and_is_cached(s3, image_directory, fresh_home):
    s3.create_bucket(Bucket="lab")
    keys = {
        p: f"my sets/pets/{p.relative_to(image_directory)}" for p in image_directory.rglob("*.*")
    }
    for path, key in keys.items():
        s3.upload_file(path, "lab", key)
    for ignored in ("train/.cache/a.jpg", "train/r/", "train/r/notes.txt"):
        s3.put_object(Bucket="lab", Key=f"my sets/pets/{ignored}", Body=b"")
    overrides = (*SMALL_RUN, "data.augment.crop=0.5")
    s3_run = run_fit(*overrides, "data.path=s3://lab/my sets/")
    local_run = run_fit(*overrides, f"data.path={image_directory}")
    assert s3_run.get_curve("val_loss") == local_run.get_curve("val_loss")
    bundle = s3_run.save(fresh_home / "bundle")
    s3_evaluation, local_evaluation = (
        orchestrator.evaluate(bundle, [f"data.path={path}"])
        for path in ("s3://lab/my sets", image_directory)
    )
    assert (s3_evaluation.total, s3_evaluation.loss) == (10, local_evaluation.loss)

    for key in keys.values():
        s3.delete_object(Bucket="lab", Key=key)
    stream, labels = open_split(s3_run.job.data, "train", s3_run.job.spec.data, on_bad_file=print)
    assert sum(len(rows) for _, rows in stream.iter_batches(np.arange(len(labels)), 8)) == 36
    with pytest.raises(DataError, match="NoSuchBucket"):
        build_job(*SMALL_RUN, "data.path=s3://nowhere/pets")
    with pytest.raises(DataError, match="No data in s3://lab/none"):
        build_job(*SMALL_RUN, "data.path=s3://lab/none")


def test_truncated_s3_response_is_retried(monkeypatch):
    bodies = [b"he", b"hello"]

    class TruncatingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "5")
            self.end_headers()
            self.wfile.write(bodies.pop(0))

    with HTTPServer(("127.0.0.1", 0), TruncatingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        assert S3DataStore("s3://lab").read("a.jpg", "tag") == b"hello"
        server.shutdown()


def test_disk_cache_is_bounded_and_evicts_other_owners_first(tmp_path):
    content = bytes(10_000)

    def fill_cache(owner, max_bytes):
        """Return how many entries of the owners "a" and "b" remain."""
        cache = BoundedCache(tmp_path / "cache.db", max_bytes, owner)
        for index in range(500):
            cache.put(f"{owner}{index}", content)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) < max_bytes + 5_000_000
        return [sum(cache.get(f"{name}{n}") == content for n in range(500)) for name in "ab"]

    assert fill_cache("a", 2_000_000) == [pytest.approx(190, abs=10), 0]
    assert fill_cache("b", 2_000_000) == [0, pytest.approx(190, abs=10)]
    assert fill_cache("b", 500_000) == [0, pytest.approx(45, abs=6)]

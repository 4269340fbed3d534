"""Compares the GPU decoder with the CPU decoder. A CPU device tests all but nvJPEG and streams."""

import io
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch.nn import functional

from orchestrator.config.resolution import compose_run
from orchestrator.data.batches import BatchPlan, Normalizer, Shard
from orchestrator.data.images import ImageDecoder
from orchestrator.data.manifest import Preprocessing
from orchestrator.data.streamed import batches, gpu_decoder
from orchestrator.data.streamed.batches import StreamedBatchSource, StreamedEvaluationBatches
from orchestrator.data.streamed.cpu_decoder import JpegReader
from orchestrator.data.streamed.gpu_decoder import GpuDecoder, check_gpu_decoder, select_gpu_decoder
from orchestrator.data.streamed.resize import ResizeSpan, resize_images
from orchestrator.data.streamed.stream import FileIndex, ImageStream

CPU = torch.device("cpu")
GPU_FILES = ["420.jpg", "422.jpg", "444.jpg", "grey.jpg", "tall.jpg"]
CPU_FILES = ["cmyk.jpg", "corrupt.jpg", "large.jpg", "png.jpg", "progressive.jpg", "rotated.jpg"]
CPU_FILES += ["rgb.jpg", "small.jpg"]
INVALID_FILES = ["missing.jpg", "text.jpg", "truncated.jpg"]
FILES = sorted(GPU_FILES + CPU_FILES + INVALID_FILES)


def encode_image(width=150, height=110, mode="RGB", image_format="JPEG", **options):
    rng = np.random.default_rng([width, height, len(str(options))])
    coarse = Image.fromarray(rng.integers(0, 256, (4, 5, 3), np.uint8))
    image = coarse.resize((width, height), Image.Resampling.BICUBIC).convert(mode)
    image.save(file := io.BytesIO(), image_format, quality=92, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory, exif, baseline = tmp_path_factory.mktemp("images"), Image.Exif(), encode_image()
    exif[ExifTags.Base.Orientation] = 6
    contents = {
        "420.jpg": baseline,
        "422.jpg": encode_image(131, 97, subsampling="4:2:2"),
        "444.jpg": encode_image(64, 65, subsampling="4:4:4"),
        "grey.jpg": encode_image(mode="L"),
        "tall.jpg": encode_image(99, 301),
        "cmyk.jpg": encode_image(mode="CMYK"),
        "corrupt.jpg": baseline[:1500] + baseline[-2:],  # Pillow tolerates the missing blocks
        "large.jpg": encode_image(2100, 80),
        "png.jpg": encode_image(mode="RGBA", image_format="PNG"),
        "progressive.jpg": encode_image(progressive=True),
        "rotated.jpg": encode_image(exif=exif),
        "rgb.jpg": encode_image(keep_rgb=True),
        "small.jpg": encode_image(40, 30),
        "text.jpg": b"not an image",
        "truncated.jpg": baseline[:-500],
    }
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    return directory


@pytest.fixture(scope="module")
def data_spec():
    overrides = ["data.max_bad_share=0.5", "data.augment.crop=0.2", "data.augment.flip=true"]
    return compose_run(overrides).data


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(
            batches,
            "select_gpu_decoder",
            lambda setting, *arguments: GpuDecoder(*arguments) if setting == "gpu" else None,
        )
    return torch.device(request.param)


@pytest.fixture
def open_stream(image_directory, data_spec):
    def open_stream(
        jpeg_decoder, device, channels=3, resize="crop", on_skipped=lambda skipped: None
    ):
        """Return a loader's arguments. Labels are rows, and features keep the scale of pixels."""
        decoder = ImageDecoder(channels, 72, 80, resize)
        index = FileIndex.from_entries(str(image_directory), ((name, "") for name in FILES))
        spec = data_spec.model_copy(update={"jpeg_decoder": jpeg_decoder})
        preprocessing = Preprocessing(
            shape=decoder.shape, mean=(0,), std=(1,), pixel_max=255, resize=resize, table=None
        )
        stream = ImageStream(index, decoder, spec, on_skipped)
        return stream, np.arange(len(FILES)), Normalizer(preprocessing, device)

    return open_stream


@pytest.fixture
def load_epoch(open_stream, data_spec):
    def load_epoch(*arguments, skip=0, shard=None, **options):
        source = StreamedBatchSource(*open_stream(*arguments, **options))
        assert (source.gpu_decoder is not None) == (arguments[0] == "gpu")
        batch_plan = BatchPlan(len(FILES), 6, data_spec.augment, seed=1, shard=shard or Shard())
        return concatenate_batches(source.iter_epoch(batch_plan, 0, skip))

    return load_epoch


def concatenate_batches(loaded):
    columns = zip(*loaded, strict=True)
    return [torch.cat([torch.as_tensor(part) for part in parts]).cpu() for parts in columns]


def assert_decoders_agree(actual, expected):
    assert [part.tolist() for part in actual[1:]] == [part.tolist() for part in expected[1:]]
    differences = (actual[0] - expected[0]).abs().mean((1, 2, 3)).tolist()
    for row, difference in zip(actual[1].tolist(), differences, strict=True):
        assert difference <= (3 if FILES[row] in GPU_FILES else 0), FILES[row]


def test_reader_sends_only_valid_baseline_files_to_gpu(image_directory):
    reader = JpegReader(len(FILES), check_for_gpu=True)
    inspected, cached = (
        {name: reader.read(image_directory / name, row) for row, name in enumerate(FILES)}
        for _ in range(2)
    )
    assert cached == inspected
    assert [name for name, jpeg in cached.items() if jpeg and jpeg.is_gpu_decodable] == GPU_FILES


def test_reader_inspects_changed_file_again(tmp_path):
    reader, file = JpegReader(1, check_for_gpu=True), tmp_path / "image.jpg"
    file.write_bytes(encode_image())
    assert reader.read(file, 0).is_gpu_decodable
    file.write_bytes(encode_image()[:-500])
    assert not reader.read(file, 0).is_gpu_decodable


def test_batched_resize_matches_interpolate(device):
    generator = torch.Generator().manual_seed(0)
    sizes = (40, 90), (13, 7), (70, 33)
    images = [torch.randint(256, (3, *size), generator=generator).byte() for size in sizes]
    spans = [
        (ResizeSpan(2, height, 2, height), ResizeSpan(width, 3, 3, width))
        for height, width in sizes
    ]
    resized = resize_images([image.to(device) for image in images], spans, 20, 24).cpu()
    for image, actual in zip(images, resized, strict=True):
        crop = image[None, :, 2:, 3:].flip(3).float()
        expected = functional.interpolate(crop, (20, 24), mode="bilinear", antialias=True)
        assert (actual - expected).abs().max() < 1


@pytest.mark.parametrize("channels", [1, 3])
def test_training_matches_cpu_decoder_and_reports_same_files(load_epoch, device, channels):
    reports = {"cpu": [], "gpu": []}

    def load(name, device):
        def on_skipped(skipped):
            reports[name].append((skipped, threading.current_thread()))

        return load_epoch(name, device, channels, on_skipped=on_skipped)

    assert_decoders_agree(load("gpu", device), load("cpu", CPU))
    assert reports["gpu"] == reports["cpu"]
    assert sorted(Path(skipped.file).name for skipped, _ in reports["gpu"]) == INVALID_FILES


@pytest.mark.parametrize("resize", ["crop", "stretch"])
def test_evaluation_matches_cpu_decoder(open_stream, device, resize):
    def load(name, device):
        arguments = open_stream(name, device, resize=resize)
        return concatenate_batches(
            StreamedEvaluationBatches(*arguments, range(len(FILES)), batch_size=5)
        )

    expected = load("cpu", CPU)
    assert_decoders_agree(load("gpu", device), expected)
    assert load("auto", device)[0].equal(expected[0])  # a test split matches `predict`


def test_resumed_epoch_is_bitwise_identical(load_epoch, device):
    complete, resumed = load_epoch("gpu", device), load_epoch("gpu", device, skip=1)
    assert 0 < len(resumed[0]) < len(complete[0])
    assert resumed[0].equal(complete[0][-len(resumed[0]) :])


def test_rank_without_samples_gets_empty_batches(load_epoch, device):
    assert load_epoch("gpu", device, shard=Shard(7, 8))[0].shape == (0, 3, 72, 80)


def test_groups_are_bounded_and_failed_file_falls_back(
    load_epoch, device, image_directory, monkeypatch
):
    expected = load_epoch("gpu", device)  # also runs the decoder's check before the patches
    rejected, decode_jpegs = (image_directory / "422.jpg").read_bytes(), GpuDecoder.decode_jpegs
    group_pixels = []

    def reject_file(self, jpegs):
        group_pixels.append(sum(jpeg.width * jpeg.height for jpeg in jpegs))
        if any(jpeg.content == rejected for jpeg in jpegs):
            raise RuntimeError("Failed to decode batch: 6")
        return decode_jpegs(self, jpegs)

    monkeypatch.setattr(GpuDecoder, "decode_jpegs", reject_file)
    monkeypatch.setattr(gpu_decoder, "_MAX_PIXELS_PER_GROUP", 45_000)
    assert_decoders_agree(load_epoch("gpu", device), expected)
    assert max(group_pixels) <= 45_000


@pytest.mark.parametrize("channels", [1, 3])
def test_check_accepts_working_decoder(device, channels):
    assert check_gpu_decoder(channels, device) is None


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda image: image.flip(0), "differs from the CPU decoder"),
        (lambda image: image.roll(1, 2), "differs from the CPU decoder"),
        (lambda image: torch.randint_like(image, 256), "different pixels for the same files"),
        (lambda image: image.view(999), "raised RuntimeError"),
    ],
)
def test_check_rejects_faulty_decoder(monkeypatch, corrupt, message):
    decode_jpegs = GpuDecoder.decode_jpegs
    monkeypatch.setattr(
        GpuDecoder, "decode_jpegs", lambda *arguments: [*map(corrupt, decode_jpegs(*arguments))]
    )
    assert message in check_gpu_decoder.__wrapped__(3, CPU)


def test_selection_depends_on_setting_capability_and_check(monkeypatch):
    monkeypatch.setattr(gpu_decoder, "use_side_stream", lambda device: threading.Lock())

    def is_selected(setting, capability, error_message=None):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(gpu_decoder, "check_gpu_decoder", lambda *_: error_message)
        return bool(
            select_gpu_decoder(setting, ImageDecoder(3, 8, 8, "crop"), torch.device("cuda"))
        )

    assert [is_selected(setting, (9, 0)) for setting in ("auto", "gpu", "cpu")] == [1, 1, 0]
    assert [is_selected(setting, (7, 5)) for setting in ("auto", "gpu")] == [0, 1]
    with pytest.warns(UserWarning, match="on the CPU, because of a fault"):
        assert not is_selected("gpu", (9, 0), "of a fault")
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    with pytest.warns(UserWarning, match="fill_uninitialized_memory"):
        assert not is_selected("gpu", (9, 0))


@pytest.mark.gpu
def test_decoding_is_repeatable_while_gpu_is_busy(open_stream, data_spec):
    """Queue other kernels, without which a missing wait for nvJPEG's stream has no effect."""
    cuda = torch.device("cuda")
    source = StreamedBatchSource(*open_stream("gpu", cuda))
    batch_plan = BatchPlan(len(FILES), 4, data_spec.augment, seed=1)
    matrix = torch.ones(4096, 4096, device=cuda)

    def load(busy_product_count):
        for features, *_ in source.iter_epoch(batch_plan, 0, 0):
            for _ in range(busy_product_count):
                matrix.mm(matrix)
            yield features

    expected = torch.cat([*load(0)])
    assert all(torch.cat([*load(3)]).equal(expected) for _ in range(10))

import io

import numpy as np
import pytest
from data.writers import (
    RecordingReporter,
    encode_image,
    make_image_files,
    make_pixels,
    prepare_path,
    write_files,
)
from PIL import ExifTags, Image

from orchestrator.data import images
from orchestrator.data.images import ImageDecoder
from orchestrator.errors import DataError

RGB_DECODER = ImageDecoder(3, 4, 4, "stretch")
RED_IMAGE = Image.new("RGB", (9, 5), (255, 0, 0))


def make_constant_image(value, dtype):
    return Image.fromarray(np.full((6, 7), value, dtype))


MODE_CASES = {
    "gray.png": (Image.new("L", (9, 5), 100), [100] * 3),
    "one bit.png": (Image.new("1", (9, 5), 1), [255] * 3),
    "palette.gif": (RED_IMAGE.convert("P"), [255, 0, 0]),
    "transparent.png": (Image.new("RGBA", (9, 5), (0, 0, 0, 0)), [255] * 3),
    "translucent.webp": (Image.new("RGBA", (9, 5), (0, 0, 0, 128)), [127] * 3),
    "gray and alpha.png": (Image.new("LA", (9, 5), (0, 128)), [127] * 3),
    "cmyk.JPG": (RED_IMAGE.convert("CMYK"), [255, 0, 0]),
    "16 bit.png": (make_constant_image(100 * 257, np.uint16), [100] * 3),
    "16 bit.pgm": (make_constant_image(100 * 257, np.uint16), [100] * 3),
    "big-endian.tif": (make_constant_image(100 * 257, ">u2"), [100] * 3),
    "8 bits in 32.tif": (make_constant_image(100, np.int32), [100] * 3),
    "float.tiff": (make_constant_image(0.4, np.float32), [102] * 3),
    "rgb.BMP": (RED_IMAGE, [255, 0, 0]),
}


@pytest.mark.parametrize("name", MODE_CASES)
def test_decoder_converts_image_mode_to_rgb(tmp_path, name):
    image, expected_color = MODE_CASES[name]
    image.save(tmp_path / name)
    decoded = RGB_DECODER.decode_file(tmp_path / name)
    assert decoded.shape == (3, 4, 4)
    np.testing.assert_allclose(decoded[:, 2, 2], expected_color, atol=1)
    with Image.open(tmp_path / name) as opened:
        np.testing.assert_array_equal(RGB_DECODER.decode_image(opened), decoded)


def test_transparent_palette_entry_becomes_white(tmp_path):
    Image.new("P", (5, 5), 0).save(tmp_path / "a.png", transparency=0)
    assert (RGB_DECODER.decode_file(tmp_path / "a.png") == 255).all()


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_exif_orientation_applies_to_pixels_and_size(tmp_path, image_format):
    upright, exif, file = make_pixels(1, (12, 6, 3))[0], Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright)).save(file, image_format, exif=exif)
    files = {f"{name}.{image_format}": file.getvalue() for name in make_image_files()}
    data = prepare_path(write_files(tmp_path, files))
    np.testing.assert_array_equal(data.load_arrays("train")[0][0], upright.transpose(2, 0, 1))


def test_crop_keeps_center_and_stretch_keeps_edges():
    image = Image.fromarray(np.repeat(np.uint8([[0, 200, 200, 0]]), 8, 1).repeat(8, 0))
    assert ImageDecoder(1, 4, 4, "crop").decode_image(image)[0, 0].tolist() == [200] * 4
    assert ImageDecoder(1, 4, 4, "stretch").decode_image(image)[0, 0, 0] < 50


def test_shape_is_inferred_unless_configured(tmp_path):
    def get_shape(*overrides):
        return prepare_path(tmp_path, *overrides).manifest.preprocessing.shape

    write_files(tmp_path, dict.fromkeys(make_image_files(), encode_image("gray", (10, 6))))
    assert get_shape() == (1, 6, 10)
    assert get_shape("data.image_size=5", "data.channels=3") == (3, 5, 5)
    write_files(tmp_path, {"cat/other.jpg": encode_image("red", (30, 20), "JPEG")})
    assert get_shape() == (3, 64, 64)


@pytest.mark.parametrize("uses_processes", [False, True])
def test_bad_images_are_skipped_without_shifting_labels(tmp_path, monkeypatch, uses_processes):
    monkeypatch.setattr(images, "_FILES_PER_TASK", 7)
    monkeypatch.setattr(images, "_MIN_FILES_FOR_PROCESSES", 0 if uses_processes else 1000)
    jpeg = io.BytesIO()
    Image.fromarray(make_pixels(1, (64, 64, 3))[0]).save(jpeg, "JPEG")
    bad_files = {
        "cat/1 empty.png": (b"", "empty file"),
        "cat/3 truncated.jpg": (jpeg.getvalue()[:-500], "truncated or damaged"),
        "cat/5 html.jpg": (b"<html>", "not a readable image"),
        "dog/1 oversized.pgm": (b"P5 12000 12000 255 ", "larger than 120 megapixels"),
        "dog/2 phone.HEIC": (b"\0\0\0\x18ftypheic", "HEIC cannot be read; convert it to JPEG"),
    }
    write_files(tmp_path, make_image_files(count=60))
    write_files(tmp_path, {name: content for name, (content, _) in bad_files.items()})
    reporter = RecordingReporter()
    data = prepare_path(tmp_path, "data.image_size=8", reporter=reporter)
    assert {image.file: image.reason for image in data.manifest.skipped} == {
        str(tmp_path / name): reason for name, (_, reason) in bad_files.items()
    }
    assert reporter.progress[f"Decoding {tmp_path.name}"] == (125, 125)
    samples = [
        (label, *image[:2, 0, 0])
        for split in ("train", "val", "test")
        for image, label in zip(*data.load_arrays(split), strict=True)
    ]
    assert sorted(samples) == [(label, 100 * label, n) for label in (0, 1) for n in range(60)]


@pytest.mark.parametrize(("fraction", "max_count"), [(0.05, 3), (0.2, 5), (0, 0)])
def test_bad_images_over_max_bad_share_raise_data_error(tmp_path, fraction, max_count):
    override = f"data.max_bad_share={fraction}"
    write_files(tmp_path, make_image_files() | {f"cat/bad{n}.png": b"" for n in range(max_count)})
    assert len(prepare_path(tmp_path, override).manifest.skipped) == max_count
    write_files(tmp_path, {"dog/last.png": b""})
    with pytest.raises(DataError, match=r"(?s)data\.max_bad_share.*last\.png: empty file"):
        prepare_path(tmp_path, override)

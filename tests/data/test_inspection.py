import numpy as np
import pytest
from data.writers import encode_image, make_image_files, make_pixels, write_ctf, write_files
from PIL import Image

import orchestrator
from support.commands import run_cli, run_cli_json


@pytest.fixture
def image_directory(tmp_path):
    """Write images with one duplicate of a training image and one empty file."""
    files = make_image_files("train/", 12)
    files |= make_image_files("val/", 2, blue=1) | make_image_files("test/", 2, blue=2)
    files["test/dog/copy.bmp"] = encode_image((100, 3, 0), image_format="BMP")
    files["train/cat/[b].png"] = b""
    return write_files(tmp_path / "pets", files)


def test_json_report_has_sizes_duplicates_and_mosaic(image_directory, tmp_path):
    report = run_cli_json("data", f"data.path={image_directory}", "--mosaic", tmp_path / "m.png")
    assert report["sizes"] == {"train": 24, "val": 4, "test": 5}
    assert report["duplicates"] == {
        "val": {"count": 0, "examples": []},
        "test": {"count": 1, "examples": [["dog/copy.bmp", "dog/3.png"]]},
    }
    with Image.open(report["mosaic"]) as mosaic:
        tile_centers = np.asarray(mosaic)[35::67, 162::67]
    assert tile_centers[:, :, 0].tolist() == [[0] * 12, [100] * 12]
    assert sorted(tile_centers[1, :, 1]) == list(range(12))


def test_text_report_has_sizes_skipped_files_and_duplicates(image_directory):
    stdout = run_cli("data", f"data.path={image_directory}").stdout
    assert "pets: 24 train, 4 val, 5 test; 3x8x8; 2 classes" in stdout
    assert "train/cat/[b].png: empty file" in stdout
    assert "1 of the 5 test samples have the same inputs as a training sample" in stdout


def test_mosaic_applies_augmentation():
    unaugmented = orchestrator.inspect_data(quiet=True).mosaic.read_bytes()
    rotated = orchestrator.inspect_data(["data.augment.rotation=45"], quiet=True)
    assert rotated.mosaic.read_bytes() != unaugmented


def test_duplicates_are_found_between_uint8_and_float_splits(tmp_path):
    images = make_pixels(20)
    write_ctf(tmp_path / "train.ctf", images, [0, 1] * 10)
    write_ctf(tmp_path / "val.ctf", [images[4], images[5] / 2], [0, 1])
    report = orchestrator.inspect_data([f"data.path={tmp_path}", "data.test_size=0"], quiet=True)
    assert report.duplicates["val"].examples == [("row 1", "row 5")]


def test_titanic_report_lists_used_and_dropped_columns(shared_data):
    overrides = [f"data.path={shared_data / 'titanic.csv'}", "data.target=Survived"]
    report = orchestrator.inspect_data(overrides, quiet=True)
    assert list(report.columns) == ["Pclass", "Sex", "Age", "SibSp", "Parch", "Fare", "Embarked"]
    assert report.manifest.notes[0] == "Dropped column PassengerId: identifier."
    assert report.manifest.notes[-1].startswith("Dropped column Cabin: too many different values")
    assert report.mosaic is None

import os

import pytest
from data.writers import encode_image, make_image_files, prepare_path, write_files

from orchestrator.data.discovery import detect_layout
from orchestrator.data.files import list_images
from orchestrator.errors import DataError

TABLE = b"x,label\n" + b"".join(b"%d.5,%d\n" % (n, n % 2) for n in range(20))


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("training_set", "valid", "test_set"),
        ("Training", "Validation", "Testing"),
        ("trainSet", "dev", "TEST DATA"),
        ("seg_train/seg_train", "seg_val", "seg_test/seg_test"),
        ("archive/pets/train", "archive/pets/val", "archive/pets/test"),
    ],
)
def test_split_directories_are_detected_by_common_names(tmp_path, names):
    for count, name in enumerate(names, 1):
        write_files(tmp_path, make_image_files(f"{name}/", count))
    manifest = prepare_path(tmp_path).manifest
    assert manifest.classes == ("cat", "dog")
    assert manifest.class_counts == {"train": (1, 1), "val": (2, 2), "test": (3, 3)}


def test_class_named_train_is_not_a_split(tmp_path):
    write_files(tmp_path, make_image_files(classes=("bus", "test", "train")))
    assert prepare_path(tmp_path).manifest.classes == ("bus", "test", "train")


def test_detect_layout_ignores_hidden_temporary_and_non_image_files(tmp_path):
    ignored = [".ipynb_checkpoints/a.png", "__MACOSX/cat/a.png", "cat/._0.png", "cat/.old/a.png"]
    ignored += ["cat/@eaDir/a.png", "cat/0.png.bak", "cat/0.png~"]
    non_images = {"cat/Thumbs.db": b"\xd0\xcf", "cat/notes.txt": b"BMI", "docs/README": b"hello"}
    images = make_image_files()
    write_files(tmp_path, images | dict.fromkeys(ignored, encode_image("red")) | non_images)
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    assert detect_layout(tmp_path).splits["train"].files == sorted(images)


def test_list_images_matches_suffix_or_magic_bytes(tmp_path):
    formats = {"a.JPG": "JPEG", "b": "JPEG", "c.jpe": "JPEG", "d.php": "PNG"}
    formats |= {"e": "WEBP", "f": "BMP"}
    write_files(tmp_path, {n: encode_image("red", image_format=f) for n, f in formats.items()})
    assert list_images(tmp_path) == list(formats)


def test_non_utf8_file_names_are_escaped(tmp_path):
    latin1 = os.fsdecode(b"caf\xe9")
    files = make_image_files(classes=(latin1, "thé"))
    try:
        write_files(tmp_path, files | {f"{latin1}/{latin1}.png": b"", f"{latin1}.png": b""})
    except OSError:
        pytest.skip("this file system supports only UTF-8 names")
    manifest = prepare_path(tmp_path).manifest
    assert manifest.classes == ("caf\\xe9", "thé")
    assert manifest.skipped[0].file.endswith("caf\\xe9/caf\\xe9.png")
    assert manifest.notes == ("Not used, as they are in no class folder: caf\\xe9.png.",)


def test_split_without_some_classes_uses_training_class_indices(tmp_path):
    write_files(tmp_path, make_image_files("train/", classes=("c10", "c2", "dog")))
    data = prepare_path(write_files(tmp_path, make_image_files("test/", 2, classes=("Dog",))))
    assert data.manifest.classes == ("c2", "c10", "dog")
    assert data.load_labels("test").tolist() == [2, 2]


def test_unlabeled_images_and_tables_are_reported(tmp_path):
    files = make_image_files("train/") | {"test/a.png": encode_image("red")}
    assert prepare_path(write_files(tmp_path / "images", files)).manifest.notes == (
        "Not used, as they are in no split's class folders: test.",
    )
    tables = write_files(tmp_path / "tables", {"train.csv": TABLE, "test.csv": b"x\n1\n"})
    assert prepare_path(tables).manifest.notes == (
        f"Skipped {tables / 'test.csv'}: it has no labels.",
    )


def test_manifest_includes_table_notes(tmp_path):
    path = write_files(tmp_path, {"t.csv": TABLE + b"Total,10\n"}) / "t.csv"
    assert prepare_path(path).manifest.notes == (
        f"{path}: dropped the last row, which contains totals.",
    )


def test_val_path_and_test_path_select_splits(tmp_path):
    for prefix, count in (("a/", 4), ("b/", 2), ("c/", 3)):
        write_files(tmp_path, make_image_files(prefix, count))
    overrides = f"data.val_path={tmp_path / 'b'}", f"data.test_path={tmp_path / 'c'}"
    counts = prepare_path(tmp_path / "a", *overrides).manifest.class_counts
    assert counts == {"train": (4, 4), "val": (2, 2), "test": (3, 3)}


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({}, "absent", "does not exist"),
        ({}, "", "found nothing"),
        ({"a.zip": b"PK"}, "a.zip", "Extract it"),
        ({"a.png": encode_image("red")}, "a.png", "is a single image"),
        (make_image_files(classes=("cat",)), "", "a single class, cat"),
        (make_image_files("test/"), "", "has test but no training data"),
        (make_image_files("train/") | make_image_files("training/"), "", "Both train and training"),
        (
            make_image_files("train/") | make_image_files("test/", classes=("cow",)),
            "",
            "training data lacks: cow",
        ),
    ],
)
def test_invalid_layout_raises_data_error(tmp_path, files, path, message):
    with pytest.raises(DataError, match=message):
        prepare_path(write_files(tmp_path, files) / path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.columns=[a,b]", r"data\.columns=\[a,b\] applies to table data"),
        ("data.image_size=8", r"data\.image_size=8 applies to image_folder data"),
        ("data.tier=streamed", r"data\.tier=streamed requires every split to be an image folder"),
    ],
)
def test_setting_for_other_format_raises_data_error(override, message):
    with pytest.raises(DataError, match=message):
        prepare_path(None, override)

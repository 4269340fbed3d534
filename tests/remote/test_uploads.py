"""Content-addressed data uploads, and the equality of an upload with its source."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from orchestrator import InputError
from orchestrator.config.resolution import compose_run
from orchestrator.data.preparation import prepare_data
from orchestrator.data.sources import find_local_sources
from orchestrator.progress import ProgressReporter
from orchestrator.remote import uploads
from orchestrator.storage.s3 import S3ObjectStore

REPORTER = ProgressReporter()
LOCATION = "s3://lab/results"


@pytest.fixture
def image_directory(tmp_path, s3, fresh_home, monkeypatch):
    """Create images with unusual names, one without a suffix, beside a file that is not data."""
    monkeypatch.setattr(uploads, "_PART_BYTES", 9000)
    s3.create_bucket(Bucket="lab")
    rng, root = np.random.default_rng(0), tmp_path / "my photos; ü"
    for index in range(24):
        class_directory = root / "wrapper" / ("cat", "dög & co")[index % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        file = class_directory / f"{'n' * 9 * index}{index}.png"
        Image.fromarray(rng.integers(0, 255, (8, 8, 3), np.uint8)).save(file)
    file.rename(file.with_suffix(""))
    (root / "passwords.txt").write_text("hunter2")
    return root


def make_data_spec(path, *overrides):
    return compose_run(["data=image_folder", f"data.path={path}", *overrides]).data


def prepare_manifest(path, *overrides):
    return prepare_data(make_data_spec(path, *overrides), REPORTER).manifest


def upload_images(path, *overrides):
    (source,) = find_local_sources(make_data_spec(path, *overrides), REPORTER).values()
    return uploads.upload_source(source, LOCATION, REPORTER)


def record_written_keys(monkeypatch, max_write_count=math.inf):
    """Return a list that collects the keys written to S3. Writes beyond `max_write_count` fail."""
    written_keys, original_write = [], S3ObjectStore.write

    def write_and_record(self, key, content):
        if len(written_keys) >= max_write_count:
            raise InputError("The connection was reset.")
        written_keys.append(key)
        original_write(self, key, content)

    monkeypatch.setattr(S3ObjectStore, "write", write_and_record)
    return written_keys


def test_archive_has_same_fingerprint_and_excludes_other_files(image_directory):
    fetched_path = uploads.fetch_upload(upload_images(image_directory), REPORTER)
    local, fetched = prepare_manifest(image_directory), prepare_manifest(fetched_path)
    assert (fetched.fingerprint, fetched.name) == (local.fingerprint, local.name)
    store = S3ObjectStore(LOCATION)
    assert not any(b"hunter2" in store.read(key) for key in store.list_keys("uploads"))


def test_streamed_images_are_read_from_upload_location(image_directory):
    uri = uploads.fetch_upload(upload_images(image_directory, "data.tier=streamed"), REPORTER)
    assert uri.startswith(f"{LOCATION}/uploads/")
    local, remote = (
        prepare_manifest(path, "data.tier=streamed") for path in (image_directory, uri)
    )
    assert (remote.classes, remote.class_counts) == (local.classes, local.class_counts)


def test_table_is_uploaded_without_sibling_files(image_directory):
    table = image_directory / "churn.csv"
    table.write_text("a,y\n" + "".join(f"{index},{index % 2}\n" for index in range(40)))
    overrides = ["data=table", f"data.path={image_directory}/wrapper/../churn.csv", "data.target=y"]
    (source,) = find_local_sources(compose_run(overrides).data, REPORTER).values()
    assert source.files == ("churn.csv",)
    fetched_path = uploads.fetch_upload(uploads.upload_source(source, LOCATION, REPORTER), REPORTER)
    assert Path(fetched_path).read_text() == table.read_text()


@pytest.mark.parametrize("tier", ["decoded", "streamed"])
def test_upload_uri_depends_only_on_content(image_directory, tmp_path, monkeypatch, tier):
    original_uri = upload_images(image_directory, f"data.tier={tier}")
    copy = tmp_path / "other" / image_directory.name
    shutil.copytree(image_directory, copy, copy_function=shutil.copy)
    written_keys = record_written_keys(monkeypatch)
    assert (upload_images(copy, f"data.tier={tier}"), written_keys) == (original_uri, [])
    file = copy / "wrapper" / "cat" / "0.png"
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert upload_images(copy, f"data.tier={tier}") != original_uri


def test_interrupted_upload_resumes_with_missing_parts(image_directory, monkeypatch):
    with monkeypatch.context() as patch:
        first_keys = record_written_keys(patch, max_write_count=2)
        with pytest.raises(InputError, match="was reset"):
            upload_images(image_directory)
    second_keys = record_written_keys(monkeypatch)
    fetched_path = uploads.fetch_upload(upload_images(image_directory), REPORTER)
    assert not set(first_keys) & set(second_keys)
    assert len(prepare_manifest(fetched_path).skipped) == 0


def test_upload_is_deleted_if_data_changes_meanwhile(image_directory, monkeypatch):
    original_write = S3ObjectStore.write

    def touch_and_write(self, key, content):
        (image_directory / "wrapper" / "cat" / "0.png").touch()
        original_write(self, key, content)

    monkeypatch.setattr(S3ObjectStore, "write", touch_and_write)
    with pytest.raises(InputError, match="changed during the upload"):
        upload_images(image_directory)
    assert S3ObjectStore(LOCATION).list_keys("uploads") == []

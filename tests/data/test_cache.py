import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from data.writers import (
    RecordingReporter,
    encode_image,
    make_image_files,
    prepare_path,
    write_files,
)

from orchestrator.config.resolution import compose_run
from orchestrator.data.preparation import prepare_data
from support.commands import start_cli, wait_until
from support.processes import ProcessTracker

KILL_BEFORE_MANIFEST_SCRIPT = """
import os, signal, sys
from orchestrator.config.resolution import compose_run
from orchestrator.data import cache_builder
from orchestrator.data.preparation import prepare_data
from orchestrator.progress import ProgressReporter

cache_builder.compute_array_fingerprint = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
prepare_data(compose_run(sys.argv[1:]).data, ProgressReporter())
"""


@pytest.fixture
def image_directory(tmp_path):
    return write_files(tmp_path / "pets", make_image_files())


def count_samples(data):
    return sum(map(sum, data.manifest.class_counts.values()))


def test_batch_settings_reuse_cache_entry(image_directory):
    first, reporter = prepare_path(image_directory), RecordingReporter()
    overrides = "data.batch_size=3", "data.augment.flip=true"
    second = prepare_path(image_directory, *overrides, reporter=reporter)
    assert (second, [*reporter.progress]) == (first, ["Listing the data"])


def test_added_or_removed_file_invalidates_cache(image_directory):
    assert count_samples(prepare_path(image_directory)) == 20
    write_files(image_directory, {"cat/new.png": encode_image("red")})
    assert count_samples(prepare_path(image_directory)) == 21
    (image_directory / "dog" / "0.png").unlink()
    counts = prepare_path(image_directory).manifest.class_counts.values()
    assert [*map(sum, zip(*counts, strict=True))] == [11, 9]


def test_edit_with_same_size_and_mtime_invalidates_cache(image_directory):
    path = image_directory / "cat" / "a.bmp"
    path.write_bytes(encode_image("red", image_format="BMP"))
    status, fingerprint = path.stat(), prepare_path(image_directory).manifest.fingerprint
    path.write_bytes(encode_image("blue", image_format="BMP"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert prepare_path(image_directory).manifest.fingerprint != fingerprint


def test_copied_data_has_same_fingerprint(image_directory, tmp_path):
    copy = shutil.copytree(image_directory, tmp_path / "copy")
    expected = prepare_path(image_directory).manifest.fingerprint
    assert prepare_path(copy).manifest.fingerprint == expected


def test_partial_entry_of_killed_process_is_replaced(image_directory, fresh_home):
    command = [sys.executable, "-c", KILL_BEFORE_MANIFEST_SCRIPT, f"data.path={image_directory}"]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert list(fresh_home.glob("cache/.*.partial/train-features.npy"))
    data = prepare_path(image_directory)
    assert count_samples(data) == 20
    assert [path for path in (fresh_home / "cache").iterdir() if path.is_dir()] == [data.directory]


def test_concurrent_callers_build_entry_once(image_directory):
    spec, barrier = compose_run([f"data.path={image_directory}"]).data, threading.Barrier(4)
    reporters = [RecordingReporter() for _ in range(4)]

    def prepare_after_barrier(reporter):
        barrier.wait()
        return prepare_data(spec, reporter)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(prepare_after_barrier, reporters))
    assert results == [results[0]] * 4
    assert count_samples(results[0]) == 20
    assert sum("Preparing the data" in reporter.progress for reporter in reporters) == 1


def test_decoder_processes_exit_after_command_is_killed(tmp_path, fresh_home):
    files = {f"{label}/{n}.png": encode_image("red") for label in "ab" for n in range(600)}
    tracker, directory = ProcessTracker(), write_files(tmp_path, files)

    def has_decoder_process():
        return any("LokyProcess" in " ".join(p.cmdline()) for p in tracker.list_processes())

    arguments = "data", f"data.path={directory}", "data.image_size=400"
    with start_cli(*arguments, env=tracker.environment) as command:
        wait_until(has_decoder_process)
        command.kill()
        wait_until(lambda: not tracker.list_processes(), timeout_seconds=20)
    assert command.returncode == -signal.SIGKILL

import gzip
import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from data.writers import RecordingReporter, encode_cifar, make_image_files, make_pixels, write_idx

from orchestrator.config.resolution import compose_run
from orchestrator.data.preparation import prepare_data
from orchestrator.errors import DataError
from orchestrator.spec.data import DownloadSpec
from support.commands import find_free_port, run_cli

pytestmark = pytest.mark.usefixtures("fresh_home")


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        if (content := self.server.files.get(self.path[1:])) is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: self.server.max_bytes])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.files, server.requested_paths, server.max_bytes = {}, [], None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def mnist_files(tmp_path):
    write_idx(tmp_path, "train", make_pixels(40), [n % 10 for n in range(40)], ".gz")
    write_idx(tmp_path, "t10k", make_pixels(10), range(10), ".gz")
    return {path.name: path.read_bytes() for path in tmp_path.iterdir()}


def serve_dataset(server, name, files):
    """Serve `files` in place of those of the dataset `name`, and return its data settings."""
    spec = compose_run([f"data={name}", "data.val_size=0.2"]).data
    assert files.keys() == spec.download.md5.keys()
    server.files = dict(files)
    checksums = {file: hashlib.md5(content).hexdigest() for file, content in files.items()}
    download = DownloadSpec(url=f"http://127.0.0.1:{server.server_port}", md5=checksums)
    return spec.model_copy(update={"download": download})


def prepare_manifest(spec):
    return prepare_data(spec, RecordingReporter()).manifest


def build_tarball(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize(("name", "last_class"), [("mnist", "9"), ("fashion_mnist", "Ankle boot")])
def test_files_are_downloaded_once_with_progress(server, mnist_files, name, last_class):
    spec, reporter = serve_dataset(server, name, mnist_files), RecordingReporter()
    manifest = prepare_data(spec, reporter).manifest
    assert (manifest.classes[-1], manifest.get_sample_count("test")) == (last_class, 10)
    for file, content in mnist_files.items():
        assert reporter.progress[f"Downloading {file}"] == (len(content), len(content))
    prepare_data(spec.model_copy(update={"split_seed": 1}), reporter)
    assert len(server.requested_paths) == 4


def test_checksum_of_decompressed_content_is_accepted(server, mnist_files):
    decompressed = {name: gzip.decompress(content) for name, content in mnist_files.items()}
    spec = serve_dataset(server, "mnist", decompressed)
    server.files = mnist_files
    assert prepare_manifest(spec).get_sample_count("test") == 10


@pytest.mark.parametrize(
    ("fault", "cause"), [("changed", "MD5 checksum is not"), ("absent", "404"), ("truncated", "")]
)
def test_failed_download_reports_fix_and_is_not_cached(server, mnist_files, fault, cause):
    spec, name = serve_dataset(server, "mnist", mnist_files), list(mnist_files)[-1]
    server.files[name] = {"changed": b"other", "absent": None}.get(fault, mnist_files[name])
    server.max_bytes = 10 if fault == "truncated" else None
    with pytest.raises(DataError, match=rf"(?s)Cannot download .*{cause}.*data\.path=DIRECTORY"):
        prepare_manifest(spec)
    server.files, server.max_bytes = mnist_files, None
    assert prepare_manifest(spec).get_sample_count("test") == 10


def test_unreachable_server_error_has_fix_and_no_password():
    url = f"http://kim:hunter2@127.0.0.1:{find_free_port()}"
    stderr = run_cli("data", "data=mnist", f"data.download.url='{url}'", status=2).stderr
    assert "train-images-idx3-ubyte.gz: Connection refused" in stderr
    assert "data.path=DIRECTORY" in stderr
    assert "hunter2" not in stderr
    assert "Traceback" not in stderr


def test_cifar10_archive_is_extracted(server):
    batch = encode_cifar(make_pixels(10, (3, 32, 32)), range(10))
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    files = dict.fromkeys(names, batch) | {"batches.meta": b"", "readme.html": b""}
    archive = build_tarball({f"cifar-10-batches-py/{name}": file for name, file in files.items()})
    spec = serve_dataset(server, "cifar10", {"cifar-10-python.tar.gz": archive})
    manifest = prepare_manifest(spec)
    assert manifest.classes[3] == "cat"
    assert manifest.class_counts == {"train": (4,) * 10, "val": (1,) * 10, "test": (1,) * 10}


def test_imagenette_archive_is_extracted(server):
    classes = ("n01440764", "n03888257")
    files = make_image_files("train/", 10, classes) | make_image_files("val/", 3, classes)
    files["noisy_imagenette.csv"] = b"path,noisy_labels_0\n"
    archive = build_tarball({f"imagenette2-160/{name}": file for name, file in files.items()})
    spec = serve_dataset(server, "imagenette", {"imagenette2-160.tgz": archive})
    manifest = prepare_manifest(spec)
    assert manifest.classes == ("tench", "parachute")
    assert manifest.class_counts == {"train": (9, 9), "val": (3, 3), "test": (1, 1)}
    assert manifest.preprocessing.shape == (3, 128, 128)


@pytest.mark.parametrize(
    "archive", [b"text", build_tarball({"../out": b""})], ids=["not tar", "path traversal"]
)
def test_invalid_archive_error_names_file(server, archive):
    with pytest.raises(DataError, match=r"Cannot extract imagenette2-160\.tgz"):
        prepare_manifest(serve_dataset(server, "imagenette", {"imagenette2-160.tgz": archive}))

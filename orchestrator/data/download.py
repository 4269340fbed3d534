"""Download, checksum verification and extraction of named datasets."""

import gzip
import hashlib
import tarfile
import zlib
from pathlib import Path

from orchestrator.errors import DataError, describe_root_cause
from orchestrator.formatting import format_list
from orchestrator.progress import ProgressReporter
from orchestrator.redaction import redact
from orchestrator.spec.data import DownloadSpec
from orchestrator.storage.local import build_directory_atomically, ensure_home_subdirectory

_TIMEOUT_SECONDS = 20
_CHUNK_BYTES = 2**18


def download_dataset(spec: DownloadSpec, reporter: ProgressReporter) -> Path:
    """Return the directory with the extracted files of `spec`, and download them if necessary."""

    def download_files(staging_directory: Path) -> None:
        for name, md5 in spec.md5.items():
            path = staging_directory / Path(name).name
            url = f"{spec.url.rstrip('/')}/{name}"
            try:
                _download_file(url, path, reporter)
            except OSError as error:
                raise _make_download_error(url, describe_root_cause(error), spec) from None
            if not _has_checksum(path, md5):
                raise _make_download_error(url, f"its MD5 checksum is not {md5}", spec)
            if name.endswith((".tar.gz", ".tgz")):
                with reporter.track_task(f"Extracting {name}"):
                    _extract_archive(path)

    # The key omits the URL, so that all mirrors share one copy.
    key = hashlib.sha256(repr(sorted(spec.md5.items())).encode()).hexdigest()[:16]
    return build_directory_atomically(ensure_home_subdirectory("downloads") / key, download_files)


def _download_file(url: str, path: Path, reporter: ProgressReporter) -> None:
    import requests

    with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        byte_count = int(response.headers.get("Content-Length", 0)) or None
        with (
            path.open("wb") as file,
            reporter.track_task(f"Downloading {path.name}", byte_count, "bytes") as advance,
        ):
            for chunk in response.iter_content(_CHUNK_BYTES):
                advance(file.write(chunk))


def _extract_archive(path: Path) -> None:
    try:
        with tarfile.open(path) as archive:
            archive.extractall(path.parent, filter="data")
    except (tarfile.TarError, EOFError, OSError) as error:
        raise DataError(
            f"Cannot extract {path.name}: {describe_root_cause(error)}. "
            "Extract it manually, and set data.path=DIRECTORY."
        ) from None
    path.unlink()


def _has_checksum(path: Path, md5: str) -> bool:
    """Compare `md5` with the file and its gunzipped content, as mirrors compress differently."""
    for open_file in (open, gzip.open):
        try:
            with open_file(path, "rb") as stream:
                if hashlib.file_digest(stream, "md5").hexdigest() == md5:
                    return True
        except (gzip.BadGzipFile, EOFError, zlib.error):
            pass
    return False


def _make_download_error(url: str, cause: str, spec: DownloadSpec) -> DataError:
    return DataError(
        redact(f"Cannot download {url}: {cause}.\n")
        + f"Download {format_list(spec.md5)} manually, extract any archive and set "
        "data.path=DIRECTORY, or set data.download.url=URL to a mirror."
    )

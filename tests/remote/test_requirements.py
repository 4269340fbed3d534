"""The requirements that a submitted job installs."""

from importlib.metadata import version
from pathlib import Path

import pytest

from orchestrator import InputError
from orchestrator.progress import ProgressReporter
from orchestrator.remote.requirements import find_requirements, get_base_requirements

HYPOTHESIS_PIN = f"hypothesis=={version('hypothesis')}"
SILENT_REPORTER = ProgressReporter()


class RecordingReporter(ProgressReporter):
    def __init__(self):
        self.messages = []

    def log_info(self, message):
        self.messages.append(message)


def parse_default_file(content, reporter=SILENT_REPORTER):
    data = content if isinstance(content, bytes) else content.encode()
    Path("requirements.txt").write_bytes(data)
    return find_requirements({"torch"}, None, reporter)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_imports_are_pinned_unless_orchestrator_depends_on_them():
    modules = {"hypothesis", "torch", "yaml", "scipy", "never_installed"}
    assert find_requirements(modules, None, SILENT_REPORTER) == [HYPOTHESIS_PIN]


def test_run_without_user_code_installs_nothing():
    Path("requirements.txt").write_text("jupyter")
    assert find_requirements(set(), None, SILENT_REPORTER) == []


def test_explicit_file_replaces_inferred_requirements():
    Path("empty.txt").write_text("")
    assert find_requirements({"hypothesis"}, Path("empty.txt"), SILENT_REPORTER) == []
    with pytest.raises(InputError, match=r"Cannot read none\.txt"):
        find_requirements(set(), Path("none.txt"), SILENT_REPORTER)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_supports_encodings_comments_hashes_and_cyclic_includes(encoding):
    Path("base.txt").write_text("-r requirements.txt\n-r base.txt\neinops>=0.7\n")
    text = "# ours\r\n\r\nHypothesis >= 1  # tests\r\n-r base.txt\r\n"
    text += "absent==2 \\\r\n  --hash=sha256:ab\r\n"
    expected = ["absent==2", "einops>=0.7", HYPOTHESIS_PIN]
    assert sorted(parse_default_file(text.encode(encoding))) == expected


def test_local_and_conflicting_requirements_are_skipped_and_reported():
    reporter = RecordingReporter()
    text = "-e .\n./vendor/x.whl\nx @ file:///x\ntorch==1.0\nnumpy\n"
    assert parse_default_file(text, reporter) == []
    first_words = [message.split()[0] for message in reporter.messages]
    assert first_words == ["Skipping", "Skipping", "Skipping", "requirements.txt"]


def test_literal_secret_is_rejected_but_variable_is_allowed():
    with pytest.raises(InputError, match="contains a secret") as error:
        parse_default_file("--extra-index-url https://me:hunter2@packages.example/simple")
    assert "hunter2" not in str(error.value)
    line = "--extra-index-url https://${USER}:${PASSWORD}@packages.example/simple"
    assert parse_default_file(line) == [line]


def test_base_requirements_exclude_ray_and_dev_packages():
    names = [line.partition("==")[0] for line in get_base_requirements()]
    assert {"torch", "tenacity"} <= set(names)
    assert not any(name.startswith(("ray", "moto")) for name in names)

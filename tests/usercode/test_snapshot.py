"""Which files a code snapshot includes, and how secrets are detected."""

import pytest

from orchestrator.errors import ConfigError
from orchestrator.redaction import contains_secret, redact, redact_tree
from orchestrator.usercode.snapshot import create_snapshot


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def test_snapshot_follows_imports_and_excludes_data_and_secrets(tmp_path):
    included = {
        "mine.py": "import os, torch\ndef later():\n    from pkg.deep import x\n    import login",
        "pkg/__init__.py": "",
        "pkg/deep/x.py": "import helper",
        "pkg/layers.yaml": "width: 3",
        "pkg/keep.gen.py": "",
        "helper.py": "this is not Python",
    }
    excluded = {
        ".gitignore": "*.gen.py\nbuild/",
        "pkg/.gitignore": "local.py\n!keep.gen.py",
        "pkg/drop.gen.py": "",
        "pkg/local.py": "",
        "pkg/build/lib.py": "",
        "pkg/rows.csv": "1,2",
        "pkg/labels/a.json": "[]",
        "pkg/big.json": " " * 100_000,
        "pkg/.env": "A=b",
        "pkg/credentials.json": "{}",
        "pkg/settings.toml": 'password = "correct-horse"',
        "login.py": 'API_KEY = "abcdefgh12345678"',
        "unrelated.py": "",
        "torch/notes.py": "",
    }
    code = create_snapshot(["mine.Net"], write_files(tmp_path, included | excluded))
    assert code.read_files() == {name: text.encode() for name, text in included.items()}
    assert code.excluded_files == (
        "login.py",
        "pkg/build/lib.py",
        "pkg/drop.gen.py",
        "pkg/local.py",
    )
    assert code == create_snapshot(["mine.Net"], tmp_path)


def test_repository_gitignore_applies_except_to_working_directory(tmp_path):
    files = {".git/HEAD": "", ".gitignore": "scratch/\nlocal.py"}
    for directory in ("src", "scratch"):
        files |= {f"{directory}/mine.py": "import local", f"{directory}/local.py": ""}
    write_files(tmp_path, files)
    assert [*create_snapshot(["mine.Net"], tmp_path / "src").read_files()] == ["mine.py"]
    assert [*create_snapshot(["mine.Net"], tmp_path / "scratch").read_files()] == ["mine.py"]


def test_snapshot_over_size_limit_raises(tmp_path):
    write_files(tmp_path, {"mine.py": "import table", "table.py": "#" * 11_000_000})
    with pytest.raises(ConfigError, match=r"larger than 10 MB.*table\.py"):
        create_snapshot(["mine.Net"], tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        'pad_token = "<|endoftext|>"',
        'api_key = os.environ["SERVICE_KEY"]',
        "def __init__(self, password: str):",
        "token: int32",
        'url = f"https://{user}:{password}@example.org"',
        "api_key: ${oc.env:KEY1}",
    ],
)
def test_contains_secret_ignores_ordinary_code(line):
    assert not contains_secret(line, is_code=True)


@pytest.mark.parametrize(
    "line",
    [
        'WANDB_TOKEN = "0123456789abcdef0123"',
        'API_KEY   = "correcthorse"',
        '{"username": "me", "key": "0123456789abcdef0123"}',
        "api_key: abcd1234efgh  # production",
        "password: correcthorse\r\n",
        "db = postgresql://me:correcthorse@db/x",
    ],
)
def test_contains_secret_detects_common_forms(line):
    assert contains_secret(line, is_code=False)


def test_settings_are_redacted_by_key_name():
    settings = {"hf_token": "a", "db.password": 1234, "pad_token": "c", "token": "d"}
    assert [*redact_tree(settings).values()] == ["***", "***", "c", "d"]
    assert redact("data.api_key='a b' seed=1") == "data.api_key=*** seed=1"

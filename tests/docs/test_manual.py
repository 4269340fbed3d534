"""Runs the manual's commands, shortened, on generated versions of the files that they name."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import typer.main
from data.writers import encode_image, make_image_files, make_pixels, write_files, write_idx
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli.main import app
from orchestrator.commands.config import resolve_settings
from orchestrator.commands.invocation import Invocation
from orchestrator.console import output
from orchestrator.launchers import factory
from orchestrator.tracking.mlflow.store import TrackingStore

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need a cluster or several workers, or never exit. Other tests run each kind.
UNEXECUTED_PATTERN = re.compile(
    r"^(cluster|submit|jobs|ui|serve)\b|s3://|compute\.workers|executorch|--gpu"
)
SHORTENING_OVERRIDES = {
    r"^(train|sweep)": "train.epochs=1 tracking.pictures=false",
    r"sweep.trials=": "sweep.trials=2",
    r"experiment=mnist": "data.path=mnist data.val_size=10",
    r"finetune|pretrained": "model.pretrained=false model.freeze=false data.image_size=32",
    r"experiment=imagenet": "data.path=imagenet data.image_size=32 model=cnn",
}


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def list_commands():
    lines = (
        line
        for page in PAGES
        for block in find_code_blocks(page, "sh")
        for line in split_command_lines(block)
    )
    matches = (re.match(r"(?:\w+=\S+ )?orchestrator (.*)", line) for line in lines)
    return list(
        dict.fromkeys(shlex.join(shlex.split(match[1], True)) for match in matches if match)
    )


def split_command_lines(block):
    return block.replace("\\\n", "").splitlines()


@pytest.fixture(scope="module")
def run_ids(tmp_path_factory):
    """Change to a directory of sample files, and return the ids of two runs and a sweep."""
    directory = tmp_path_factory.mktemp("manual")
    rows = (f"{20 + n},{('basic', 'pro')[n % 2]},{('no', 'yes')[n > 20]}\n" for n in range(40))
    table = "".join(["Age,Plan,Churn\n", *rows]).encode()
    code = (ROOT / "tests/docs/mine.py").read_text() + find_code_blocks(
        ROOT / "docs/models.md", "python"
    )[0]
    code += find_code_blocks(ROOT / "docs/data.md", "python")[0]
    files = {"churn.csv": table, "customers.csv": table, "mine.py": code.encode()}
    files |= {
        "cat.jpg": encode_image("red", image_format="JPEG"),
        "seven.png": encode_image("black"),
    }
    for subdirectory in ("photos", "new_photos", "more_photos", "imagenet/train", "imagenet/val"):
        files |= make_image_files(f"{subdirectory}/")
    write_files(directory, files)
    for split in ("train", "t10k"):
        write_idx(directory / "mnist", split, make_pixels(60, (28, 28)), np.arange(60) % 10)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(factory, "find_spec", lambda name: None)  # simulates a missing Ray
        patch.setattr(output, "reserve_stdout", lambda: None)
        overrides = ["train.epochs=1", "tracking.pictures=false"]
        yield {
            "photos": orchestrator.train(["data.path=photos", *overrides]).run_id,
            "table": orchestrator.train(
                ["data.path=churn.csv", "data.target=Churn", *overrides]
            ).run_id,
            "sweep": orchestrator.sweep(["optim.lr=0.01,0.001", *overrides]).run_id,
        }


@pytest.mark.parametrize(
    "line", [line for line in list_commands() if not UNEXECUTED_PATTERN.search(line)]
)
def test_local_command_runs(line, run_ids):
    model = run_ids["table" if re.search(r"\.csv|churn", line) else "photos"]
    line = re.sub(r"\b(MODEL|RUN_ID|61366d11)\b", model, line).replace("SWEEP_ID", run_ids["sweep"])
    extra = " ".join(
        overrides for pattern, overrides in SHORTENING_OVERRIDES.items() if re.search(pattern, line)
    )
    result = CliRunner().invoke(app, f"{line} {extra}", catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("line", list(filter(UNEXECUTED_PATTERN.search, list_commands())))
def test_unexecuted_command_has_valid_options_and_settings(line):
    command, arguments = typer.main.get_command(app), shlex.split(line)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    command.make_context("orchestrator", list(arguments))
    assert resolve_settings(
        Invocation.from_overrides(
            [argument for argument in arguments if re.match(r"[\w.]+=", argument)]
        )
    )


@pytest.mark.parametrize(
    ("page", "printed"), [("commands", "finished"), ("predict", "seven.png"), ("registry", "label")]
)
def test_python_examples_run(page, printed, run_ids, monkeypatch, capsys):
    orchestrator.register(run_ids["table"], "churn@champion")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", TrackingStore.from_uri(None).uri)
    for example in find_code_blocks(ROOT / f"docs/{page}.md", "python"):
        exec(example, {})
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]

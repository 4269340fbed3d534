import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from orchestrator.cli.main import app
from orchestrator.tracking.journal import Journal


def get_completions(line):
    result = CliRunner().invoke(app, ["complete", "--", f"orchestrator {line}"])
    assert result.exit_code == 0, result.exception
    return result.stdout.split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tr", ["train"]),
        ("cluster d", ["dashboard", "down"]),
        ("train --j", ["--json"]),
        ("train experiment=tit", ["experiment=titanic"]),
        ("train model.k", []),
        ("train model=cnn model.k", ["model.kernel="]),
        ("cluster up cluster.budg", ["cluster.budget_usd="]),
        ("submit --cluster train ", ["resume", "sweep", "train"]),
        ("train data.path=", []),
        ("train 'open", []),
        ("train model=nonsense x", []),
    ],
)
def test_completions_match_line(line, expected):
    assert get_completions(line) == expected


def test_completions_include_run_ids_and_safe_user_configs(fresh_home, tmp_path):
    assert [Journal.create().key[:8]] == get_completions("predict ") == get_completions("resume ")
    (tmp_path / "optim").mkdir()
    for name in ("gradual", "g$(oops)"):
        (tmp_path / f"optim/{name}.yaml").write_text("lr: 1")
    assert get_completions(f"train --config-dir {tmp_path} optim=g") == ["optim=gradual"]


def test_bash_script_completes_value_after_equals_sign():
    script = """eval "$(orchestrator completion bash)"; COMP_WORDBREAKS=' ='
    COMP_LINE='orchestrator train optim=nes' COMP_POINT=99 _orchestrator orchestrator
    printf '[%s]' "${COMPREPLY[@]}" """
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=os.environ | path) == b"[nesterov ]"

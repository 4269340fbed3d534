"""Composition and validation of the settings of a run."""

import pytest
from hydra import compose, initialize_config_dir, version

from orchestrator.config.catalog import find_options
from orchestrator.config.resolution import compose_run
from orchestrator.errors import ConfigError
from orchestrator.spec.run import RunSpec

OPTIONS = [f"{group}={name}" for group, names in find_options(None).items() for name in names]
OPTIONS = [option for option in OPTIONS if not option.startswith("cluster=")]
OPTIONS.remove("model=own")  # which needs a target


def collect_errors(*overrides, config_dir=None):
    with pytest.raises(ConfigError) as caught:
        compose_run(list(overrides), config_dir)
    return caught.value.messages


def write_config(directory, name, text):
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_text(text)
    return directory


@pytest.mark.parametrize("option", OPTIONS)
def test_built_in_option_round_trips_through_json(option):
    spec = compose_run([option])
    assert RunSpec.model_validate_json(spec.model_dump_json()) == spec


def test_command_line_overrides_experiment_which_overrides_group():
    spec = compose_run(["optim.lr=0.05", "experiment=mnist_mlp"])
    assert (spec.name, spec.optim.name, spec.optim.lr) == ("mnist_mlp", "sgd", 0.05)
    assert (spec.model.hidden, spec.data.batch_size) == ((512, 512), 128)


def test_replacing_model_drops_experiment_model_keys():
    spec = compose_run(["experiment=cats_dogs", "model=mlp"])
    assert spec.model.target.endswith("MLP")
    assert spec.model.hidden == (128,)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("optim.lrr=1", "Did you mean optim.lr?"),
        ("+lrr=3", "lrr is not a setting"),
        ("lr=3", "Did you mean optim.lr?"),
        ("trian.epochs=3", "Did you mean train.epochs?"),
        ("model.hiden=[3]", "Did you mean model.hidden?"),
        ("experiment=mnist_mpl", "Did you mean mnist_mlp?"),
        ("optim=adamm", "Did you mean adam?"),
        ("sweep.sampler=tpee", "Did you mean tpe?"),
        ("optim.lr=fast", "optim.lr=fast: must be a number"),
        ("optim.lr=-1", "greater than 0"),
        ("optim.lr=nan", "finite"),
        ("train.epochs=2.5", "must be an integer"),
        ("train.epochs=true", "must be an integer"),
        ("model.dropout=1", "less than 1"),
        ("train.stop_at_accuracy=97", "less than or equal to 1"),
        ("data.val_size=0", "must be above 0"),
        ("optim.lr=0.1,0.2", "orchestrator sweep"),
        ("train.epochs=2000000000", "less than or equal to 1,000,000,000"),
        ("data.columns=[]", "1 or more items"),
        ("data.val_size=1.5", "an integer number of samples"),
        ("data.class_names=3", "must be a mapping, such as {a:b}"),
        ("optim.qqqqq=1", "Choose from: "),
        ("qqqqq=1", "orchestrator config show"),
        ("optim.lr", "key=value"),
        ("optim.lr=${nowhere}", "nowhere"),
    ],
)
def test_invalid_setting_error_names_key_and_fix(override, expected):
    (message,) = collect_errors(override)
    assert expected in message


def test_errors_are_reported_together():
    messages = collect_errors("optim.lrr=1", "train.epochs=0", "model=mpl", "seed")
    assert len(messages) == 4


@pytest.mark.parametrize("name", ["a b.csv", "données (1).csv", "2024", "a=b.csv", "x [old].csv"])
def test_path_needs_no_quotes_and_becomes_absolute(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert compose_run([f"data.path={name}"]).data.path == str(tmp_path / name)


def test_error_message_masks_password():
    assert "hunter2" not in " ".join(collect_errors("seed='https://me:hunter2@example.org'"))


def test_config_dir_adds_groups_and_experiments(tmp_path):
    write_config(tmp_path, "model/wide.yaml", "defaults: [mlp]\nhidden: [999]\n")
    experiment = "# @package _global_\ndefaults:\n  - override /model: wide\nseed: 7\n"
    write_config(tmp_path, "experiment/mine.yaml", experiment)
    spec = compose_run(["experiment=mine"], tmp_path)
    assert (spec.name, spec.seed, spec.model.hidden) == ("mine", 7, (999,))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("experiment/digits.yaml", "", "name of the built-in experiment=digits"),
        ("config.yaml", "", "name of the built-in config"),
        ("experiment/mine.yml", "", "end in .yaml"),
        ("experiment/mine.yaml", "seed: 1", "# @package _global_"),
        ("experiment/mine.yaml", "# @package _global_\noptim: {lrr: 1}", "Did you mean optim.lr"),
        ("experiment/mine.yaml", "a: [", "Cannot compose"),
    ],
)
def test_ignored_or_invalid_config_file_raises(tmp_path, name, text, expected):
    messages = collect_errors("experiment=mine", config_dir=write_config(tmp_path, name, text))
    assert expected in " ".join(messages)


def test_string_keys_and_numeric_siblings_parse_correctly():
    spec = compose_run(
        ["tracking.wait_seconds=120", "tracking.experiment=2027", "checkpoint.path=/a (1)"]
    )
    assert (spec.tracking.wait_seconds, spec.tracking.experiment) == (120, "2027")
    assert spec.checkpoint.path == "/a (1)"


def test_compose_run_restores_callers_hydra_state(tmp_path):
    (tmp_path / "app.yaml").write_text("width: 3")
    with initialize_config_dir(str(tmp_path), job_name="caller", version_base="1.2"):
        compose_run([])
        config = compose("app", return_hydra_config=True)
        assert (config.width, config.hydra.job.name, str(version.getbase())) == (3, "caller", "1.2")

"""Parsing and validation of search spaces."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.config.overrides import format_dimension, format_override, parse_overrides
from orchestrator.config.resolution import compose_sweep
from orchestrator.errors import ConfigError
from orchestrator.spec.space import ChoiceDimension, IntervalDimension


@pytest.mark.parametrize(
    ("override", "dimension"),
    [
        ("model.dropout=0,0.25", ChoiceDimension((0, 0.25))),
        ("model.dropout=choice(0,0.25)", ChoiceDimension((0, 0.25))),
        ("model.hidden=[8],[8,8]", ChoiceDimension(([8], [8, 8]))),
        ("seed=range(1,4)", ChoiceDimension((1, 2, 3), ordered=True)),
        ("optim=sgd,adam", ChoiceDimension(("sgd", "adam"))),
        ("optim=glob(adam*)", ChoiceDimension(("adam", "adamw"))),
        ("model.dropout=interval(0,0.5)", IntervalDimension(0.0, 0.5, log=False)),
        ("optim.lr=tag(log,interval(1e-3,0.3))", IntervalDimension(1e-3, 0.3, log=True)),
        ("data.batch_size=int(interval(8,64))", IntervalDimension(8, 64, log=False)),
    ],
)
def test_hydra_sweep_syntax_parses_and_round_trips(override, dimension):
    key = override.partition("=")[0]
    assert compose_sweep([override]).search.space == {key: dimension}
    reparsed = compose_sweep([f"{key}={format_dimension(dimension)}"]).search.space[key]
    assert getattr(reparsed, "values", reparsed) == getattr(dimension, "values", dimension)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["seed=1,2,3", "optim=sgd,adam"], ("grid", 6, False)),
        (["seed=1,2,3", "sweep.trials=9"], ("grid", 3, False)),
        (["seed=1,2,3", "sweep.trials=2"], ("tpe", 2, True)),
        (["seed=1,2,3", "sweep.pruner=asha"], ("grid", 3, True)),
        (["optim.lr=interval(0.1,1)", "sweep.sampler=random"], ("random", 20, True)),
        (["sweep.pruner=none"], ("tpe", 20, False)),
    ],
)
def test_auto_sampler_and_pruner_follow_space(overrides, expected):
    search = compose_sweep(overrides).search
    assert (search.sampler, search.trial_count, search.uses_pruning) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model.dropout=0,0.5,1.5"], "model.dropout=1.5"),
        (["optim.lr=interval(0,1)"], "greater than 0"),
        (["optim.lr=tag(log,interval(0,1))"], "must start above 0"),
        (["optim.lr=interval(2,1)"], "lower bound must be less"),
        (["optim.lr=tag(lg,interval(1,2))"], "the only tag is log"),
        (["data.batch_size=interval(8,64)"], "int(interval(8,64))"),
        (["optim.lrr=1,2"], "Did you mean optim.lr?"),
        (["sweep.trials=1,2"], "cannot be swept"),
        (["optim.lr=interval(1,2)", "sweep.sampler=grid"], "cannot enumerate an interval"),
        (["seed=range(0,1000000000)"], "100,000"),
        (["seed=range(0,1000)", "data.split_seed=range(0,1000)"], "1,000,000 combinations"),
    ],
)
def test_invalid_space_raises(overrides, expected):
    with pytest.raises(ConfigError) as caught:
        compose_sweep(overrides)
    assert expected in str(caught.value)


@pytest.mark.parametrize("section", ["sweep:\n space:", "hydra:\n sweeper:\n  params:"])
def test_command_line_overrides_space_in_yaml(tmp_path, section):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        f"# @package _global_\n{section}\n"
        "    optim.lr: tag(log, interval(1e-4, 1e-1))\n"
        "    model.hidden: [[8], [8, 8]]\n"
        "    seed: 1,2\n"
    )
    config = compose_sweep(["experiment=mine", "seed=5"], tmp_path)
    assert config.search.space == {
        "optim.lr": IntervalDimension(1e-4, 0.1, log=True),
        "model.hidden": ChoiceDimension(([8], [8, 8])),
    }
    spec = config.build_trial_spec({"optim.lr": 0.01, "model.hidden": [8, 8]})
    assert (spec.seed, spec.optim.lr, spec.model.hidden) == (5, 0.01, (8, 8))


STRINGS = st.sampled_from(["true", "null", "NaN", "inf", "1e3", "a\\", 'say "hi"']) | st.text(
    "ab1 ,=[]()'\"\\é/-.", max_size=6
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, width=32) | STRINGS,
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=300)
@given(VALUES)
def test_formatted_override_parses_to_same_value(value):
    assert parse_overrides([format_override("key", value)], {}).fixed == {"key": value}


@given(st.text("ab1.=,+~[](){}'\" $@:*", max_size=14))
def test_arbitrary_text_parses_or_yields_one_error(text):
    parsed = parse_overrides([text], {})
    assert len(parsed.fixed) + len(parsed.swept) + len(parsed.errors) == 1


def test_sweeping_secret_raises():
    with pytest.raises(ConfigError, match=r"model\.api_key holds a secret") as caught:
        compose_sweep(["model._target_=mine.Net", "model.api_key=hunter2,hunter3"])
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize("key", ["data.batch_size", "model.hidden", "data.val_size"])
def test_float_interval_for_integer_key_suggests_int_interval(key):
    with pytest.raises(ConfigError) as caught:
        compose_sweep([f"{key}=interval(8,64)"])
    assert caught.value.messages == (f"{key} must be an integer: write int(interval(8,64)).",)


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.dropout=interval(0,2)"],
        ["data.batch_size=8.5,16"],
        ["train.epochs=2.5", "optim.lr=interval(0.1,1)"],
    ],
)
def test_other_errors_do_not_suggest_int_interval(overrides):
    with pytest.raises(ConfigError) as caught:
        compose_sweep(overrides)
    assert "int(interval" not in str(caught.value)

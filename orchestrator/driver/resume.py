"""The preparation of a resume: finding and locking the journal, and restoring the config."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import Timeout

from orchestrator.config.overrides import format_override, parse_overrides
from orchestrator.config.resolution import compose_run, resolve_specs, resolve_sweep_config
from orchestrator.config.settings import dump_settings, find_masked_keys, flatten_settings
from orchestrator.config.unresolved import UnresolvedConfig
from orchestrator.errors import ConfigError, InputError, TrackingError
from orchestrator.formatting import format_ambiguous_id, format_list
from orchestrator.progress import ProgressReporter
from orchestrator.redaction import MASK
from orchestrator.spec.data import PATH_KEYS
from orchestrator.spec.run import RunSpec
from orchestrator.spec.space import Params
from orchestrator.storage.local import ensure_home_subdirectory, get_home_directory
from orchestrator.storage.object_store import open_object_store
from orchestrator.tracking import names
from orchestrator.tracking.history import JournalHistory
from orchestrator.tracking.journal import Journal
from orchestrator.tracking.mlflow.queries import find_run
from orchestrator.tracking.mlflow.store import HOME_STORE_NAME, TrackingStore
from orchestrator.tracking.records import PlanRecord, RunCompletedRecord, TrialsSampledRecord
from orchestrator.tracking.remote_journals import pull_remote_journal
from orchestrator.tracking.replica import JournalReplica

_LOCATION_KEYS = (*(f"data.{key}" for key in PATH_KEYS), "checkpoint.path", "tracking.uri")
_ALWAYS_CHANGEABLE_KEYS = (
    *("compute.workers", "compute.address", "compute.device", "compute.threads"),
    *("compute.retries", "compute.wait_minutes", "tracking.wait_seconds", "data.disk_cache_gb"),
    *("checkpoint.every_seconds", "checkpoint.every_epochs", "checkpoint.keep", *_LOCATION_KEYS),
)
_CHANGEABLE_KEYS = {
    "run": ("train.epochs", *_ALWAYS_CHANGEABLE_KEYS),
    "sweep": (
        *("sweep.trials", "sweep.max_minutes", "sweep.parallel", "sweep.seeds", "sweep.top"),
        *_ALWAYS_CHANGEABLE_KEYS,
    ),
}


def parse_resume_overrides(arguments: list[str]) -> Params:
    """Parse the overrides in `arguments`, and make paths absolute before the directory changes."""
    parsed = parse_overrides(arguments, {})
    errors = [f"{key} has several values, but a resume takes one." for key in parsed.swept]
    if errors := parsed.errors + errors:
        raise ConfigError(*errors)
    overrides = dict(parsed.fixed)
    if keys := [key for key, value in overrides.items() if key in _LOCATION_KEYS and value]:
        spec = compose_run([format_override(key, overrides[key]) for key in keys])
        settings = flatten_settings(spec.model_dump())
        overrides |= {key: settings[key] for key in keys}
    if uri := overrides.get("tracking.uri"):
        overrides["tracking.uri"] = TrackingStore.from_uri(uri).uri
    return overrides


@contextmanager
def lock_journal_for_resume(
    run_id: str, overrides: Params, reporter: ProgressReporter
) -> Iterator[tuple[Journal, JournalHistory]]:
    """Find the journal of `run_id`, update it from its replica, and hold its command lock.

    `checkpoint.path` and `tracking.uri` in `overrides` say where to look. The yielded history
    contains at least one PlanRecord.
    """
    location = overrides.get("checkpoint.path")
    store = TrackingStore.from_uri(overrides.get("tracking.uri"))
    journal = Journal(_find_journal_key(run_id.lower(), location, store))
    ensure_home_subdirectory("journals", journal.key)
    pull_remote_journal(journal, reporter, include_trial_bundles=True)
    try:
        with journal.create_lock("pull"):
            journal.command_lock.acquire()
    except Timeout:
        raise InputError(
            f"Run {run_id} is still running. Wait for it to end, or stop its command."
        ) from None
    try:
        if "checkpoint.path" not in overrides and journal.records_path.exists():
            history = _read_history(journal, run_id)
            location = history.get_state_records(PlanRecord)[-1].checkpoint_path
        if location:
            with reporter.track_task(f"Reading {location}"):
                JournalReplica(journal, location).restore_journal()
        yield journal, _read_history(journal, run_id)
    finally:
        journal.command_lock.release(force=True)


def build_resumed_config(
    history: JournalHistory, run_key: str, overrides: Params
) -> UnresolvedConfig:
    """Return the config of the last plan in `history`, with `overrides` applied.

    Raise ConfigError for an override that a resume does not allow, or for a missing secret.
    """
    plan = history.get_state_records(PlanRecord)[-1]
    saved_config = _restore_saved_config(plan)
    saved_spec = _resolve_base_spec(saved_config, plan)
    _check_override_keys(overrides, saved_config, saved_spec, plan)
    implied_overrides: Params = {}
    if "tracking.uri" not in overrides:
        implied_overrides |= _pin_tracking_store(saved_spec, plan.store_name)
    if "sweep.trials" in overrides:  # `auto` could select differently for another trial count
        search = resolve_sweep_config(saved_config).search
        implied_overrides |= {"sweep.sampler": search.sampler, "sweep.pruner": search.pruner}
    config = saved_config.with_overrides(overrides | implied_overrides)
    _check_epoch_and_trial_counts(_resolve_base_spec(config, plan), overrides, history, run_key)
    return config


def has_remaining_work(
    history: JournalHistory, config: UnresolvedConfig, overrides: Params
) -> bool:
    """Return whether a resume with `config` and `overrides` has anything to train or export."""
    if overrides.keys() - set(_LOCATION_KEYS):
        return True
    # A plan after the completion marker belongs to a submitted job that never started.
    records = [r for r in history.state_records if isinstance(r, PlanRecord | RunCompletedRecord)]
    if not isinstance(records[-1], RunCompletedRecord):
        return True
    plan = history.get_state_records(PlanRecord)[-1]
    store = TrackingStore.from_uri(_resolve_base_spec(config, plan).tracking.uri)
    return store.name != plan.store_name


def _find_journal_key(prefix: str, location: str | None, store: TrackingStore) -> str:
    """Look `prefix` up among the local journals, then at `location`, then in `store`."""
    keys = []
    if re.fullmatch(r"[0-9a-f]{1,32}", prefix):
        keys = [journal.key for journal in Journal.find_by_prefix(prefix)]
        keys = keys or (open_object_store(location).list_directories(prefix) if location else [])
    if len(keys) > 1:
        raise TrackingError(format_ambiguous_id(prefix, keys))
    if keys:
        return keys[0]
    tags = find_run(store, prefix).tags
    if parent_id := tags.get(names.PARENT_TAG):
        # A replicate is nested two levels below its sweep.
        sweep_id = find_run(store, parent_id).tags.get(names.PARENT_TAG, parent_id)
        raise InputError(
            f"Run {prefix} is a trial. Resume its sweep: orchestrator resume {sweep_id[:8]}"
        )
    key = tags.get(names.KEY_TAG, "")
    if names.is_run_key(key) and (
        Journal(key).records_path.exists()
        or (location and open_object_store(location).list_directories(key))
    ):
        return key
    # The tagged path is only suggested, never followed: anyone who can write to the store can
    # set the tag, and a resume executes the code that it finds there.
    tagged_path = tags.get(names.CHECKPOINTS_TAG)
    hint = (
        f"If you trust that location, add checkpoint.path={tagged_path}."
        if tagged_path and tagged_path != location
        else "Resume it on the machine where it ran."
    )
    raise InputError(f"Run {prefix} has no journal in {location or get_home_directory()}. {hint}")


def _read_history(journal: Journal, run_id: str) -> JournalHistory:
    history = JournalHistory(journal)
    if not history.get_state_records(PlanRecord):
        raise InputError(
            f"Run {run_id} exited before its config was saved. Run the original command again."
        )
    return history


def _restore_saved_config(plan: PlanRecord) -> UnresolvedConfig:
    """Load the config of `plan`, and pin every setting that now resolves to another value.

    Interpolations of environment variables and of the time can change between commands.
    """
    config = UnresolvedConfig.from_yaml(plan.config_yaml)
    settings = flatten_settings(dump_settings(_resolve_base_spec(config, plan)))
    settings = json.loads(json.dumps(settings))  # the same round trip as `plan.settings`
    return config.with_overrides(
        {
            key: value
            for key, value in plan.settings.items()
            if repr(settings.get(key, value)) != repr(value) and key not in _LOCATION_KEYS
        }
    )


def _check_override_keys(
    overrides: Params, saved_config: UnresolvedConfig, saved_spec: RunSpec, plan: PlanRecord
) -> None:
    masked_keys = find_masked_keys(saved_spec.model_dump())
    swept_keys = saved_config.overrides.swept
    allowed_keys = [key for key in _CHANGEABLE_KEYS[plan.run_kind] if key not in swept_keys]
    if rejected_keys := [key for key in overrides if key not in (*allowed_keys, *masked_keys)]:
        # A misspelled key raises here, with a more useful message.
        dotted_overrides = {key: value for key, value in overrides.items() if "." in key}
        _resolve_base_spec(saved_config.with_overrides(dotted_overrides), plan)
        raise ConfigError(
            f"A resume cannot change {format_list(rejected_keys)}; start a new {plan.run_kind} "
            f"instead. It can change {format_list(allowed_keys, 20)}."
        )
    if missing_keys := [key for key in masked_keys if key not in (*overrides, "tracking.uri")]:
        raise ConfigError(
            f"{format_list(missing_keys)} held a secret, which was not saved. "
            "Pass it again as an override."
        )


def _pin_tracking_store(saved_spec: RunSpec, store_name: str) -> Params:
    """Return the override, if any, that keeps the run in the store called `store_name`.

    MLFLOW_TRACKING_URI is used only if it names the same store, since it may hold the password.
    """
    saved_uri = saved_spec.tracking.uri
    if TrackingStore.from_uri(saved_uri).name == store_name and MASK not in (saved_uri or ""):
        return {}
    if TrackingStore.from_uri(None).name == store_name:
        return {"tracking.uri": None}
    if MASK in store_name:
        raise ConfigError(
            f"The run is tracked in {store_name}, whose secret was not saved. "
            "Pass tracking.uri again, with the secret."
        )
    if store_name == HOME_STORE_NAME:
        return {"tracking.uri": TrackingStore.from_home_directory().uri}
    return {"tracking.uri": store_name}


def _check_epoch_and_trial_counts(
    spec: RunSpec, overrides: Params, history: JournalHistory, run_key: str
) -> None:
    if "train.epochs" in overrides:
        if spec.train.steps:
            raise ConfigError(
                f"Cannot set train.epochs: the run has train.steps={spec.train.steps}, "
                "which a resume cannot extend."
            )
        epoch_count = history.runs[run_key].epoch_count if run_key in history.runs else 0
        if spec.train.epochs < epoch_count:
            raise ConfigError(
                f"train.epochs={spec.train.epochs} must be at least {epoch_count}, "
                "the number of epochs already trained."
            )
    if "sweep.trials" in overrides:
        records = history.get_state_records(TrialsSampledRecord)
        trial_count = sum(len(record.sampled_params) for record in records if record.stage == 0)
        if (spec.sweep.trials or 0) < trial_count:
            raise ConfigError(
                f"{format_override('sweep.trials', spec.sweep.trials)} must be at least "
                f"{trial_count}, the number of trials already sampled."
            )


def _resolve_base_spec(config: UnresolvedConfig, plan: PlanRecord) -> RunSpec:
    return resolve_specs(plan.run_kind, config)[0]

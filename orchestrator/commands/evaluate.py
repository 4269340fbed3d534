"""The `evaluate` command, and the lookup of a model's labeled data, which `export` also uses."""

import math
from contextlib import chdir, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from orchestrator.commands.invocation import Invocation
from orchestrator.commands.load import LOAD_OVERRIDE_KEYS, check_override_keys, load_model
from orchestrator.config.resolution import compose_run
from orchestrator.data.discovery import detect_layout
from orchestrator.data.files import SplitFiles
from orchestrator.data.manifest import PreparedData, Preprocessing
from orchestrator.data.preparation import prepare_data, select_split_files
from orchestrator.errors import BundleError, ConfigError, DataError, StorageError
from orchestrator.inference.results import Evaluation
from orchestrator.progress import ProgressReporter
from orchestrator.spec.data import DataSpec

if TYPE_CHECKING:
    from orchestrator.inference.model import Model

DATA_OVERRIDE_KEYS = ("data.path", "data.target", "data.max_bad_share")
_DATA_PATH_HINT = "Pass labeled data with data.path=PATH."


@dataclass(frozen=True)
class EvaluationSetup:
    """A loaded model and the settings that locate labeled data for it."""

    model: "Model"
    preprocessing: Preprocessing
    data_spec: DataSpec  # the training data's settings, with the user's overrides applied
    data_path_override: str | None
    trust: bool

    def load_training_data(self, reporter: ProgressReporter) -> PreparedData:
        """Return the data with its training splits. Raise DataError if it is missing or changed."""
        try:
            data = self._prepare_data(reporter)
        except (BundleError, ConfigError, DataError, StorageError) as error:
            raise DataError(
                f"Cannot find the model's test split: {error}\n{_DATA_PATH_HINT}"
            ) from None
        # A new split of changed data could put training samples in the test split.
        if data.manifest.fingerprint != self.model.description.data_fingerprint:
            name = self.data_spec.path or self.data_spec.name
            raise DataError(f"{name} has changed since the model was trained. {_DATA_PATH_HINT}")
        return data

    def warn_if_training_data(self, files: SplitFiles, reporter: ProgressReporter) -> None:
        if _is_training_split(files, self.model.description.data_settings.get("path")):
            reporter.log_info(
                "The model was trained on this data, so the metrics are optimistic. "
                "Omit data.path to use the test split."
            )

    def _prepare_data(self, reporter: ProgressReporter) -> PreparedData:
        if self.data_spec.dataset is None:
            return prepare_data(self.data_spec, reporter)
        from orchestrator.inference.bundle import read_bundle_code

        # A Dataset is code that the bundle names, so it needs the same trust as a network.
        targets = [self.data_spec.dataset.target]
        code = read_bundle_code(self.model.description, self.model.folder, targets, self.trust)
        assert code is not None
        # The Dataset's arguments may be paths relative to the training's working directory.
        with chdir(code.working_directory) if code.working_directory.is_dir() else nullcontext():
            return prepare_data(self.data_spec, reporter, code)


def evaluate_model(
    model: str | Path, invocation: Invocation, reporter: ProgressReporter, trust: bool
) -> Evaluation:
    """Evaluate `model` on the labeled data at `data.path`, or by default on its test split."""
    check_override_keys(invocation, LOAD_OVERRIDE_KEYS + DATA_OVERRIDE_KEYS)
    setup = load_evaluation_setup(model, invocation, reporter, trust)
    if setup.data_path_override is None:
        return _evaluate_test_split(setup, reporter)
    return _evaluate_path(setup, setup.data_path_override, reporter)


def load_evaluation_setup(
    model: str | Path, invocation: Invocation, reporter: ProgressReporter, trust: bool
) -> EvaluationSetup:
    """Load `model`, and apply the data overrides of `invocation` to its stored data settings."""
    requested_spec = compose_run(invocation.overrides).data
    assert isinstance(requested_spec, DataSpec)
    overrides = dict(zip(invocation.override_keys, invocation.overrides, strict=True))
    load_overrides = [override for key, override in overrides.items() if key in LOAD_OVERRIDE_KEYS]
    loaded_model = load_model(model, replace(invocation, overrides=load_overrides), reporter, trust)
    preprocessing = loaded_model.preprocessing
    overridden = requested_spec.model_dump(include={key.removeprefix("data.") for key in overrides})
    # Settings that are newer than the bundle take their defaults from `requested_spec`.
    settings = requested_spec.model_dump() | loaded_model.description.data_settings | overridden
    try:
        data_spec = DataSpec.model_validate(settings)
    except ValidationError:
        raise BundleError(
            f"The bundle in {loaded_model.folder} is corrupt (data_settings is invalid). "
            "Copy it again from its source."
        ) from None
    return EvaluationSetup(loaded_model, preprocessing, data_spec, requested_spec.path, trust)


def _evaluate_test_split(setup: EvaluationSetup, reporter: ProgressReporter) -> Evaluation:
    from orchestrator.data.tiers import open_split

    data = setup.load_training_data(reporter)
    if not data.manifest.get_sample_count("test"):
        raise DataError(f"The model was trained with no test split. {_DATA_PATH_HINT}")
    reporter.log_info(f"Evaluating on the test split of {data.manifest.name}")
    features, labels = open_split(
        data, "test", setup.data_spec, lambda skipped_file: reporter.log_info(str(skipped_file))
    )
    return setup.model.score(features, labels)


def _evaluate_path(setup: EvaluationSetup, path: str, reporter: ProgressReporter) -> Evaluation:
    from orchestrator.data.tiers import read_labeled_data
    from orchestrator.inference.model import create_nonfinite_output_error

    files = select_split_files(path, "test")
    features, labels = read_labeled_data(
        files, setup.data_spec, setup.preprocessing, setup.model.classes, reporter
    )
    setup.warn_if_training_data(files, reporter)
    evaluation = setup.model.score(features, labels)
    if not math.isfinite(evaluation.loss):
        raise create_nonfinite_output_error(path)
    return evaluation


def _is_training_split(files: SplitFiles, training_path: str | None) -> bool:
    if training_path is None:
        return False
    try:
        train_files = detect_layout(training_path).splits.get("train")
    except DataError:  # The training data has been moved or deleted.
        return False
    return train_files is not None and _get_first_path(train_files) == _get_first_path(files)


def _get_first_path(files: SplitFiles) -> Path:
    return (files.root / files.files[0]).resolve()

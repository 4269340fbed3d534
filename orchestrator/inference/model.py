"""The public `Model` class: a loaded bundle that predicts and evaluates."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestrator.data.batch_factory import create_evaluation_batches
from orchestrator.data.batches import Normalizer, choose_evaluation_batch_size
from orchestrator.data.manifest import Preprocessing
from orchestrator.data.tiers import SplitFeatures
from orchestrator.errors import BundleError, DataError
from orchestrator.inference.bundle import read_bundle
from orchestrator.inference.device import choose_device, yield_cores_under_contention
from orchestrator.inference.results import Evaluation, Prediction
from orchestrator.inference.scoring import EvaluationAccumulator, MisclassificationTracker
from orchestrator.models.measure import measure_forward_pass
from orchestrator.progress import ProgressReporter
from orchestrator.usercode.importing import activate_snapshot
from orchestrator.usercode.instantiation import wrap_user_errors

# `activate_snapshot` changes sys.modules, so only one thread at a time may run user code.
_USER_CODE_LOCK = threading.RLock()


class Model:
    """A trained model, loaded from a bundle.

    Attributes:
        folder: The bundle's directory.
        description: The content of bundle.json.
        network: The trained nn.Module, or the user's LightningModule, in eval mode.
        code: The snapshot of the user's code, if the network needs one.
    """

    def __init__(
        self,
        folder: Path,
        device: str = "auto",
        reporter: ProgressReporter | None = None,
        trust: bool = False,
    ) -> None:
        self._device = choose_device(device)
        self.folder = folder
        self.description, network, self.code = read_bundle(folder, trust)
        self.network = network.to(self._device)
        self._reporter = reporter or ProgressReporter()

    @property
    def preprocessing(self) -> Preprocessing:
        if self.description.preprocessing is None:
            raise BundleError(
                "This model was trained on your own loaders, so its bundle has no preprocessing. "
                "In Python, call orchestrator.load(MODEL).network on preprocessed tensors."
            )
        return self.description.preprocessing

    @property
    def classes(self) -> tuple[str, ...]:
        return self.description.classes

    def predict(self, inputs: Any) -> list[Prediction]:
        """Return one prediction per image, row or sample of `inputs`, in order.

        `inputs` is a path (an image, a directory or a table), a Pillow image, a list of either,
        an array or tensor of raw values, a DataFrame, or rows as dicts.
        """
        from orchestrator.inference.inputs import read_inputs

        predictions = []
        for names, features in read_inputs(inputs, self.preprocessing, self._reporter):
            predictions += self.build_predictions(names, self.predict_probabilities(features))
        return predictions

    @torch.inference_mode()
    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        """Return the class probabilities of raw `features` in the training shape and scale."""
        probabilities = np.empty((len(features), len(self.classes)), np.float32)
        batch_size = self._batch_size
        with self._activate_user_code():
            for start in range(0, len(features), batch_size):
                rows = slice(start, start + batch_size)
                # Copy, because the caller's array may be read-only or have negative strides.
                batch = self._normalizer(torch.from_numpy(features[rows].copy()))
                probabilities[rows] = self._compute_logits(batch).softmax(1).cpu().numpy()
        return probabilities

    def build_predictions(
        self, names: Sequence[str], probabilities: np.ndarray
    ) -> list[Prediction]:
        """Pair `names` with the rows of `probabilities`. Raise DataError if a row has a NaN."""
        if (has_nan := np.isnan(probabilities).any(1)).any():
            raise create_nonfinite_output_error(f"input {names[int(has_nan.argmax())]}")
        classes = self.classes
        rows = zip(names, probabilities.argmax(1).tolist(), probabilities.tolist(), strict=True)
        return [
            Prediction(name, classes[class_index], dict(zip(classes, row, strict=True)))
            for name, class_index, row in rows
        ]

    @torch.inference_mode()
    def score(
        self,
        features: SplitFeatures,
        labels: np.ndarray,
        tracker: MisclassificationTracker | None = None,
    ) -> Evaluation:
        """Evaluate on `features`, in the data cache's format, and `labels`, as class indices."""
        accumulator = EvaluationAccumulator(self.classes)
        batches = create_evaluation_batches(
            features, labels, self._normalizer, batch_size=self._batch_size
        )
        with self._activate_user_code(), yield_cores_under_contention():
            for batch, batch_labels in batches:
                logits = self._compute_logits(batch)
                accumulator.add_batch(logits, batch_labels)
                if tracker:
                    tracker.add_batch(batch, logits, batch_labels)
        return accumulator.compute_evaluation()

    @cached_property
    def _normalizer(self) -> Normalizer:
        return Normalizer(self.preprocessing, self._device)

    @cached_property
    def _batch_size(self) -> int:
        shape, activation_count = self.preprocessing.shape, 0
        if self._device.type == "cuda":
            with self._activate_user_code(), wrap_user_errors("The model"):
                samples = torch.zeros(2, *shape, device=self._device)
                activation_count = measure_forward_pass(self.network, samples)[2]
        return choose_evaluation_batch_size(shape, self._device, activation_count)

    @contextmanager
    def _activate_user_code(self) -> Iterator[None]:
        with _USER_CODE_LOCK if self.code else nullcontext(), activate_snapshot(self.code):
            yield

    def _compute_logits(self, batch: torch.Tensor) -> torch.Tensor:
        with wrap_user_errors("The model"):
            logits = self.network(batch)
        if not isinstance(logits, torch.Tensor) or logits.shape != (len(batch), len(self.classes)):
            raise BundleError(
                "This model is not a classifier: its output is not a tensor of shape "
                f"(batch, {len(self.classes)}). In Python, call orchestrator.load(MODEL).network."
            )
        return logits


def create_nonfinite_output_error(source: str) -> DataError:
    """Return the error for a NaN or infinite network output on the inputs named by `source`."""
    return DataError(
        f"The network's output for {source} is not finite. "
        "Check that the input values have the scale of the training data."
    )

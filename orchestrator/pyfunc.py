"""The MLflow pyfunc loader for bundles. MLmodel files store this module's path: do not move it."""

from pathlib import Path
from typing import Any

import pandas as pd

from orchestrator.errors import DataError
from orchestrator.inference.model import Model
from orchestrator.inference.results import get_probability_columns


class _PyfuncModel:
    """Adapts `Model` to MLflow's pyfunc interface."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def get_raw_model(self) -> Model:
        return self._model

    def predict(self, inputs: Any) -> pd.DataFrame:
        """Return the label and the class probabilities for each sample of `inputs`.

        MLflow's signature check admits only tables and arrays, so `inputs` cannot be a path.
        """
        # MLflow drops the columns that are not in the signature.
        if isinstance(inputs, pd.DataFrame) and inputs.columns.empty:
            raise DataError("No input column is in the model's signature. Check the column names.")
        rows = [
            (prediction.label, *prediction.probabilities.values())
            for prediction in self._model.predict(inputs)
        ]
        columns = ["label", *get_probability_columns(self._model.classes)]
        return pd.DataFrame(rows, getattr(inputs, "index", None), columns)


def _load_pyfunc(path: str) -> _PyfuncModel:
    # Loading any MLflow model runs the code that it names, so the caller already trusts it.
    return _PyfuncModel(Model(Path(path), trust=True))

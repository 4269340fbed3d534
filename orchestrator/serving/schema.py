"""The API's response models, and the OpenAPI schema of the routes that parse their own bodies.

Field names are the API's JSON keys. Class docstrings and field descriptions are published.
"""

import math
from datetime import UTC, datetime
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from orchestrator.data.images import ImageDecoder
from orchestrator.data.tables.schema import CategoryColumn, ColumnEncoding, NumberColumn
from orchestrator.inference.model import Model
from orchestrator.serving.digits import DigitNormalizer
from orchestrator.serving.limits import RequestLimits
from orchestrator.serving.request_body import JSON_MEDIA_TYPE, MULTIPART_MEDIA_TYPE

InputKind = Literal["digit", "photo", "table", "numbers"]
OpenApiObject = dict[str, Any]

NOTES_HEADER = "Orchestrator-Notes"
CSV_MEDIA_TYPE = "text/csv"
_SECONDS_PER_DAY = 86_400
_MAX_EXAMPLE_VALUES = 1024
_EXAMPLE_STROKES = [[[20, 20], [80, 20], [45, 110]]]  # the digit 7
_ERROR_DESCRIPTIONS = {
    400: "Malformed upload, or unknown format parameter",
    403: "Invalid Host header, or cross-origin request",
    408: "Timeout while receiving the body",
    413: "The request exceeds a limit listed by GET /model",
    415: "The body is neither JSON nor multipart/form-data",
    422: "The input is invalid, or does not match the model",
}
_FORMAT_PARAMETER = {
    "name": "format",
    "in": "query",
    "description": "The response format. The header Accept: text/csv also selects CSV.",
    "schema": {"type": "string", "enum": ["json", "csv"], "default": "json"},
}


class InputColumn(BaseModel):
    name: str
    kind: Literal["number", "category", "date", "datetime"]
    example: float | str = Field(description="The training mean, or a category's first value.")
    unit: str = ""
    is_percent: bool = Field(False, description='Whether values are percentages: "12%" or 0.12.')
    values: list[str] = Field([], description="The categories that the model encodes.")
    has_others: bool = Field(False, description="Whether training also had rarer categories.")


class ModelInfo(BaseModel):
    """The served model's inputs and outputs, from which the web page is built."""

    name: str
    kind: InputKind
    classes: list[str] = Field(description="Class names, in the order of the network's outputs.")
    shape: list[int] = Field(description="A sample's [channels, height, width] or [features].")
    pixel_max: float | None = Field(description="The value of a white pixel, for image models.")
    target: str | None = Field(description="The column that a table model predicts.")
    columns: list[InputColumn] = Field(description="The columns that a table model requires.")
    limits: RequestLimits

    def build_example_inputs(self) -> list[Any]:
        """Return a valid value for "inputs", with one sample."""
        if self.kind == "table":
            return [{column.name: column.example for column in self.columns}]
        return [np.zeros(self.shape, int).ravel().tolist()]


class PredictionResponse(BaseModel):
    input: str = Field(description="A file name, FILE:ROW counted from 1, or an index from 0.")
    label: str = Field(description="The most probable class.")
    probabilities: dict[str, float] = Field(description="The probability of each class.")


class DigitPredictionResponse(PredictionResponse):
    pixels: list[list[float]] = Field(description="The rows of the normalized input image.")


class ErrorResponse(BaseModel):
    detail: str = Field(description="The cause of the error, and how to fix it.")


def build_model_info(model: Model, name: str, limits: RequestLimits) -> ModelInfo:
    preprocessing, table = model.preprocessing, model.preprocessing.table
    return ModelInfo(
        name=name,
        kind=_get_input_kind(model),
        classes=list(model.classes),
        shape=list(preprocessing.shape),
        pixel_max=preprocessing.pixel_max,
        target=table.target if table else None,
        columns=[_build_input_column(column) for column in table.columns] if table else [],
        limits=limits,
    )


def _get_input_kind(model: Model) -> InputKind:
    if DigitNormalizer.create_for_model(model.preprocessing, model.classes):
        return "digit"
    if ImageDecoder.from_preprocessing(model.preprocessing):
        return "photo"
    return "table" if model.preprocessing.has_columns else "numbers"


def _build_input_column(column: ColumnEncoding) -> InputColumn:
    if isinstance(column, CategoryColumn):
        values = [value for value in column.values if value]
        return InputColumn(
            name=column.name,
            kind="category",
            example=next(iter(values), ""),
            values=values,
            has_others=column.rare_count > 0,
        )
    if isinstance(column, NumberColumn):
        return InputColumn(
            name=column.name,
            kind="number",
            example=float(f"{column.scale.mean:.4g}"),
            unit=column.unit,
            is_percent=column.is_percent,
        )
    mean_time = datetime.fromtimestamp(column.scale.mean * _SECONDS_PER_DAY, UTC)
    if column.has_time:
        return InputColumn(name=column.name, kind="datetime", example=f"{mean_time:%Y-%m-%dT%H:%M}")
    return InputColumn(name=column.name, kind="date", example=f"{mean_time:%Y-%m-%d}")


def build_predict_route_options(info: ModelInfo) -> dict[str, Any]:
    """Return the keyword arguments of `FastAPI.post` that document POST /predict."""
    files = "Tables." if info.kind in ("table", "numbers") else "Images, or tables of pixels."
    json_body: OpenApiObject = {"schema": _make_object("inputs", _build_inputs_schema(info))}
    if info.kind == "table" or math.prod(info.shape) <= _MAX_EXAMPLE_VALUES:
        json_body["example"] = {"inputs": info.build_example_inputs()}
    return _build_route_options(list[PredictionResponse], json_body, files)


def build_digit_route_options() -> dict[str, Any]:
    """Return the keyword arguments of `FastAPI.post` that document POST /digit."""
    point = _make_array({"type": "number"}, minItems=2, maxItems=2)
    description = "Each stroke is a list of points [x, y], in any unit. y increases downward."
    schema = _make_object("strokes", _make_array(_make_array(point), description=description))
    json_body = {"schema": schema, "example": {"strokes": _EXAMPLE_STROKES}}
    return _build_route_options(list[DigitPredictionResponse], json_body, "One digit per image.")


def _build_route_options(
    response_model: object, json_body: OpenApiObject, files_description: str
) -> dict[str, Any]:
    files = _make_array({"type": "string", "format": "binary"}, description=files_description)
    notes_header = {
        "description": "A JSON list of the table reader's warnings, such as a skipped totals row.",
        "schema": {"type": "string"},
    }
    success_response = {
        "description": "One prediction per input, in order",
        "content": {CSV_MEDIA_TYPE: {"schema": {"type": "string"}}},
        "headers": {NOTES_HEADER: notes_header},
    }
    error_responses = {
        status: {"description": description, "model": ErrorResponse}
        for status, description in _ERROR_DESCRIPTIONS.items()
    }
    multipart_body = {"schema": _make_object("files", files)}
    content = {JSON_MEDIA_TYPE: json_body, MULTIPART_MEDIA_TYPE: multipart_body}
    return {
        "response_model": response_model,
        "responses": {200: success_response} | error_responses,
        "openapi_extra": {
            "parameters": [_FORMAT_PARAMETER],
            "requestBody": {"required": True, "content": content},
        },
    }


def _build_inputs_schema(info: ModelInfo) -> OpenApiObject:
    if info.kind == "table":
        cells = {column.name: _build_cell_schema(column) for column in info.columns}
        row = {"type": "object", "properties": cells, "required": list(cells)}
        return _make_array(row, description="Rows. A missing value is null.")
    description = f"Samples of shape {info.shape}, nested or flat"
    if info.pixel_max is not None:
        description += f", or with channels last. Raw pixels, from 0 to {info.pixel_max:g}"
    return _make_array(_make_array({"type": ["number", "array"]}), description=f"{description}.")


def _build_cell_schema(column: InputColumn) -> OpenApiObject:
    if column.kind == "number":
        description = {"description": f"Unit: {column.unit}"} if column.unit else {}
        return {"type": ["number", "null"]} | description
    examples = column.values if column.kind == "category" else [column.example]
    return {"type": ["string", "null"], "examples": examples}


def _make_array(items: OpenApiObject, **keywords: object) -> OpenApiObject:
    return {"type": "array", "items": items, **keywords}


def _make_object(key: str, value: OpenApiObject) -> OpenApiObject:
    return {"type": "object", "properties": {key: value}, "required": [key]}

"""Request handling: decode, predict and serialize, with slow steps moved off the event loop."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.inference.inputs import list_unseen_category_warnings
from orchestrator.inference.model import Model
from orchestrator.inference.results import format_predictions_csv
from orchestrator.serving.batching import DynamicBatcher
from orchestrator.serving.digits import DigitNormalizer
from orchestrator.serving.limits import RequestLimits
from orchestrator.serving.request_body import (
    JSON_MEDIA_TYPE,
    is_multipart,
    parse_json_inputs,
    parse_json_strokes,
    receive_files,
    receive_json_body,
)
from orchestrator.serving.schema import CSV_MEDIA_TYPE, NOTES_HEADER, build_model_info
from orchestrator.serving.uploads import DecodedRequest, UploadDecoder

_MAX_WARNING_COUNT, _MAX_WARNING_LENGTH = 5, 200
_THREADS_PER_EXECUTOR = 4
# Up to these sizes, parsing and serialization take about 1 ms, so they run on the event loop.
_MAX_INLINE_JSON_BYTES, _MAX_INLINE_PROBABILITIES = 32_000, 2_000
_BYTES_PER_JSON_KEY = 1000  # A table cell takes as long to parse as this many bytes of numbers.


class PredictionService:
    """Handles the prediction routes for one model. Construct it on the event loop's thread."""

    def __init__(self, model: Model, name: str, limits: RequestLimits) -> None:
        self._model = model
        self._limits = limits.adapt_to_model(model.preprocessing.shape, len(model.classes))
        self.model_info = build_model_info(model, name, self._limits)
        self.digit_normalizer = DigitNormalizer.create_for_model(model.preprocessing, model.classes)
        self._batcher = DynamicBatcher(model)
        self._upload_decoder = UploadDecoder(model.preprocessing, self._limits)
        # Separate executors, so that queued uploads do not delay JSON requests.
        self._upload_executor = ThreadPoolExecutor(_THREADS_PER_EXECUTOR, "uploads")
        self._json_executor = ThreadPoolExecutor(_THREADS_PER_EXECUTOR, "json")
        if self.model_info.kind == "table":  # Import the table libraries before the first request.
            self._upload_decoder.table_workers.prestart_worker()
            self._decode_inputs(to_json({"inputs": self.model_info.build_example_inputs()}))

    async def handle_request(
        self, request: Request, normalizer: DigitNormalizer | None = None
    ) -> Response:
        """Respond to POST /predict, or with a `normalizer` to POST /digit."""
        is_csv = _is_csv_requested(request)
        decoded = await self._decode_request(request, normalizer)
        probabilities = await self._batcher.predict_probabilities(decoded.features)
        render = partial(self._render_response, decoded, probabilities, is_csv, bool(normalizer))
        response = await self._run_step(render, probabilities.size <= _MAX_INLINE_PROBABILITIES)
        if warnings := decoded.warnings[:_MAX_WARNING_COUNT]:
            truncated_warnings = [warning[-_MAX_WARNING_LENGTH:] for warning in warnings]
            response.headers[NOTES_HEADER] = json.dumps(truncated_warnings)
        return response

    def close(self) -> None:
        for executor in (self._upload_executor, self._json_executor):
            executor.shutdown(wait=False, cancel_futures=True)
        self._upload_decoder.close()
        self._batcher.close()

    async def _decode_request(
        self, request: Request, normalizer: DigitNormalizer | None
    ) -> DecodedRequest:
        if is_multipart(request):
            async with receive_files(request, self._limits) as files:
                future = self._upload_executor.submit(
                    self._upload_decoder.decode_files, files, normalizer
                )
                return await asyncio.wrap_future(future)
        body = await receive_json_body(request, self._limits)
        is_inline = len(body) + _BYTES_PER_JSON_KEY * body.count(b":") <= _MAX_INLINE_JSON_BYTES
        decode = partial(self._decode_strokes, normalizer) if normalizer else self._decode_inputs
        return await self._run_step(partial(decode, body), is_inline)

    async def _run_step[Result](self, step: Callable[[], Result], is_inline: bool) -> Result:
        """Call `step` on the event loop if `is_inline`, and otherwise on a thread."""
        return step() if is_inline else await asyncio.wrap_future(self._json_executor.submit(step))

    def _decode_inputs(self, body: bytes) -> DecodedRequest:
        preprocessing = self._model.preprocessing
        names, features = parse_json_inputs(body, preprocessing, self._limits)
        warnings = list_unseen_category_warnings(features, preprocessing)
        return DecodedRequest(names, features, warnings)

    def _decode_strokes(self, normalizer: DigitNormalizer, body: bytes) -> DecodedRequest:
        pixels = normalizer.normalize_strokes(parse_json_strokes(body, self._limits))
        return DecodedRequest(["0"], self._model.preprocessing.scale_uint8_images(pixels[None]))

    def _render_response(
        self, decoded: DecodedRequest, probabilities: np.ndarray, is_csv: bool, with_pixels: bool
    ) -> Response:
        predictions = self._model.build_predictions(decoded.names, probabilities)
        if is_csv:
            text = format_predictions_csv(predictions, self._model.classes)
            headers = {"Content-Disposition": 'attachment; filename="predictions.csv"'}
            return Response(text, headers=headers, media_type=CSV_MEDIA_TYPE)
        content: object = predictions
        if with_pixels:
            pairs = zip(predictions, decoded.features[:, 0].tolist(), strict=True)
            content = [vars(prediction) | {"pixels": pixels} for prediction, pixels in pairs]
        return Response(to_json(content), media_type=JSON_MEDIA_TYPE)


def _is_csv_requested(request: Request) -> bool:
    format = request.query_params.get("format") if request.scope["query_string"] else None
    if format is None:
        return request.headers.get("accept", "").startswith(CSV_MEDIA_TYPE)
    if format not in ("json", "csv"):
        raise HTTPException(400, f"Unknown format={format}. Use format=json or format=csv.")
    return format == "csv"

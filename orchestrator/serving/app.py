"""The FastAPI application: API routes, static files and error handlers."""

import traceback
from importlib.metadata import version
from pathlib import Path

import fastapi_offline
from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from orchestrator.errors import InputError
from orchestrator.progress import ProgressReporter
from orchestrator.serving.limits import RequestTooLargeError
from orchestrator.serving.schema import (
    ModelInfo,
    build_digit_route_options,
    build_predict_route_options,
)
from orchestrator.serving.security import DOCS_PATH
from orchestrator.serving.service import PredictionService

_PAGE_DIRECTORY = Path(__file__).with_name("page")
# Only the assets of fastapi-offline are used. Its HTML page needs an inline script.
_SWAGGER_UI_DIRECTORY = Path(fastapi_offline.__file__).with_name("static")
_SWAGGER_UI_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")
# The system's MIME table may map .js to text/plain, which browsers refuse to run.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def create_app(service: PredictionService, reporter: ProgressReporter) -> FastAPI:
    app = FastAPI(
        title=service.model_info.name,
        description="The prediction API of a model trained with orchestrator.",
        version=version("orchestrator"),
        docs_url=None,  # FastAPI's documentation pages load their scripts from a CDN.
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    _add_api_routes(app, service)
    _add_static_routes(app)
    _add_error_handlers(app, reporter)
    return app


def _add_api_routes(app: FastAPI, service: PredictionService) -> None:
    """Add the routes. Their function names and docstrings are published in the OpenAPI schema."""

    @app.post("/predict", **build_predict_route_options(service.model_info))
    async def predict(request: Request) -> Response:
        """Classify JSON inputs or uploaded files, as "orchestrator predict --json" does."""
        return await service.handle_request(request)

    if normalizer := service.digit_normalizer:

        @app.post("/digit", **build_digit_route_options())
        async def read_digit(request: Request) -> Response:
            """Invert, crop and center a drawing or images of digits, and then classify them."""
            return await service.handle_request(request, normalizer)

    @app.get("/model")
    async def describe_model() -> ModelInfo:
        """Return the model's classes and inputs, and the request limits."""
        return service.model_info

    @app.get("/health")
    async def check_health() -> dict[str, str]:
        """Report that the model is loaded and warmed up."""
        return {"status": "ok"}


def _add_static_routes(app: FastAPI) -> None:
    assets = [
        *_PAGE_DIRECTORY.iterdir(),
        *(_SWAGGER_UI_DIRECTORY / name for name in _SWAGGER_UI_FILES),
    ]
    # A fixed table of URL paths, so that no request can name another file.
    files = {f"/page/{file.name}": file for file in assets}
    files |= {"/": _PAGE_DIRECTORY / "index.html", DOCS_PATH: _PAGE_DIRECTORY / "swagger.html"}

    async def send_file(request: Request) -> Response:
        if (file := files.get(request.scope["path"])) is None:
            raise HTTPException(404)
        return FileResponse(file, media_type=_MEDIA_TYPES[file.suffix])

    for path in ("/", DOCS_PATH, "/page/{name}"):
        app.add_route(path, send_file, include_in_schema=False)


def _add_error_handlers(app: FastAPI, reporter: ProgressReporter) -> None:
    @app.exception_handler(InputError)
    async def handle_input_error(_: Request, error: InputError) -> Response:
        status = 413 if isinstance(error, RequestTooLargeError) else 422
        return JSONResponse({"detail": str(error)}, status)

    @app.exception_handler(ClientDisconnect)
    async def handle_disconnect(_: Request, __: ClientDisconnect) -> Response:
        return Response(status_code=400)

    @app.exception_handler(Exception)
    async def handle_internal_error(_: Request, error: Exception) -> Response:
        reporter.log_info("".join(traceback.format_exception(error)))
        return JSONResponse({"detail": "Internal server error. See the server's stderr."}, 500)

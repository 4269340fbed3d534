"""The `evaluate`, `predict`, `register`, `export` and `serve` commands."""

import sys
from typing import Annotated

import typer

from orchestrator.cli.options import JsonOption, ModelArgument, OverridesArgument, TrustOption
from orchestrator.commands.invocation import Invocation
from orchestrator.errors import InputError

app = typer.Typer()


@app.command()
def evaluate(
    model: ModelArgument,
    overrides: OverridesArgument = None,
    trust: TrustOption = False,
    json: JsonOption = False,
) -> None:
    """Evaluate a model on its test split, or on data.path."""
    from orchestrator.commands.evaluate import evaluate_model
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.console.model_views import render_evaluation
    from orchestrator.console.output import print_json, print_output

    with ProgressDisplay() as display:
        evaluation = evaluate_model(model, Invocation.from_overrides(overrides), display, trust)
    if json:
        print_json(evaluation.to_json())
    else:
        print_output(*render_evaluation(evaluation))


@app.command()
def predict(
    model: ModelArgument,
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="Images, image directories or tables.")
    ],
    trust: TrustOption = False,
    csv: Annotated[
        bool, typer.Option("--csv", help="Print all class probabilities as CSV.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Predict the class of each image or table row."""
    from orchestrator.commands.load import load_model
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.console.model_views import format_predictions
    from orchestrator.console.output import print_json, sanitize_text
    from orchestrator.inference.results import format_predictions_csv

    overrides = [
        word for word in inputs if word.startswith(("tracking.", "compute.")) and "=" in word
    ]
    paths = [word for word in inputs if word not in overrides]
    if not paths:
        raise InputError("INPUT is missing. Pass images, image directories or a table.")
    if csv and json:
        raise InputError("Choose --csv or --json, not both.")
    with ProgressDisplay() as display:
        loaded_model = load_model(model, Invocation.from_overrides(overrides), display, trust)
        predictions = loaded_model.predict(paths)
    if json:
        print_json([vars(prediction) for prediction in predictions])
    elif csv:
        csv_text = format_predictions_csv(predictions, loaded_model.classes)
        sys.stdout.write(sanitize_text(csv_text.replace("\r\n", "\n")))
    else:
        sys.stdout.write(sanitize_text(format_predictions(predictions)))


@app.command()
def register(
    model: ModelArgument,
    name: Annotated[
        str, typer.Argument(metavar="NAME[@ALIAS]", help="The registered name, and an alias.")
    ],
    overrides: OverridesArgument = None,
    json: JsonOption = False,
) -> None:
    """Add a model to MLflow's model registry.

    Example: orchestrator register 61366d11 churn@champion
    """
    from orchestrator.commands.register import register_bundle
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.console.output import print_json, print_output

    with ProgressDisplay() as display:
        registered = register_bundle(model, name, Invocation.from_overrides(overrides), display)
    if json:
        print_json(vars(registered) | {"uri": registered.uri})
    else:
        print_output(
            f"{registered.uri} is version {registered.version} of {registered.name}.",
            f"To use it with MLflow's tools, set MLFLOW_TRACKING_URI={registered.store}",
        )


@app.command()
def export(
    model: ModelArgument,
    overrides: OverridesArgument = None,
    format: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="onnx|executorch",
            help="The file format. Default: from FILE's extension, or else onnx.",
        ),
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(
            "--out", metavar="FILE", help="The output path. Default: model.onnx or model.pte."
        ),
    ] = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantize to int8, and report the change in accuracy.")
    ] = False,
    trust: TrustOption = False,
    json: JsonOption = False,
) -> None:
    """Export a model to a verified ONNX or ExecuTorch file."""
    from orchestrator.commands.export import export_model
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.console.model_views import render_export
    from orchestrator.console.output import print_json, print_output

    invocation = Invocation.from_overrides(overrides)
    with ProgressDisplay() as display:
        result = export_model(
            model, invocation, display, format=format, out=out, int8=int8, trust=trust
        )
    if json:
        print_json(result.to_json())
    else:
        print_output(*render_export(result))


@app.command()
def serve(
    model: ModelArgument,
    overrides: OverridesArgument = None,
    host: Annotated[
        str, typer.Option(help="The address to bind. 0.0.0.0 accepts remote connections.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, help="Default: 8000 or the next free port. 0 selects any free port."
        ),
    ] = None,
    trust: TrustOption = False,
    json: JsonOption = False,
) -> None:
    """Serve a web page and a JSON API for a model."""
    from orchestrator.commands.serve import serve_until_signaled, start_server
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.console.output import print_json

    invocation = Invocation.from_overrides(overrides)
    with ProgressDisplay() as display:
        server = start_server(model, invocation, host, port, display, trust)

    def print_url(url: str) -> None:
        if json:
            print_json({"url": url})
        display.log_info(f"Serving at {url}, with API docs at {url}/docs. Press Ctrl-C to stop.")

    serve_until_signaled(server, print_url)

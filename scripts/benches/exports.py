"""Measures the size, latency and accuracy of exported models, and the export time."""

from pathlib import Path

from measurement import ORCHESTRATOR, measure_command, print_header, print_row

_MOBILENET = "experiment=cats_dogs_finetune model=mobilenet_v2 train.epochs=1 data.train_limit=2000"
_MODELS = {
    "`titanic`": ("experiment=titanic", "titanic"),
    "`mnist_mlp`": ("experiment=mnist_mlp", "mnist"),
    "`mnist_cnn`": ("experiment=mnist_cnn train.epochs=1", "mnist"),
    "MobileNetV2": (_MOBILENET, "cats_dogs"),
}


def measure_formats(titanic: Path, mnist: Path, cats_dogs: Path, scratch: Path) -> None:
    paths = {"titanic": titanic, "mnist": mnist, "cats_dogs": cats_dogs}

    def run_command(*arguments: object):
        return measure_command([*ORCHESTRATOR, *arguments, "--json"], home=scratch)

    print_header(
        "Model", "Format", "Max. difference", "Size, kB", "Latency, ms", "Accuracy, %", "Export"
    )
    for name, (overrides, data) in _MODELS.items():
        bundle = run_command("train", *overrides.split(), f"data.path={paths[data]}").result[
            "model"
        ]
        for export_format in ("onnx", "executorch"):
            float32, quantized = (
                run_command("export", bundle, "--format", export_format, *options)
                for options in ([], ["--int8"])
            )
            reports = quantized.result["int8"]["float32"], quantized.result
            print_row(
                name,
                export_format,
                f"{reports[0]['max_difference']:.0e}",
                " → ".join(f"{report['size_bytes'] / 1000:,.0f}" for report in reports),
                " → ".join(f"{report['latency_ms']:.3f}" for report in reports),
                " → ".join(f"{report['accuracy'] * 100:.2f}" for report in reports),
                f"{float32.seconds:.0f} → {quantized.seconds:.0f} s, "
                f"{max(float32.peak_bytes, quantized.peak_bytes) / 1e9:.1f} GB",
            )

"""Times command startup, plot rendering and prediction."""

from pathlib import Path

from measurement import ORCHESTRATOR, get_median_seconds, measure_command, print_header, print_row

from benches.rows import ROWS


def measure_startup() -> None:
    print_header("Command", "Time")
    for arguments, status in (("--help", 0), ("train optim.lrr=1", 2)):
        runs = [measure_command([*ORCHESTRATOR, *arguments.split()], status) for _ in range(5)]
        print_row(f"`orchestrator {arguments}`", f"{get_median_seconds(runs):.2f} s")


def measure_plot_overhead(titanic: Path, mnist: Path, scratch: Path) -> None:
    print_header("Work", "With plots", "Without")
    workloads = {
        "`mnist_mlp`": ["train", "experiment=mnist_mlp", f"data.path={mnist}"],
        ROWS[0].work: ["sweep", *ROWS[0].overrides.split(), f"data.path={titanic}"],
    }
    for work, command in workloads.items():
        settings = "tracking.pictures=true", "tracking.pictures=false"
        rounds = [
            [measure_command([*ORCHESTRATOR, *command, setting]) for setting in settings]
            for _ in range(5)
        ]
        print_row(
            work, *(f"{get_median_seconds(runs):.1f} s" for runs in zip(*rounds, strict=True))
        )


def measure_prediction(cats_dogs: Path, scratch: Path) -> None:
    print_header("`predict` of one photo", "By directory", "By run id", "By `models:/`")
    photo = next(cats_dogs.rglob("*.jpg"))
    for model in ("cnn", "mobilenet_v2"):
        settings = (
            f"data.path={cats_dogs}",
            f"model={model}",
            "train.epochs=1",
            "data.train_limit=256",
        )
        run = measure_command(
            [*ORCHESTRATOR, "train", *settings, "optim.lr=1e-5", "--json"], home=scratch
        ).result
        measure_command([*ORCHESTRATOR, "register", run["run_id"], f"{model}@best"], home=scratch)
        times = [
            [
                measure_command([*ORCHESTRATOR, "predict", name, photo], home=scratch)
                for _ in range(5)
            ]
            for name in (run["model"], run["run_id"], f"models:/{model}@best")
        ]
        print_row(f"`{model}`", *(f"{get_median_seconds(runs):.1f} s" for runs in times))

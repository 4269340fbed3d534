"""Times uploads and the cluster and job commands against the AWS emulator."""

import time
from itertools import pairwise
from pathlib import Path

from measurement import ORCHESTRATOR, measure_command, print_header, print_row

from orchestrator.config.resolution import compose_run
from orchestrator.patching import patch_environment
from orchestrator.progress import ProgressReporter

_LATENCY_SECONDS = 0.03  # added to each request
_SWEEP = [
    "sweep",
    "train.epochs=2",
    "optim.lr=tag(log,interval(1e-4,1e-1))",
    "sweep.sampler=random",
]


def measure_uploads(cats_dogs: Path, cifar10: Path, scratch: Path) -> None:
    from boto3.s3.transfer import TransferConfig, create_transfer_manager
    from testbed.aws.server import AwsEmulator

    from orchestrator.data.sources import find_local_sources
    from orchestrator.remote.uploads import fetch_upload, upload_source

    print_header(
        "Images", "Upload", "Repeated", "Fetch on the head", "One object per file", "Speed-up"
    )
    reporter, variables = (
        ProgressReporter(),
        {"AWS_ACCESS_KEY_ID": "testing", "ORCHESTRATOR_HOME": str(scratch)},
    )
    with AwsEmulator() as aws, patch_environment(aws.environ | variables):
        s3 = aws.create_client("s3")
        s3.create_bucket(Bucket="bench")
        aws.faults.append(lambda call: time.sleep(_LATENCY_SECONDS))
        for directory in (cats_dogs, cifar10):
            spec = compose_run(["data=image_folder", f"data.path={directory}"]).data
            timestamps = [time.perf_counter()]
            for _ in range(2):
                (source,) = find_local_sources(spec, reporter).values()
                location = upload_source(source, "s3://bench/ours", reporter)
                timestamps.append(time.perf_counter())
            fetch_upload(location, reporter)
            timestamps.append(time.perf_counter())
            with create_transfer_manager(
                s3, TransferConfig()
            ) as peer:  # the settings of `aws s3 sync`
                for name in source.files:
                    peer.upload(source.get_path(name), "bench", f"peer/{name}")
            timestamps.append(time.perf_counter())
            durations = [after - before for before, after in pairwise(timestamps)]
            speedup = f"{durations[3] / durations[0]:.0f}x"
            print_row(
                f"{len(source.files):,}", *(f"{seconds:.1f} s" for seconds in durations), speedup
            )


def measure_commands(scratch: Path) -> None:
    from testbed.aws.instances import EMULATOR_OVERRIDES, start_emulated_cloud

    print_header("Command", "Time")
    with start_emulated_cloud([scratch]) as cloud, patch_environment(cloud.aws.environ):
        cloud.aws.faults.append(lambda call: time.sleep(_LATENCY_SECONDS))

        def time_command(label: str, *arguments: str, home: str = "home") -> object:
            run = measure_command([*ORCHESTRATOR, *arguments, "--json"], home=scratch / home)
            print_row(label, f"{run.seconds:.1f} s")
            return run.result

        time_command("`cluster plan`", "cluster", "plan")
        overrides = [*EMULATOR_OVERRIDES, "cluster.max_workers=2"]
        cluster_status = time_command(
            "`cluster up`, with no packages to install", "cluster", "up", "-y", *overrides
        )
        time_command("`cluster status`", "cluster", "status")
        submit = ["submit", "--cluster", "default"]
        for trials, state in ((128, "no worker yet"), (128, "workers up"), (1280, "workers up")):
            label = f"`submit` of {trials:,} trials, to the leaderboard; {state}"
            time_command(label, *submit, *_SWEEP, f"sweep.trials={trials}")
        location = f"checkpoint.path={cluster_status['results']}"
        time_command("`sync` of those 1,536 trials, on a new machine", "sync", location, home="new")
        time_command("`submit --no-wait`", *submit, "--no-wait", "train", "train.epochs=10000")
        time_command("`jobs list`, with one running", "jobs", "list")
        time_command("`runs`, with one running", "runs")
        time_command("`cluster down`, with a job to checkpoint", "cluster", "down")

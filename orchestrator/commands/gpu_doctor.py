"""`doctor --gpu`: trains with and without each fast path, and compares the losses and speeds."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orchestrator.config.resolution import compose_run
from orchestrator.data.manifest import Manifest, PreparedData, Preprocessing, get_array_paths
from orchestrator.errors import OrchestratorError
from orchestrator.protocol import (
    EventBatch,
    StepChangedEvent,
    StopReason,
    TrainingJob,
    TrainingStartedEvent,
    ValidationEvent,
)
from orchestrator.spec.data import Split

SAMPLE_COUNTS: dict[Split, int] = {"train": 12_800, "val": 1000}
_SHAPE, _CLASS_COUNT = (1, 28, 28), 10
# The last epoch is timed; the graphs have been recorded and checked by then.
_SHARED_OVERRIDES = "data.batch_size=128 train.epochs=4 optim=sgd optim.lr=0.003 checkpoint.keep=0"
_BASELINE_OVERRIDES = "compute.precision=32 compute.cuda_graphs=false compute.compile=false"
_MLP, _CNN = "model.hidden=[512,512] model.dropout=0.1", "model=cnn"
_LOSS_TOLERANCE = 0.05  # of the baseline's decrease in loss


@dataclass(frozen=True)
class FastPath:
    """The overrides that select a network and enable one fast path."""

    model: str
    overrides: str
    step: str  # the expected substring of the `run.step` tag
    pack_size: int = 1


FAST_PATHS = {
    "graph": FastPath(_MLP, "compute.cuda_graphs=auto", "cuda_graph"),
    "tf32": FastPath(_MLP, "compute.cuda_graphs=auto compute.precision=auto", "cuda_graph"),
    "mixed": FastPath(_CNN, "compute.cuda_graphs=auto compute.precision=auto", "cuda_graph"),
    "stack": FastPath(_MLP, "compute.cuda_graphs=auto", "stacked+cuda_graph", pack_size=16),
    "streams": FastPath(_CNN, "compute.cuda_graphs=auto", "concurrent+cuda_graph", pack_size=8),
    "compile": FastPath(_MLP, "compute.cuda_graphs=auto compute.compile=true", "compiled"),
}


@dataclass
class _Measurement:
    """The values that the first member of a pack has reported."""

    precision: str = ""
    step: str = ""
    fallbacks: tuple[str, ...] = ()
    train_loss: float = 0
    samples_per_second: float = 0

    def handle_events(self, events: EventBatch) -> dict[int, StopReason]:
        match events.get(0):
            case TrainingStartedEvent(precision=precision, step=step):
                self.precision, self.step = precision, step
            case StepChangedEvent(step, fallbacks):
                self.step, self.fallbacks = step, fallbacks
            case ValidationEvent(metrics=metrics, rates=rates):
                self.train_loss = metrics["train_loss"]
                self.samples_per_second = rates["samples_per_second"]
        return {}


class FastPathComparer:
    """Compares fast paths with eager fp32 training on `data`."""

    def __init__(self, data: PreparedData, device: str) -> None:
        self._data, self._device = data, device
        self._baselines: dict[str, _Measurement] = {}

    def compare(self, path: FastPath) -> str:
        """Describe the accuracy and speed of `path`. Raise OrchestratorError if it fails."""
        if path.model not in self._baselines:
            self._baselines[path.model] = self._train(path.model, 1)
        baseline = self._baselines[path.model]
        fast = self._train(f"{path.model} {path.overrides}", path.pack_size)
        if fast.fallbacks or path.step not in fast.step:
            mismatch = f"run.step is {fast.step}; expected {path.step}."
            raise OrchestratorError(" ".join(fast.fallbacks) or mismatch)
        decrease = math.log(_CLASS_COUNT) - baseline.train_loss
        difference = abs((fast.train_loss - baseline.train_loss) / decrease)
        agreement = f"train_loss within {difference:.2%}" if difference else "identical train_loss"
        if not difference <= _LOSS_TOLERANCE:
            raise OrchestratorError(
                f"train_loss is {fast.train_loss:.4f}; expected {baseline.train_loss:.4f}."
            )
        speed = fast.samples_per_second * path.pack_size
        return (
            f"{fast.step}, precision {fast.precision}, pack of {path.pack_size}: {agreement}; "
            f"{speed:,.0f} samples/s, {speed / baseline.samples_per_second:.1f}x eager fp32"
        )

    def _train(self, overrides: str, pack_size: int) -> _Measurement:
        from orchestrator.training.fit import fit

        shared_overrides = f"{_SHARED_OVERRIDES} {_BASELINE_OVERRIDES} {overrides}".split()
        shared_overrides.append(f"compute.device={self._device}")
        # The members have different learning rates, and the first has the baseline's.
        specs = [
            compose_run([*shared_overrides, f"optim.lr={0.003 / (1 + row)}"])
            for row in range(pack_size)
        ]
        pack = tuple(
            TrainingJob(spec, self._data, number=number) for number, spec in enumerate(specs)
        )
        measurement = _Measurement()
        result = fit(pack, measurement.handle_events)[0]
        if result.status == "interrupted":
            raise KeyboardInterrupt
        if result.status != "finished":
            raise OrchestratorError(f"Training {result.status}: {result.reason}")
        return measurement


@contextmanager
def generate_data() -> Iterator[PreparedData]:
    """Yield noisy images of MNIST's shape, in which each class has a faint pattern."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 64, (_CLASS_COUNT, *_SHAPE), np.uint8)
    preprocessing = Preprocessing(
        shape=_SHAPE, mean=(128,), std=(64,), pixel_max=255, resize="stretch", table=None
    )
    manifest = Manifest(
        name="generated",
        fingerprint="generated",
        classes=tuple(map(str, range(_CLASS_COUNT))),
        class_counts={
            split: (count // _CLASS_COUNT,) * _CLASS_COUNT for split, count in SAMPLE_COUNTS.items()
        },
        preprocessing=preprocessing,
        skipped=(),
        notes=(),
        streamed_from={},
    )
    with tempfile.TemporaryDirectory() as directory:
        for split, count in SAMPLE_COUNTS.items():
            labels = np.arange(count) % _CLASS_COUNT
            images = rng.integers(0, 192, (count, *_SHAPE), np.uint8) + patterns[labels]
            paths = get_array_paths(Path(directory), split)
            for path, array in zip(paths, (images, labels), strict=True):
                np.save(path, array)
        yield PreparedData(Path(directory), manifest)


def check_jpeg_decoder() -> str:
    """Return the result of nvJPEG's check. Raise OrchestratorError if it fails."""
    import torch

    from orchestrator.data.streamed.gpu_decoder import check_gpu_decoder

    if error := check_gpu_decoder(3, torch.device("cuda")):
        raise OrchestratorError(f"JPEG files will be decoded on the CPU: {error}")
    return "nvJPEG agrees with the CPU decoder"

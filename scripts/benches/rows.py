"""The workloads that are timed against the peers. Nothing was tuned on a row that ends in b."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Target:
    quantity: str  # a key of a side's measurement
    value: float  # the speed-up over `peer`, or else a bound on the quantity
    peer: str | None = None  # stock, expert, or cpu for orchestrator with compute.device=cpu

    @property
    def is_rate(self) -> bool:
        return self.quantity.endswith("_per_second")


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    data: str  # a key of the paths that scripts/bench is given
    overrides: str
    stock: float | None = None  # the speed-up that is the target; None where it is not run
    expert: float | None = None
    per_epoch: tuple[str, ...] = ()  # the peers that are compared by epoch, not by command
    other_targets: tuple[Target, ...] = ()
    note: str = ""
    # The limits on each peer's work in scripts/gpu-check.
    quick_epochs: dict[str, int] = field(default_factory=dict)
    quick_trials: dict[str, int] = field(default_factory=dict)

    @property
    def is_sweep(self) -> bool:
        return "sweep." in self.overrides

    @property
    def needs_gpu(self) -> bool:
        return self.name.startswith("G")

    @property
    def targets(self) -> list[Target]:
        speedups = [
            Target("seconds_per_epoch" if peer in self.per_epoch else "seconds", value, peer)
            for peer, value in (("stock", self.stock), ("expert", self.expert))
            if value
        ]
        return [*speedups, *self.other_targets]


def _format_lr_space(low: float, high: float) -> str:
    return f"optim.lr=tag(log,interval({low},{high}))"


def _format_random_search(trial_count: int, low: float, high: float) -> str:
    space = _format_lr_space(low, high)
    return f"{space} sweep.trials={trial_count} sweep.sampler=random sweep.pruner=none"


def _format_search_until(accuracy: float, low: float, high: float) -> str:
    return f"{_format_lr_space(low, high)} sweep.trials=64 sweep.stop_at={accuracy}"


_TITANIC = "experiment=titanic train.epochs=50 train.monitor=val_acc"
_TITANIC_512 = f"{_TITANIC} {_format_random_search(512, 1e-4, 0.1)}"
_AS_FAST_AS_CPU = (Target("seconds", 1, "cpu"),)
_BREAST_CANCER = (
    "data=table data.target=target data.val_size=0.2 data.batch_size=64 model.hidden=[32,16] "
    "optim=adamw train.epochs=40"
)
_PHOTOS = "data=image_folder data.channels=3"
_T1 = Row("T1", "`mnist_mlp`, 12 epochs", "mnist", "experiment=mnist_mlp", 7, 1.2, ("expert",))

ROWS = (
    Row(
        "S1",
        "128 trials of `titanic`",
        "titanic",
        f"{_TITANIC} {_format_random_search(128, 1e-4, 0.1)}",
        30,
    ),
    Row(
        "S1",
        "512 trials of `titanic`",
        "titanic",
        _TITANIC_512,
        expert=10,
    ),
    Row(
        "S1b",
        "128 trials of 30-32-16-2 on the breast cancer table",
        "breast_cancer",
        f"{_BREAST_CANCER} {_format_random_search(128, 1e-4, 0.1)}",
        stock=15,
    ),
    Row(
        "S1b",
        "512 trials of 30-32-16-2 on the breast cancer table",
        "breast_cancer",
        f"{_BREAST_CANCER} {_format_random_search(512, 1e-4, 0.1)}",
        expert=2,
    ),
    Row(
        "S2",
        "16 trials of `mnist_mlp`, 3 epochs",
        "mnist",
        f"experiment=mnist_mlp train.epochs=3 {_format_random_search(16, 0.003, 0.3)}",
        stock=4,
        expert=1.5,
    ),
    Row(
        "S2b",
        "16 trials of 4800-384-96-2 on cats and dogs, 6 epochs",
        "cats_dogs",
        f"{_PHOTOS} data.image_size=40 data.batch_size=96 model.hidden=[384,96] optim=nesterov "
        f"train.epochs=6 {_format_random_search(16, 1e-4, 0.01)}",
        stock=4,
        expert=1.5,
    ),
    Row(
        "S3",
        "Sweep `mnist_mlp` until 97.8%",
        "mnist",
        f"experiment=mnist_mlp {_format_search_until(0.978, 0.003, 0.3)}",
        stock=4,
    ),
    Row(
        "S3b",
        "Sweep 768-64-2 on cats and dogs until 63%",
        "cats_dogs",
        f"{_PHOTOS} data.image_size=16 data.batch_size=64 model.hidden=[64] train.epochs=9 "
        + _format_search_until(0.63, 1e-5, 0.1),
        stock=4,
    ),
    _T1,
    replace(
        _T1,
        name="T1b",
        stock=5,
        expert=1.3,
        work="3072-512-10 on CIFAR-10, batch 256, 5 epochs",
        data="cifar10",
        overrides=f"{_PHOTOS} data.image_size=32 data.batch_size=256 model.hidden=[512] "
        "optim=nesterov train.epochs=5",
    ),
    Row(
        "T2",
        "`mnist_mlp_small`, 5 epochs",
        "mnist",
        "experiment=mnist_mlp_small train.stop_at_accuracy=null",
        stock=6,
        expert=1,
        per_epoch=("expert",),
    ),
    Row(
        "T2b",
        "768-64-32-32-2 on cats and dogs, batch 8, 10 epochs",
        "cats_dogs",
        f"{_PHOTOS} data.image_size=16 data.batch_size=8 model.hidden=[64,32,32] train.epochs=10",
        stock=6,
        expert=1,
        per_epoch=("expert",),
    ),
    Row("T3", "`cats_dogs`, 10 epochs", "cats_dogs", "experiment=cats_dogs train.epochs=10", 3, 2),
    Row(
        "T3b",
        "Three convolutions with batch norm on CIFAR-10, 3 epochs",
        "cifar10",
        f"{_PHOTOS} data.image_size=32 data.batch_size=128 data.augment.flip=true model=cnn "
        "model.channels=[16,32,64] train.epochs=3",
        stock=3,
        expert=2,
    ),
    replace(
        _T1,
        name="G1",
        stock=20,
        expert=4,
        per_epoch=("stock", "expert"),
        quick_epochs={"stock": 3},
    ),
    Row(
        "G2",
        "64 trials of `mnist_mlp`, 12 epochs",
        "mnist",
        f"experiment=mnist_mlp {_format_random_search(64, 0.003, 0.3)}",
        expert=4,
        other_targets=(Target("seconds_per_epoch", 15, "expert"),),
        note="seconds_per_epoch is the cost of one more epoch of all the trials.",
        quick_trials={"expert": 16},
    ),
    Row(
        "G3",
        "32 trials of a CNN of 32 and 64 filters on MNIST, 3 epochs",
        "mnist",
        "data=mnist data.batch_size=128 model=cnn optim=adam train.epochs=3 "
        + _format_random_search(32, 1e-4, 0.01),
        expert=2,
        quick_trials={"expert": 16},
    ),
    Row(
        "G4",
        "`cifar10_fast`",
        "cifar10",
        "experiment=cifar10_fast",
        other_targets=(Target("petaflop", 0.35), Target("training_seconds", 3)),
        note="petaflop counts the forward and backward passes, not the optimizer or validation. "
        "training_seconds sums all epochs, without validation. Its target is for an H100.",
    ),
    Row(
        "G5",
        "ResNet-50 at 224 px from JPEG files",
        "photos",
        "experiment=imagenet data.val_size=256 train.epochs=4 compute.compile=true",
        other_targets=(
            Target("samples_per_second", 3500),
            Target("samples_per_second", 2, "stock"),
        ),
        note="compute.compile=true is passed because auto would choose it for ImageNet, but not "
        "for a run this short. samples_per_second excludes the first epoch and validation, and "
        "for stock also each epoch's first batch. Its target is for an H100. Stock uses "
        "bf16-mixed and cuDNN's autotuning, and does not compile.",
        quick_epochs={"stock": 2},
    ),
    Row(
        "G6", "One run of `titanic`", "titanic", "experiment=titanic", other_targets=_AS_FAST_AS_CPU
    ),
    Row("G6", "512 trials of `titanic`", "titanic", _TITANIC_512, other_targets=_AS_FAST_AS_CPU),
)

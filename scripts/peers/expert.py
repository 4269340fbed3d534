"""A bare PyTorch loop over tensors in memory, in fp32, which records nothing.

expert.py TASK_FILE SETTING...

SETTING is the number of threads for a run, and the number of one-thread processes for a sweep.
Given several, it prints the result of the fastest; a sweep then times only short trials.
"""

import math
import multiprocessing
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.synchronize import Barrier
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from task import (
    build_network,
    build_optimizer,
    compute_seconds_per_epoch,
    print_fastest,
    read_table,
    read_task,
)
from torch.nn import functional

SHARED = SimpleNamespace(task=None, splits=[])  # forked workers inherit it
WARM_UP_BATCHES, CALIBRATION_BATCHES = 2, 100
START_TIMEOUT_SECONDS = 60


def read_images(task: SimpleNamespace) -> tuple[np.ndarray, np.ndarray]:
    if task.kind == "idx":
        raw = Path(task.source, "MNIST/raw")
        images = np.fromfile(raw / "train-images-idx3-ubyte", np.uint8, offset=16)
        labels = np.fromfile(raw / "train-labels-idx1-ubyte", np.uint8, offset=8)
        return images.reshape(-1, *task.shape), labels
    from PIL import Image

    def decode_image(file: Path) -> np.ndarray:
        return np.asarray(Image.open(file).convert("RGB").resize(task.shape[1:], Image.BILINEAR))

    files = sorted(Path(task.source).glob("*/*.jpg"))
    with ThreadPoolExecutor() as executor:
        images = np.stack(list(executor.map(decode_image, files))).transpose(0, 3, 1, 2).copy()
    return images, np.unique([file.parent.name for file in files], return_inverse=True)[1]


def load_splits(task: SimpleNamespace) -> list[torch.Tensor]:
    if task.kind == "table":
        inputs, labels = read_table(task)
    else:
        inputs, labels = map(torch.from_numpy, read_images(task))
        mean, std = (torch.tensor(moment).view(-1, 1, 1) for moment in (task.mean, task.std))
        inputs = inputs.float().div_(255).sub_(mean).div_(std)
    splits = task.rows.train, task.rows.val
    return [values[rows] for rows in splits for values in (inputs, labels.long())]


def augment_images(images: torch.Tensor, flip: bool, rotation: float) -> torch.Tensor:
    if flip:
        mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
        images = torch.where(mirrored, images.flip(3), images)
    if rotation:
        angle = (torch.rand(len(images), device=images.device) * 2 - 1) * math.radians(rotation)
        cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
        theta = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
        grid = functional.affine_grid(theta, images.shape, align_corners=False)
        images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return images


def move_to_device() -> None:
    """Call this after any fork, which CUDA does not survive."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    SHARED.splits = [split.to(device) for split in SHARED.splits]


def fit(lr: float, max_batches: int | None = None) -> dict[str, float]:
    """Train for the task's epochs, or for one epoch on `max_batches` and a part of validation."""
    task, splits, epochs = SHARED.task, SHARED.splits, SHARED.task.train.epochs
    if max_batches:
        size = max_batches * task.data.batch_size
        splits = [split[:n] for split, n in zip(splits, (size, size, 256, 256), strict=True)]
        epochs = 1
    inputs, labels, val_inputs, val_labels = splits
    device, epoch_end_times = inputs.device, []
    torch.manual_seed(task.seed)
    network = build_network(task).to(device)
    optimizer, best = build_optimizer(task, network, lr), 0.0
    flip, rotation = task.data.augment.flip, task.data.augment.rotation
    for _ in range(epochs):
        network.train()
        for rows in torch.randperm(len(inputs), device=device).split(task.data.batch_size):
            logits = network(augment_images(inputs[rows], flip, rotation))
            optimizer.zero_grad()
            functional.cross_entropy(logits, labels[rows]).backward()
            optimizer.step()
        network.eval()
        with torch.no_grad():
            predictions = torch.cat([network(batch).argmax(1) for batch in val_inputs.split(256)])
        best = max(best, (predictions == val_labels).float().mean().item())
        epoch_end_times.append(time.perf_counter())
    return {"val_acc": best, "seconds_per_epoch": compute_seconds_per_epoch(epoch_end_times)}


def start_worker(ready: Barrier) -> None:
    """Warm up, so that scaling a part of a sweep does not multiply the one-time costs."""
    move_to_device()
    fit(SHARED.task.rates[0], WARM_UP_BATCHES)
    ready.wait()


def run_sweep(task: SimpleNamespace, process_counts: list[int]) -> dict[int, dict[str, object]]:
    context, results = multiprocessing.get_context("fork"), {}
    ready = context.Barrier(max(process_counts) + 1)
    is_calibration = len(process_counts) > 1
    run_trial = partial(fit, max_batches=CALIBRATION_BATCHES if is_calibration else None)
    with context.Pool(max(process_counts), start_worker, [ready]) as pool:
        ready.wait(START_TIMEOUT_SECONDS)
        for count in process_counts:
            rates = task.rates[:1] * count if is_calibration else task.rates
            start = time.perf_counter()
            accuracies = [trial["val_acc"] for trial in pool.map(run_trial, rates, chunksize=1)]
            seconds = time.perf_counter() - start
            results[count] = {
                "val_acc": max(accuracies),
                "trial_val_acc": accuracies,
                "training_seconds": seconds,
                "seconds_per_epoch": seconds / (count if is_calibration else task.train.epochs),
            }
    return results


def main() -> None:
    task, settings = read_task(sys.argv[1]), [int(setting) for setting in sys.argv[2:]]
    torch.set_num_threads(1 if task.rates else max(settings))
    SHARED.task, SHARED.splits = task, load_splits(task)
    if task.rates:
        print_fastest(run_sweep(task, settings))
        return
    move_to_device()
    results = {}
    for thread_count in settings:
        torch.set_num_threads(thread_count)
        results[thread_count] = fit(task.optim.lr)
    print_fastest(results)


if __name__ == "__main__":
    main()

"""Times the streamed loaders with no network, with each JPEG decoder. Prints a JSON list.

time_loaders.py train[,val] OVERRIDE...

Both loaders read the training files; `val` resizes them as for validation.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable
from itertools import product

import torch
from loky import cpu_count

from orchestrator.config.resolution import compose_run
from orchestrator.data.batches import BatchPlan, Normalizer
from orchestrator.data.preparation import prepare_data
from orchestrator.data.streamed.batches import StreamedBatchSource, StreamedEvaluationBatches
from orchestrator.data.streamed.gpu_decoder import check_gpu_decoder
from orchestrator.data.tiers import open_split
from orchestrator.inference.device import choose_device
from orchestrator.progress import ProgressReporter

_DEFAULTS = "experiment=imagenet", "data.val_size=1"
_MAX_EVALUATION_SAMPLES = 4096


def time_epoch(load_epoch: Callable[[], Iterable[tuple]], device: torch.device) -> float:
    """Return the images per second of one epoch."""
    start = time.perf_counter()
    sample_count = sum(len(batch[1]) for batch in load_epoch())
    if device.type == "cuda":
        torch.cuda.synchronize()
    return sample_count / (time.perf_counter() - start)


def time_loader(split: str, arguments: tuple, batch_plan: BatchPlan) -> dict[str, object]:
    """Time two epochs, because the first also inspects each file."""
    if split == "train":
        loader = StreamedBatchSource(*arguments)
        epochs = [lambda epoch=epoch: loader.iter_epoch(batch_plan, epoch, 0) for epoch in (0, 1)]
    else:
        rows = range(min(batch_plan.sample_count, _MAX_EVALUATION_SAMPLES))
        loader = StreamedEvaluationBatches(*arguments, rows, batch_plan.batch_size)
        epochs = [loader.__iter__] * 2
    first, second = (time_epoch(epoch, loader.normalizer.device) for epoch in epochs)
    return {
        "split": split,
        "decoder": "gpu" if loader.gpu_decoder else "cpu",
        "first_epoch_samples_per_second": first,
        "samples_per_second": second,
    }


def main() -> None:
    spec = compose_run([*_DEFAULTS, *sys.argv[2:]])
    data, device = prepare_data(spec.data, ProgressReporter()), choose_device(spec.compute.device)
    normalizer = Normalizer(data.manifest.preprocessing, device)
    batch_plan = BatchPlan(
        data.manifest.get_sample_count("train"), spec.data.batch_size, spec.data.augment, 0
    )
    core_count, results = cpu_count(), []
    variants = [("cpu", core_count)]
    if device.type == "cuda":
        variants += [
            ("cpu", max(1, core_count // 2)),
            ("gpu", core_count),
            ("gpu", max(1, core_count // 4)),
        ]
    for split, (jpeg_decoder, threads) in product(sys.argv[1].split(","), variants):
        if split == "train" or threads == core_count:
            data_spec = spec.data.model_copy(update={"jpeg_decoder": jpeg_decoder})
            arguments = *open_split(data, "train", data_spec, print, threads), normalizer
            settings = {"requested_decoder": jpeg_decoder, "threads": threads}
            results.append(time_loader(split, arguments, batch_plan) | settings)
    if device.type == "cuda":
        results.append({"gpu_decoder_error": check_gpu_decoder(3, device)})
    print(json.dumps(results))


if __name__ == "__main__":
    main()

"""A minimal Ray Train job, which imports Lightning and trains nothing.

bare_ray_train.py STORAGE_PATH
"""

import sys

from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


def run_worker() -> None:
    import pytorch_lightning  # noqa: F401

    print("epoch 1", file=sys.stderr, flush=True)


if __name__ == "__main__":
    workers, storage = ScalingConfig(num_workers=2), RunConfig(storage_path=sys.argv[1])
    TorchTrainer(run_worker, scaling_config=workers, run_config=storage).fit()

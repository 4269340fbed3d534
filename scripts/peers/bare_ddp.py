"""The expert's loop under PyTorch's DDP with its default options, in fp32. It does not validate.

torchrun --nproc-per-node=2 bare_ddp.py TASK_FILE
"""

import sys

import torch
import torch.distributed as dist
from expert import load_splits
from task import build_network, build_optimizer, print_epoch_end, read_task
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    task = read_task(sys.argv[1])
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    inputs, labels, *_ = load_splits(task)
    torch.manual_seed(task.seed)
    network = DistributedDataParallel(build_network(task))
    optimizer = build_optimizer(task, network, task.optim.lr)
    for epoch in range(task.train.epochs):
        order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(epoch))
        for batch in order.split(task.data.batch_size):
            rows = batch[rank::world_size]
            optimizer.zero_grad()
            functional.cross_entropy(network(inputs[rows]), labels[rows]).backward()
            optimizer.step()
        if rank == 0:
            print_epoch_end(epoch + 1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Prints the images per second of ImageFolder and a DataLoader, as in torchvision's reference."""

import sys
import time

from torch.utils.data import DataLoader
from torchvision import datasets, transforms

if __name__ == "__main__":
    directory, num_workers = sys.argv[1], int(sys.argv[2])
    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    images = datasets.ImageFolder(directory, transforms.Compose(steps))
    loader = DataLoader(
        images, 64, True, num_workers=num_workers, persistent_workers=num_workers > 0
    )
    for _ in range(2):  # the first epoch warms up
        start = time.perf_counter()
        count = sum(len(labels) for _, labels in loader)
    print(count / (time.perf_counter() - start))

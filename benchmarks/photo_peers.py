"""The usual torchvision code for a folder of photos. Prints one JSON line.

Usage: python benchmarks/photo_peers.py train|predict resnet18|lenet5 FOLDER WORKERS
"""

import json
import sys
import time

import torch
from peers import DEVICE, FLIP, IMAGENET, feeding, lenet5, loop, resnet18
from torch.utils.data import DataLoader
from torchvision import datasets, transforms


def train(model, size, batches):
    """Two epochs, of which the second is timed."""
    loader = batches([transforms.RandomResizedCrop(size, (0.6, 1)), FLIP], shuffle=True)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        started = time.perf_counter()
        loop(model, loader.__iter__, optimizer, 1)
    return time.perf_counter() - started


@torch.inference_mode()
def predict(model, size, batches):
    model.eval()
    for images, _ in batches([transforms.Resize(256), transforms.CenterCrop(size)], shuffle=False):
        model(images.to(DEVICE)).argmax(1).tolist()
    return 0


def main(task, name, folder, workers):
    def batches(steps, shuffle):
        photos = datasets.ImageFolder(folder, transforms.Compose(steps + IMAGENET))
        return DataLoader(photos, 16, shuffle, **feeding(int(workers)))

    model, size = (resnet18(), 224) if name == "resnet18" else (lenet5(13), 64)
    seconds = {"train": train, "predict": predict}[task](model.to(DEVICE), size, batches)
    print(json.dumps({"train_seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The usual torchvision code for a folder of photos. Prints one JSON line.

Usage: python benchmarks/photo_peers.py train|predict resnet18|lenet5 FOLDER WORKERS
"""

import json
import sys
import time
from pathlib import Path

import torch
from peers import DEVICE, FLIP, IMAGENET, lenet5, loop, resnet18
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms


def main(task, name, folder, workers):
    model, size = (resnet18().to(DEVICE), 224) if name == "resnet18" else (lenet5(13).to(DEVICE), 64)
    started = time.perf_counter()
    if task == "train":
        photos = datasets.ImageFolder(
            folder, transforms.Compose([transforms.RandomResizedCrop(size, (0.6, 1)), FLIP, *IMAGENET])
        )
        loop(
            model,
            DataLoader(photos, 16, True, num_workers=int(workers)).__iter__,
            torch.optim.Adam(model.parameters()),
            1,
        )
    else:
        prepare = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), *IMAGENET])
        with torch.inference_mode():
            for path in sorted(Path(folder).rglob("*.jpg")):
                model.eval()(prepare(Image.open(path).convert("RGB"))[None].to(DEVICE)).argmax().item()
    print(json.dumps({"train_seconds": time.perf_counter() - started}))


if __name__ == "__main__":
    main(*sys.argv[1:])

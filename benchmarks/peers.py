"""The other ways to train, each written as its own docs advise. Prints one JSON line.

Usage: python benchmarks/peers.py PEER RECIPE CIFAR_NPZ [--images N] [--test-images N] [--epochs N] ...
"""

import argparse
import json
import multiprocessing
import sys
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import models, transforms

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
CUDA = DEVICE.type == "cuda"
HALF = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]
IMAGENET = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]

if sys.platform == "linux":  # under Python's default, a loader's workers would import torch again in every epoch
    multiprocessing.set_start_method("fork")


def lenet5(side=5):
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * side**2, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def simple_cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(64, 128, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(8192, 512), nn.ReLU(), nn.Linear(512, 10)),
    )


def resnet18():
    from safetensors.torch import load_file

    from classlab.hub import download  # the very file that classlab starts from

    model = models.resnet18()
    model.load_state_dict(load_file(download("timm/resnet18.tv_in1k", "model.safetensors", "try again")))
    model.fc = nn.Linear(512, 10)
    return model


@dataclass
class Recipe:
    model: object
    batch: int
    lr: float
    weight_decay: float
    train: list
    test: list


FLIP = transforms.RandomHorizontalFlip()
CROP = [transforms.Resize(224), transforms.RandomResizedCrop(224, (0.8, 1)), FLIP]
RECIPES = {
    "lenet5": Recipe(lenet5, 64, 1e-3, 0, HALF, HALF),
    "simple_cnn": Recipe(simple_cnn, 10, 1e-3, 0, [FLIP, transforms.RandomGrayscale(0.1), *HALF], HALF),
    "resnet18": Recipe(
        resnet18, 64, 1e-4, 5e-4, CROP + IMAGENET, [transforms.Resize(256), transforms.CenterCrop(224), *IMAGENET]
    ),
}


class Cifar(Dataset):
    """What torchvision's CIFAR10 does: an array in memory, and a Pillow image for each item."""

    def __init__(self, file, split, count, steps):
        self.images, self.labels = file[f"{split}_images"][:count], file[f"{split}_labels"][:count]
        self.transform = transforms.Compose(steps)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def loop(model, batches, optimizer, epochs):
    for _ in range(epochs):
        for images, labels in batches():
            images, labels = images.to(DEVICE, non_blocking=CUDA), labels.to(DEVICE, non_blocking=CUDA)
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
    wait_for_device(model)


def wait_for_device(model):
    next(model.parameters()).sum().item()


def feeding(workers):
    return {"num_workers": workers, "pin_memory": CUDA, "persistent_workers": workers > 0}


def tutorial(model, loader, make_optimizer, epochs):
    return partial(loop, model, loader.__iter__, make_optimizer(model.parameters()), epochs)


def hand_tuned(model, loader, make_optimizer, epochs):
    """For the LeNet recipe alone: uint8 on the device, channels-last, ReLU after pooling and a fused optimizer."""
    model[1], model[2], model[4], model[5] = model[2], model[1], model[5], model[4]
    model.to(memory_format=torch.channels_last)
    images, labels = (torch.from_numpy(array).to(DEVICE) for array in (loader.dataset.images, loader.dataset.labels))

    def batches():
        for rows in torch.randperm(len(labels), device=DEVICE).split(loader.batch_size):
            yield images[rows].permute(0, 3, 1, 2).float().div_(127.5).sub_(1), labels[rows]

    return partial(loop, model, batches, make_optimizer(model.parameters(), fused=True), epochs)


def lightning(model, loader, make_optimizer, epochs, precision="32-true"):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, _):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return make_optimizer(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return partial(L.Trainer(max_epochs=epochs, devices=1, precision=precision, **quiet).fit, Module(), loader)


def lightning_tuned(model, *arguments, precision):
    return lightning(model.to(memory_format=torch.channels_last), *arguments, precision)


def fastai(model, loader, make_optimizer, epochs):
    from fastai.callback.channelslast import ChannelsLast
    from fastai.callback.fp16 import MixedPrecision
    from fastai.data.core import DataLoaders
    from fastai.learner import Learner

    optimizer = make_optimizer(model.parameters())
    mixed = CUDA and torch.cuda.is_bf16_supported(including_emulation=False)  # it has none for CPUs
    learner = Learner(
        DataLoaders(loader, []),
        model,
        loss_func=F.cross_entropy,
        opt_func=optimizer,
        cbs=[ChannelsLast(), *[MixedPrecision("bf16")] * mixed],
    )
    learner.logger = lambda _: None
    return partial(learner.fit, epochs, optimizer.defaults["lr"])


def main():
    peers = {peer.__name__: peer for peer in (tutorial, hand_tuned, lightning, lightning_tuned, fastai)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("data")
    for name, default in {"images": 50_000, "test-images": 10_000, "epochs": 1, "workers": 0, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--precision", default="32-true", help="for lightning_tuned")
    options = parser.parse_args()
    peers["lightning_tuned"] = partial(lightning_tuned, precision=options.precision)
    recipe, file = RECIPES[options.recipe], np.load(options.data)
    torch.manual_seed(options.seed)
    model = recipe.model().to(DEVICE)
    images = Cifar(file, "train", options.images, recipe.train)
    loader = DataLoader(images, recipe.batch, True, **feeding(options.workers))
    sgd = partial(torch.optim.SGD, lr=options.lr or recipe.lr, momentum=0.9, weight_decay=recipe.weight_decay)
    fit = peers[options.peer](model, loader, sgd, options.epochs)

    started = time.perf_counter()
    fit()
    wait_for_device(model)
    seconds = time.perf_counter() - started

    model.to(DEVICE).eval()
    with torch.no_grad():
        batches = DataLoader(Cifar(file, "test", options.test_images, recipe.test), 64)
        right = sum((model(images.to(DEVICE)).argmax(1).cpu() == labels).sum().item() for images, labels in batches)
    print(json.dumps({"train_seconds": seconds, "accuracy": right / options.test_images}))


if __name__ == "__main__":
    main()

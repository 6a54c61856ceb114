"""Each classic recipe against its tutorial, written out here in plain PyTorch."""

import pytest
import torch
from helpers import noise, recipe
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler

from classlab.data.split import Dataset, Split
from classlab.hardware import Hardware
from classlab.models.build import build_classifier
from classlab.training.schedules import rate_shares
from classlab.training.stages import plan_stages
from classlab.training.step import Stepper
from classlab.training.team import Team


def dense(activation, *widths):
    hidden = [layer for width in widths for layer in (nn.LazyLinear(width), activation())]
    return [nn.Flatten(), *hidden, nn.LazyLinear(10)]


NETWORKS = {
    "classic_lenet5": lambda: [
        *(nn.Conv2d(3, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *dense(nn.ReLU, 120, 84),
    ],
    "classic_lenet5_adam": lambda: [
        *(nn.Conv2d(3, 6, 5), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2)),
        *dense(nn.ReLU, 120, 84),
    ],
    "classic_lenet5_fashion": lambda: [
        *(nn.Conv2d(1, 6, 5, padding=2), nn.Sigmoid(), nn.AvgPool2d(2), nn.Conv2d(6, 16, 5), nn.Sigmoid()),
        *(nn.AvgPool2d(2), *dense(nn.Sigmoid, 120, 84)),
    ],
    "classic_simple_cnn": lambda: [
        *(nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(64, 128, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), *dense(nn.ReLU, 512)),
    ],
}


def rates(lr, epochs, scheduler=None, **arguments):
    optimizer = SGD([torch.zeros(1)], lr)
    schedule, found = scheduler(optimizer, **arguments) if scheduler else None, []
    for _ in range(epochs):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if schedule:
            schedule.step()
    return found


MOMENTUM = {"momentum": 0.9, "weight_decay": 0, "nesterov": False}
DECAYED = MOMENTUM | {"weight_decay": 5e-4}
ADAM = {"weight_decay": 0, "betas": (0.9, 0.999)}
CROPS, FLIPS = {"hflip": 0.5, "crop_area": 0.8}, {"hflip": 0.5, "vflip": 0.5}
STL = rates(1e-4, 3, lr_scheduler.CosineAnnealingLR, T_max=5, eta_min=1e-6)
FINETUNE = rates(0.01, 5) + rates(1e-4, 10, lr_scheduler.StepLR, step_size=5, gamma=0.1)
# data, batch, optimizer, its settings, augmentation, the rate in each epoch, epochs with a frozen backbone
RECIPES = {
    "classic_lenet5": ("cifar10", 64, SGD, MOMENTUM, {}, rates(0.001, 20), 0),
    "classic_lenet5_adam": ("cifar10", 512, Adam, ADAM, {}, rates(0.001, 3), 0),
    "classic_lenet5_fashion": ("fashion_mnist", 128, SGD, MOMENTUM | {"momentum": 0}, {}, rates(0.9, 10), 0),
    "classic_simple_cnn": ("cifar10", 10, SGD, MOMENTUM, {"hflip": 0.5, "greyscale": 0.1}, rates(0.001, 20), 0),
    "classic_resnet18_frozen": ("cifar10", 64, SGD, DECAYED, CROPS, rates(0.01, 10), 10),
    "classic_resnet18_finetune": ("cifar10", 64, SGD, DECAYED, CROPS, FINETUNE, 5),
    "classic_stl10_scratch": ("stl10", 32, Adam, ADAM, FLIPS, STL, 0),
    "classic_stl10_pretrained": ("stl10", 32, Adam, ADAM, FLIPS, STL, 0),
}


def build(name):
    images = torch.from_numpy(noise(10, *((28, 28, 1) if "fashion" in name else (32, 32, 3))))
    data = Dataset(list("0123456789"), Split.whole(images, torch.arange(10)))
    return build_classifier(recipe(f"experiment={name}", "model.pretrained=false"), data), images


@pytest.mark.parametrize("name", NETWORKS)
def test_layers(name):
    ours, images = build(name)
    planes, theirs = (images.permute(0, 3, 1, 2) / 255 - 0.5) / 0.5, nn.Sequential(*NETWORKS[name]())
    theirs(planes)
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
    torch.testing.assert_close(ours(images), theirs(planes))


def test_the_sigmoid_network_starts_xavier_uniform():
    for weight in (parameter for parameter in build("classic_lenet5_fashion")[0].parameters() if parameter.ndim > 1):
        assert weight.abs().max().item() == pytest.approx(
            nn.init.xavier_uniform_(weight.clone()).abs().max().item(), rel=0.05
        )


@pytest.mark.parametrize("name", RECIPES)
def test_optimizer_batch_augmentation_and_every_rate(name):
    data, batch, kind, settings, augmentation, expected, frozen_epochs = RECIPES[name]
    chosen, model = recipe(f"experiment={name}"), build(name)[0]
    assert (chosen.data.name, chosen.data.batch_size, chosen.data.limit) == (data, batch, None)
    assert chosen.augment == recipe("augment=none").augment.model_copy(update=augmentation)
    assert not chosen.strategy.freeze_statistics
    assert chosen.trainer.label_smoothing == 0 and chosen.trainer.epochs == len(expected)
    for stage in plan_stages(chosen):
        assert stage.augmented == bool(augmentation)
        optimizer = Stepper(model, stage, chosen, Hardware(torch.device("cpu")), Team()).optimizer
        learning = sum(len(group["params"]) for group in optimizer.param_groups)
        assert type(optimizer) is kind and learning == (2 if stage.end <= frozen_epochs else len([*model.parameters()]))
        for group in optimizer.param_groups:
            assert all(group[key] == pytest.approx(value) for key, value in settings.items())
            found = [group["peak_lr"] * share for share in rate_shares(chosen.schedule, stage.epochs, 7)]
            assert found == pytest.approx([rate for rate in expected[stage.first_epoch : stage.end] for _ in range(7)])


@pytest.mark.parametrize("name", RECIPES)
def test_data_handling(name):
    chosen = recipe(f"experiment={name}")
    data, trainer = chosen.data, chosen.trainer
    if "stl10" in name:
        assert (data.image_size, data.normalize, data.val_from, data.val_fraction) == (96, "data", "test", 0.2)
        assert (trainer.loss_reduction, trainer.keep) == ("sum", "loss")
    else:
        assert (data.val_fraction, trainer.loss_reduction, trainer.track_test) == (0, "mean", "fashion" in name)
    if "resnet18" in name:
        assert (data.image_size, data.image_size / data.eval_crop, data.normalize) == (224, 256, "auto")
    if name not in NETWORKS:
        assert (chosen.model.name, chosen.model.pretrained) == ("resnet18.tv_in1k", "scratch" not in name)

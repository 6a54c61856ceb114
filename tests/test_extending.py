"""Users' own networks and data, written the way tutorials write them."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, epoch_rows, noise, summary, weights, write_photos
from torch import nn

import classlab
from classlab import ClasslabError
from classlab.data.split import Dataset, Split
from classlab.models import classifier, head


class Tutorial(nn.Module):
    def __init__(self, in_channels, num_classes):
        super().__init__()
        self.conv, self.out = nn.Conv2d(in_channels, 6, 5), nn.LazyLinear(num_classes)
        self.conv.bias.requires_grad = False
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def pool(self, planes):
        return F.max_pool2d(planes, 2)

    def forward(self, images):
        return self.out(self.pool(self.conv(images.contiguous())).view(len(images), -1) * self.mask.softmax(0)[0])


def all_fixed(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 50), nn.Linear(50, num_classes)).requires_grad_(False)


def softmax_ending(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, num_classes), nn.Softmax(1))


def in_place_ending():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 20), nn.ReLU(inplace=True), nn.Dropout())


def too_wide(num_classes):
    return nn.Sequential(nn.Conv2d(1, 2 * num_classes, 28), nn.Flatten())


def arrays():
    return Dataset(["a", "b"], Split.whole(noise(40, 16, 16, 3), np.arange(40) % 2))


@pytest.fixture
def own():
    """The overrides that choose a callable of this file."""

    def choose(function, group="model"):
        (path := Path("mine", group, "own.yaml")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"_target_: {__name__}.{function.__name__}\nname: own\n")
        return ["--config-dir=mine", f"{group}=own"]

    return choose


def test_the_docs_own_model(train, cli, monkeypatch):
    page = (ROOT / "docs/extending.md").read_text()
    for name, text in re.findall(r"```\w+\n# (\S+\.(?:py|yaml))\n(.*?)```", page, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(sys, "path", [".", *sys.path])
    folder = train("--config-dir", "my_conf", "model=mlp", "model.width=16")
    assert classlab.load(folder, config_dir="my_conf").model.head.in_features == 16
    assert "--config-dir" in cli("evaluate", folder, code=1).err


@pytest.mark.parametrize("data", [[], ["data=folder", "data.path=photos"]])
def test_views_fixed_parameters_and_masks_work_as_in_plain_pytorch(train, own, data):
    write_photos("photos")
    folder = train(*own(Tutorial), *data, "trainer.average=0.5", "optimizer.weight_decay=0.1")
    model, saved = classlab.load(folder, "cpu", "mine").model, weights(folder)
    torch.manual_seed(0)
    plain = Tutorial(len(model.preprocessing.mean), len(model.classes))
    assert torch.equal(saved["backbone.conv.bias"], plain.conv.bias)
    assert not torch.equal(saved["backbone.conv.weight"], plain.conv.weight)
    assert torch.equal(saved["backbone.mask"], plain.mask)
    plain.load_state_dict({name.replace("head", "out").removeprefix("backbone."): saved[name] for name in saved})
    images = torch.from_numpy(noise(3, *model.preprocessing.stored_shape))
    torch.testing.assert_close(model(images), plain(model.prepare(images).contiguous()))


@pytest.mark.parametrize(("network", "cause"), [(softmax_ending, "softmax"), (in_place_ending, "inplace=False")])
def test_a_misleading_ending_is_refused_unless_its_run_has_begun(train, cli, own, interrupt, network, cause):
    train(*own(network), code=1)
    assert cause in train.result.err
    with pytest.MonkeyPatch.context() as earlier_release:
        earlier_release.setattr(classifier, "take_head", lambda *given: head.take_head(*given)._replace(flaw=None))
        interrupt(4)
        train(*own(network), code=143)
    cli("train", "resume=run", "--config-dir=mine")
    assert f"{summary('run')['test']['accuracy']:.2%}" in cli("evaluate", "run", "--config-dir=mine").out


def test_the_head_always_trains(train, own):
    first, last = epoch_rows(train(*own(all_fixed)))
    assert last["val_loss"] < first["val_loss"]


def test_an_output_of_another_width_gets_a_head(train, own):
    assert weights(train(*own(too_wide)))["head.weight"].shape == (10, 20)


def test_cached_features_follow_the_networks_code(train, cli, own, monkeypatch):
    frozen = [*own(Tutorial), f"model.weights={train(*own(Tutorial), name='start')}", "strategy=frozen"]
    before = summary(train(*frozen, name="before"))["test"]["loss"]
    monkeypatch.setattr(Tutorial, "pool", lambda _, planes: F.avg_pool2d(planes, 2))
    after = summary(train(*frozen))["test"]["loss"]
    assert after != before and f"Loss      {after:.4f}" in cli("evaluate", "run", "--config-dir=mine").out


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_an_edited_copy_of_an_option_is_not_passed_over(cli, flags):
    (path := Path("mine/model/lenet5.yaml")).parent.mkdir(parents=True)
    path.write_text((ROOT / "conf/model/lenet5.yaml").read_text().replace("[16, 32]", "[4, 4]"))
    assert "new name" in cli("train", *flags, "--config-dir=mine", code=1).err
    cli("inspect", "--config-dir=mine", "model=simple_cnn", "data.limit=20")


def test_own_data_may_be_arrays(train, own):
    assert summary(train(*own(arrays, "data")))["counts"] == {"train": 36, "val": 4, "test": None}


@pytest.mark.parametrize(
    ("images", "labels", "remedy"),
    [
        (noise(2, 8, 8, 3) / 255, [0, 1], "Give uint8"),
        (noise(2, 3, 8, 8), [0, 1], "Give uint8"),
        (noise(2, 8, 8), [0, 1], "Give uint8"),
        (noise(2, 8, 8, 3), [1, 2], "from 0 to 1"),
        (noise(2, 8, 8, 3), [0], "one label"),
    ],
)
def test_misshapen_data_is_named(images, labels, remedy):
    with pytest.raises(ClasslabError, match=remedy):
        Dataset(["a", "b"], Split.whole(images, labels))


def test_a_typed_target_is_trusted_by_its_own_command(train, cli, own, interrupt):
    interrupt(4)
    train(f"model._target_={__name__}.all_fixed", "~model.widths", code=143)
    cli(*shlex.split(train.result.out.partition("Continue with:")[2])[1:])
    assert summary("run")["status"] == "finished"
    assert "none of your configs names" in cli("evaluate", "run", code=1).err
    cli("evaluate", "run", own(all_fixed)[0])


@pytest.mark.parametrize("text", ["a: b: c", "- a list"])
def test_a_broken_yaml_file_matters_only_when_the_target_is_not_found(train, cli, own, text):
    overrides = own(all_fixed)
    for name in "az":
        Path(f"mine/model/{name}.yaml").write_text(text)
    cli("evaluate", train(*overrides), "--config-dir=mine")
    Path("mine/model/own.yaml").write_text(text)
    assert "mine/model/own.yaml cannot be read" in cli("evaluate", "run", "--config-dir=mine", code=1).err


def test_class_names_are_a_list_of_strings():
    split = Split.whole(noise(2, 8, 8, 3), [0, 1])
    assert Dataset(("a", "b"), split).classes == ["a", "b"]
    for classes in ([0, 1], range(2), 2):
        with pytest.raises(ClasslabError, match="list of strings"):
            Dataset(classes, split)


def falling(epoch, epochs, name):
    return torch.tensor(1 - epoch)


def test_a_schedule_may_give_tensors_but_no_negative_share(train, own):
    assert summary(train(*own(falling, "schedule"), "trainer.epochs=1", name="short"))["status"] == "finished"
    assert not summary(train(*own(falling, "schedule"), code=1)).get("epochs_done")
    assert "0 or more" in train.result.err


def test_arrays_may_have_reversed_axes():
    images, labels = noise(4, 8, 8, 3)[..., ::-1], np.arange(4)[::-1]
    assert Split.whole(images, labels).fingerprint == Split.whole(images.copy(), labels.tolist()).fingerprint

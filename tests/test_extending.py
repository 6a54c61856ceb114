"""Users' own networks and data, written the way tutorials write them."""

import random
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, SMALL, assert_same_run, epoch_rows, noise, summary, weights, write_photos
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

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
        path.write_text(
            f"_target_: {__name__}.{function.__name__}\n" + ("lr: 0.2" if group == "optimizer" else "name: own")
        )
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


def randomly_split():
    return in_order(torch.randperm(60)[np.random.permutation(60)][random.sample(range(60), 60)].numpy())


def by_torch():
    return in_order(torch.randperm(60).numpy())


def in_order(order):
    images, labels = noise(60, 16, 16, 3)[order], order % 2
    return Dataset(["a", "b"], Split.whole(images[:40], labels[:40]), test=Split.whole(images[40:], labels[40:]))


def test_a_random_split_is_the_same_in_every_run(train, cli, own):
    one, other = (train(*own(randomly_split, "data"), f"seed={seed}", name=str(seed)) for seed in (1, 2))
    assert summary(one)["data"]["fingerprints"] == summary(other)["data"]["fingerprints"]
    assert f"{summary(one)['test']['loss']:.4f}" in cli("evaluate", one, "--config-dir=mine").out


def test_a_source_whose_module_seeds_itself_keeps_its_splits_in_new_and_stored_runs():
    Path("seeding.py").write_text(
        "import torch, test_extending\nsource = test_extending.by_torch\ntorch.manual_seed(42)\n"
    )
    Path("mine/data").mkdir(parents=True)
    Path("mine/data/own.yaml").write_text("_target_: seeding.source")
    program = """
import contextlib, sys
import classlab.job
from classlab.cli.main import main
if sys.argv[1] == "stored":
    classlab.job.SPLIT_RULES, classlab.data.load.same_draws = None, contextlib.nullcontext
main(sys.argv[2:])
"""
    for release in ("stored", "new"):
        training = [release, "train", *SMALL, "data=own", f"hydra.run.dir={release}"]
        for arguments in (training, ["new", "evaluate", release]):
            output = subprocess.check_output(
                [sys.executable, "-c", program, *arguments, "--config-dir=mine"], text=True
            )
        assert f"{summary(release)['test']['loss']:.4f}" in output
    assert summary("stored")["data"]["fingerprints"] != summary("new")["data"]["fingerprints"]


class Noisy(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.out, self.gain = nn.Linear(784, num_classes), nn.Parameter(torch.tensor(np.random.rand()).float())

    def forward(self, images):
        noise = random.random() + np.random.rand() if self.training else 1
        return self.out(images.reshape(-1, self.out.in_features) * self.gain * noise)


def test_pythons_and_numpys_draws_resume_exactly_and_leave_the_callers_alone(train, own, interrupt):
    before = random.getstate(), np.random.get_state()[1].tolist()
    train(*own(Noisy), name="whole")
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    random.random(), np.random.rand()
    interrupt(4)
    train(*own(Noisy), code=143)
    assert_same_run("whole", train(*own(Noisy)))


class Projected(nn.Module):
    is_saved = False

    def __init__(self, num_classes):
        super().__init__()
        self.register_buffer("projection", torch.randn(784, 64) / 28, persistent=self.is_saved)
        self.out = nn.Linear(64, num_classes)

    def forward(self, images):
        return self.out(images.flatten(1) @ self.projection)


def test_a_network_that_its_file_cannot_restore_gets_no_score_until_it_can(train, own, monkeypatch):
    assert not summary(train(*own(Projected), code=1))["test"] and "persistent buffers" in train.result.err
    monkeypatch.setattr(Projected, "is_saved", True)
    torch.testing.assert_close(weights(train(*own(Projected))), weights(train(*own(Projected), name="right")))


class Aliased(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(nn.Flatten(), nn.Linear(784, num_classes))
        self.spare = nn.Identity()
        self.spare.classifier = self[1]


def normed(num_classes):
    conv, out = (weight_norm(layer) for layer in (nn.Conv2d(1, 4, 28), nn.Linear(4, num_classes)))
    return nn.Sequential(conv, nn.Flatten(), out)


def grey_pair():
    return Dataset(["a", "b"], Split.whole(noise(40, 28, 28, 1), np.arange(40) % 2))


def test_a_head_with_two_names_trains(train, own):
    first, last = epoch_rows(train(*own(Aliased)))
    assert last["val_loss"] < first["val_loss"]


def test_parametrized_weights_are_neither_zeroed_nor_whitened_in_vain(train, own):
    start = train(*own(normed), name="start")
    assert summary(train(*own(normed), f"model.weights={start}", *own(grey_pair, "data")[1:]))["val"]
    train(*own(normed), "model.whiten=true", name="white", code=1)
    assert "computes its weight" in train.result.err


def zero_start(num_classes):
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 20), nn.Linear(20, num_classes))
    nn.init.zeros_(network[1].weight)
    return network


def test_settings_that_would_do_nothing_are_named(train, own):
    start = train(*own(zero_start), "optimizer=muon", "optimizer.relative=true", name="start")
    assert "1.weight starts at zero" in train.result.err
    train(*own(zero_start), f"model.weights={start}", "strategy.freeze=['2']", code=1)
    assert "is the head" in train.result.err


class HandWritten(torch.optim.Optimizer):
    """Plain SGD at half the rate, in groups of its own."""

    def __init__(self, groups, lr):
        super().__init__([{"params": [p], "lr": group["lr"] / 2} for group in groups for p in group["params"]], {})

    def step(self):
        for group in self.param_groups:
            (weight,) = group["params"]
            weight.data = weight.data - group["lr"] * weight.grad
            self.state[weight]["size"] = np.sqrt(weight.numel())


def test_a_hand_written_optimizer_equals_torchs_through_averaging_and_a_resume(train, own, interrupt):
    settings = ["trainer.average=0.5", "optimizer.weight_decay=0", "trainer.keep=last"]
    train(
        "optimizer=sgd", "optimizer.momentum=0", "optimizer.nesterov=false", "optimizer.lr=0.1", *settings, name="sgd"
    )
    interrupt(4)
    for code in (143, 0):
        train(*own(HandWritten, "optimizer"), *settings, code=code)
    torch.testing.assert_close(weights("run"), weights("sgd"))


def pairs():
    return noise(4, 16, 16, 3), np.arange(4)


def four_bands():
    return Dataset(["a", "b"], Split.whole(noise(40, 16, 16, 4), np.arange(40) % 2))


def test_a_source_must_return_a_data_set_which_may_have_four_channels(train, own):
    train(*own(pairs, "data"), code=1)
    assert "Return a classlab.data.split.Dataset" in train.result.err
    assert summary(train(*own(four_bands, "data"), "augment=strong"))["val"]

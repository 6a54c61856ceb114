"""The options that shorten training: whitening, growing images, averaging, test-time augmentation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as tv
from helpers import CONF, TINY, recipe, summary, weights
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import classlab
from classlab.data.load import load_data
from classlab.hardware import Hardware
from classlab.models.build import build_classifier
from classlab.models.classifier import SURE_MARGIN, Classifier, lead
from classlab.models.speednet import PadForPooling, Strongest
from classlab.run import Run
from classlab.training.average import Average
from classlab.training.evaluate import predict_logits, settled_logits
from classlab.training.muon import Muon

NARROW = ["model.widths=[16,24,24]", "model.scale=0.2"]
SPEEDRUN = ["experiment=speedrun_cifar10", "data=sample", *NARROW, "data.batch_size=50"]


def test_the_speedrun_learns_other_data_and_never_trains_its_whitening(train):
    folder = train(*SPEEDRUN, "data.limit=1500", "data.test_limit=200")
    found, chosen = summary(folder), Run(folder).recipe()
    assert found["without_tta"]["accuracy"] > 0.6 and "test-time augmentation" in found["caveats"]
    assert f"{found['without_tta']['accuracy']:.2%}" in train.result.out
    start = build_classifier(chosen, load_data(chosen))
    assert torch.equal(weights(folder)["backbone.stem.0.weight"], start.first_convolution().weight)


@torch.no_grad()
def test_whitening_decorrelates_unseen_images():
    chosen = recipe("model=speednet")
    model = build_classifier(chosen, data := load_data(chosen))
    outputs = model.first_convolution()(model.prepare(data.test.store)).movedim(1, 0).flatten(1)
    torch.testing.assert_close(outputs[1::2], -outputs[::2])
    torch.testing.assert_close(torch.cov(outputs[::2]), torch.eye(4), atol=0.08, rtol=0)


@pytest.mark.parametrize("side", [6, 7])
def test_trimmed_padding_changes_nothing(side):
    planes, filters = torch.randn(2, 3, side, side), torch.randn(4, 3, 3, 3)
    expected = F.max_pool2d(F.conv2d(planes, filters, padding=1), 2)
    torch.testing.assert_close(F.max_pool2d(F.conv2d(PadForPooling()(planes), filters), 2), expected)


def test_images_grow_in_training_and_are_scored_whole(train, monkeypatch):
    seen, prepare = [], Classifier.prepare

    def spy(model, images):
        seen.append((model.training, (planes := prepare(model, images)).shape[-1]))
        return planes

    monkeypatch.setattr(Classifier, "prepare", spy)
    train(*TINY, "data.image_size=32", "trainer.epochs=4", "trainer.start_scale=0.75", "trainer.grow_share=0.5")
    assert [side for training, side in seen if training] == [24] * 3 + [28] * 3 + [32] * 6
    assert [side for training, side in seen if not training][-5:] == [32] * 5


def test_a_network_of_fixed_size_cannot_grow(train):
    train("trainer.start_scale=0.75", code=1)
    assert "trainer.start_scale" in train.result.err


def test_the_average_follows_torchs():
    layer = torch.nn.Linear(3, 2)
    ours = Average(layer, 10, {})
    theirs = AveragedModel(layer, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    theirs.update_parameters(layer)
    for step in range(10, 30):
        torch.nn.init.normal_(layer.weight)
        ours.update(step)
        theirs.update_parameters(layer)
    trained = layer.weight.clone()
    with ours.applied():
        torch.testing.assert_close(layer.weight, theirs.module.weight)
    assert torch.equal(layer.weight, trained)


def test_the_average_is_what_is_scored_and_saved(train):
    plain, averaged = (train(*TINY, f"trainer.average={share}", name=str(share)) for share in (0, 0.5))
    losses = [[row["loss"] for row in Run(folder).rows() if "loss" in row] for folder in (plain, averaged)]
    assert losses[0] == losses[1] and not torch.equal(weights(plain)["head.weight"], weights(averaged)["head.weight"])
    val = load_data(Run(averaged).recipe()).val
    loss = F.cross_entropy(classlab.load(averaged, "cpu", CONF).model(val.store[val.rows]), val.labels)
    assert summary(averaged)["val"]["loss"] == pytest.approx(loss.item(), abs=1e-5)


def stepped(start, gradient, **options):
    weight = torch.nn.Parameter(start.clone())
    weight.grad = gradient.clone()
    Muon([{"params": [weight], "hidden_matrices": True}], 0.05, **options).step()
    return weight.detach()


def test_relative_muon_keeps_the_norm_and_steps_by_a_share_of_it():
    before = 7 * torch.randn(24, 8, 3, 3, generator=torch.Generator().manual_seed(0))
    weight = stepped(before, torch.randn_like(before), relative=True)
    torch.testing.assert_close(weight.norm(), before.norm())
    assert ((weight - before).norm() / before.norm()).item() == pytest.approx(0.05, rel=0.25)


@pytest.mark.parametrize("shape", [(24, 8, 3, 3), (5, 40)])
def test_equal_rows_share_the_norm_and_keep_their_directions(shape):
    torch.manual_seed(0)
    start, gradient = (torch.randn(shape).movedim(0, -1) * torch.rand(shape[0])).movedim(-1, 0), torch.randn(shape)
    plain, equal = (stepped(start, gradient, relative=True, equal_rows=rows).flatten(1) for rows in (False, True))
    torch.testing.assert_close(equal, F.normalize(plain) * start.norm() / shape[0] ** 0.5)


@pytest.mark.parametrize("taps", [(3, 3), (2, 3), (1, 1)])
def test_smoothing_blurs_a_step_before_and_after_it_is_made_orthogonal(taps):
    def blurred(filters):
        line = 0.2 ** torch.arange(-2, 3).abs()
        planes = F.conv2d(filters.reshape(-1, 1, *taps), line.outer(line)[None, None], padding=2)
        return planes.view_as(filters) * filters.norm() / planes.norm()

    torch.manual_seed(0)
    start, gradient = torch.zeros(6, 8, *taps), torch.randn(6, 8, *taps)
    torch.testing.assert_close(stepped(start, gradient, smoothing=0.2), blurred(stepped(start, blurred(gradient))))


def test_a_soft_maximum_lies_between_the_maximum_and_the_mean():
    planes = torch.randn(4, 6, 3, 3, generator=torch.Generator().manual_seed(0))
    hard, sharp, soft, flat = (Strongest(0.5, softness)(planes) for softness in (0, 1e-4, 1, 300))
    torch.testing.assert_close(sharp, planes.amax((2, 3)) / 2, atol=2e-3, rtol=0)
    torch.testing.assert_close(flat, planes.mean((2, 3)) / 2, atol=2e-3, rtol=0)
    torch.testing.assert_close(soft, planes.exp().mean((2, 3)).log() / 2)
    assert (flat < soft).all() and (soft < hard).all()


def test_unsure_images_get_the_mean_of_six_views_everywhere(train, cli, request):
    folder = train("data.tta=true", "data.limit=2000", "data.test_limit=200")
    model, test = classlab.load(folder, "cpu").model.requires_grad_(False), load_data(Run(folder).recipe()).test
    images = test.store[test.rows]
    planes = images.permute(0, 3, 1, 2)
    padded = [tv.pad(side, 1, padding_mode="reflect") for side in (planes, tv.hflip(planes))]
    views = [tv.crop(side, start, start, 28, 28).permute(0, 2, 3, 1) for side in padded for start in (1, 0, 2)]
    logits = torch.stack([model.head(model.features(view)) for view in views])
    unsure = -logits[0].topk(2).values.diff() < SURE_MARGIN
    assert 10 < unsure.sum() < 190
    expected = torch.where(unsure, logits.mean(0), logits[0])
    torch.testing.assert_close(model(images), expected)
    for key, found in (("test", expected), ("without_tta", logits[0])):
        assert summary(folder)[key]["accuracy"] == (found.argmax(1) == test.labels).sum().item() / 200
    onnxruntime = request.getfixturevalue("onnxruntime")  # this late, so that the rest runs without it
    cli("export", folder)
    (chances,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": np.repeat(images.numpy(), 3, -1)})
    assert chances == pytest.approx(expected.softmax(1).numpy(), abs=2e-3)


@pytest.mark.parametrize("tta", [False, True])
def test_scoring_in_bf16_gives_fp32s_answers(train, tta):
    folder = train(f"data.tta={tta}", "data.limit=1000")
    model, images = classlab.load(folder, "cpu").model, load_data(recipe()).train
    exact, fast = Hardware.choose("cpu", "fp32"), Hardware.choose("cpu", "bf16")
    logits = predict_logits(model, images, exact)
    closest = lead(logits).argsort()[:300]  # most processors emulate bf16, slowly
    images, expected = images.subset(closest), logits[closest].argmax(1)
    assert not torch.equal(predict_logits(model, images, fast).argmax(1), expected)
    assert torch.equal(settled_logits(model, images, fast).argmax(1), expected)


@pytest.mark.parametrize("setting", ["optimizer.equal_rows=true", "optimizer.smoothing=0.1", "model.softness=0.5"])
def test_later_arguments_take_either_spelling_and_are_otherwise_left_out(setting):
    plain, typed, added = (
        recipe("model=speednet", "optimizer=muon", *rest) for rest in ([], [setting], [f"+{setting}"])
    )
    assert typed == added and typed.settings().keys() - plain.settings().keys() == {setting.partition("=")[0]}
    for component in (plain.model, plain.optimizer):
        assert component.implied == {name: component.parameters()[name].default for name in component.implied} != {}


def test_equal_rows_spare_pretrained_filters(train):
    train(*TINY, "optimizer=muon", "optimizer.relative=true", "optimizer.equal_rows=true", code=1)
    assert "rescales the trained filters" in train.result.err


def test_equal_rows_judge_an_earlier_runs_weights(train):
    speednet = ["model=speednet", "model.widths=[8,8]", "optimizer=muon", "optimizer.relative=true"]
    equal, frozen = [*speednet, "optimizer.equal_rows=true"], "strategy.freeze_statistics=true"
    train(*equal, "trainer.average=0.5", name="equal")
    train(*equal, "model.weights=equal", frozen, name="again")
    assert not train.result.err
    train(*speednet, "optimizer.lr=0.3", name="unequal")
    for overrides, code in (([frozen], 1), ([], 0)):
        train(*equal, "model.weights=unequal", *overrides, code=code)
        assert "rescales the trained filters" in train.result.err


@pytest.mark.parametrize(
    ("setting", "notice"),
    [("optimizer.equal_rows=true", "has no effect"), ("strategy=frozen", "AdamW trains the head")],
)
def test_a_setting_that_does_nothing_is_named(train, setting, notice):
    idle = train(*TINY, "optimizer=muon", setting)
    assert notice in train.result.out and notice in " ".join(summary(idle)["notices"])
    assert notice not in " ".join(summary(train(*TINY, "optimizer=muon", name="other"))["notices"])

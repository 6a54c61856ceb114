import argparse
import re
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import torchvision.transforms.v2.functional as tv
from helpers import noise, recipe, summary, weights, write_photos
from safetensors.torch import load_file

import classlab
from classlab import ClasslabError
from classlab.data.load import load_data
from classlab.data.split import Dataset, Split
from classlab.models.build import build_classifier
from classlab.run import Run


def build(*overrides, shape=(32, 32, 3)):
    images = torch.from_numpy(noise(20, *shape))
    return build_classifier(recipe(*overrides), Dataset(list("ab"), Split.whole(images, torch.arange(20) % 2))), images


def test_resnet18s_logits_equal_torchvisions(resnet18_weights):
    theirs = torchvision.models.resnet18().eval()
    theirs.load_state_dict(load_file(resnet18_weights))
    ours, images = build("model=resnet18", shape=(224, 224, 3))
    ours.head = theirs.fc
    preset = torchvision.models.ResNet18_Weights.IMAGENET1K_V1.transforms()
    with torch.no_grad():
        expected = theirs(tv.normalize(images[:6].permute(0, 3, 1, 2) / 255, preset.mean, preset.std))
        torch.testing.assert_close(ours(images[:6]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("side", "size", "mode"), [(32, 96, "bilinear"), (32, 64, "bicubic"), (90, 32, "bilinear")])
def test_resizing_matches_torchvision(side, size, mode):
    overrides = f"data.image_size={size}", f"data.interpolation={mode}", "data.normalize=half", "data.eval_crop=0.8"
    model, images = build(*overrides, shape=(side, side, 3))
    planes = images.permute(0, 3, 1, 2) / 127.5 - 1

    def resized(to):
        return tv.resize(planes, [to, to], torchvision.transforms.InterpolationMode(mode), antialias=side > to)

    torch.testing.assert_close(model.train().prepare(images), resized(size), atol=1e-4, rtol=0)
    torch.testing.assert_close(
        model.eval().prepare(images), tv.center_crop(resized(size * 5 // 4), size), atol=1e-4, rtol=0
    )


def test_weights_come_from_an_earlier_run(train):
    first = train(name="first")
    second = train("model.weights=first", "strategy=frozen", name="second")
    kept = {name: tensor for name, tensor in weights(first).items() if name.startswith("backbone")}
    torch.testing.assert_close({name: weights(second)[name] for name in kept}, kept, rtol=0, atol=0)
    assert "pretrained weights" in summary(second)["caveats"]
    train("model=simple_cnn", "model.weights=first", name="third", code=1)
    assert "fit simple_cnn" in train.result.err


def test_changed_settings_and_untraceable_weights_are_named(train):
    shutil.copy(train("data.interpolation=bicubic", name="first") / "model.safetensors", "copy.safetensors")
    train("model.weights=copy.safetensors", "+model.conv_activation=true", name="second")
    assert train.result.err.endswith("add: data.interpolation=bicubic\n")
    assert "copy.safetensors has no run folder" in train.result.out


@pytest.mark.parametrize(
    "split", ["data.val_fraction=0", "data.val_fraction=0.05", "data.limit=300", "data.val_from=test"]
)
def test_a_run_never_validates_on_what_its_starting_weights_trained_on(train, split):
    train(split, name="first")
    train("model.weights=first", name="second", code=1)
    remedy = re.search(r"validation images\. Set (.*?)(, or|\.$)", train.result.err, re.MULTILINE)[1]
    second = train("model.weights=first", *remedy.split(), name="second")
    assert summary(second)["data"]["fingerprints"] == summary("first")["data"]["fingerprints"]
    assert classlab.load(second / "model.safetensors").model.architecture.pretrained


@pytest.mark.parametrize(("split", "named"), [("data.val_fraction=0", True), ("data.val_from=test", False)])
def test_test_images_that_chose_the_starting_weights_are_named(train, split, named):
    train("data.val_from=test", name="first")
    assert ("were validated on" in " ".join(summary(train("model.weights=first", split))["caveats"])) == named


def test_weights_come_from_a_torchvision_file():
    theirs = torchvision.models.resnet18()
    torch.save(theirs.state_dict(), "resnet.pth")
    ours, _ = build("model=resnet18", "model.weights=resnet.pth")
    assert torch.equal(ours.backbone.layer4[1].conv2.weight, theirs.layer4[1].conv2.weight)


def test_grey_images_feed_a_pretrained_colour_model(resnet18_weights):
    chosen = recipe("model=resnet18", "data.limit=20")
    model = build_classifier(chosen, data := load_data(chosen))
    assert model.prepare(data.train.store[:2]).shape == (2, 3, 96, 96)
    assert torch.equal(model.backbone.conv1.weight, load_file(resnet18_weights)["conv1.weight"])


def test_the_sample_counts_as_part_of_fashion_mnist(train):
    config = Run(train(name="first")).config_path
    config.write_text(config.read_text().replace("name: sample", "name: fashion_mnist"))
    Run(Path("first")).update_summary(data=summary("first")["data"] | {"checksum": "the whole set's"})
    train("model.weights=first", "data.limit=300", code=1)
    assert "Set data.val_fraction=0." in train.result.err


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def scrambled(network):
    return {name: tensor + torch.rand(tensor.shape).to(tensor.dtype) for name, tensor in network.state_dict().items()}


def from_file(content, *overrides, **options):
    torch.save(content, "weights.pth")
    return build(*overrides, "model.weights=weights.pth", **options)[0].backbone.state_dict()


SAVED_AS = {
    "bare": lambda state: state,
    "tutorial": lambda state: {"epoch": 3, "model_state_dict": state, "optimizer_state_dict": {"state": {}}},
    "lightning": lambda state: {"state_dict": prefixed("model.", state) | {"loss.weight": torch.ones(2)}},
    "parallel": lambda state: prefixed("module.", state),
    "compiled": lambda state: {"model": prefixed("_orig_mod.module.", state), "args": argparse.Namespace(lr=1)},
    "averaged": lambda state: {"state_dict": {name: 0 * state[name] for name in state}, "state_dict_ema": state},
}


@pytest.mark.parametrize("model", [["model=timm", "model.name=test_resnet"], ["model=simple_cnn"]], ids=str)
@pytest.mark.parametrize("form", SAVED_AS)
def test_weights_load_however_they_were_saved(model, form):
    state = scrambled(build(*model, "model.pretrained=false")[0].backbone)
    torch.testing.assert_close(from_file(SAVED_AS[form](state), *model), state, rtol=0, atol=0)


@pytest.mark.parametrize("model", ["model=resnet18", "model=simple_cnn"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"junk": torch.ones(1)}, "lacks"),
        ({"epoch": 3, "state_dict": {}}, "lacks"),
        ({}, "no state dict"),
        (torch.ones(3), "no state dict"),
        (torch.nn.Linear(1, 1), "more than a plain state dict"),
    ],
)
def test_a_file_without_the_backbones_weights_is_refused(model, content, cause):
    with pytest.raises(ClasslabError, match=cause):
        from_file(content, model)


@pytest.mark.parametrize(
    ("saved", "wanted", "cause"),
    [
        ("resnet18", "resnet34", "lacks 80 of the backbone's tensors, such as layer1.2.conv1.weight"),
        ("resnet34", "resnet18", "deeper network, with layer1.2.conv1.weight"),
        ("resnet18", "resnet26", "size mismatch for layer1.0.conv1.weight"),
    ],
)
def test_another_networks_weights_are_refused(saved, wanted, cause):
    state = prefixed("model.", torchvision.models.get_model(saved).state_dict())
    with pytest.raises(ClasslabError, match=f"fit {wanted} .*{cause}"):
        from_file(state, "model=timm", f"model.name={wanted}")


def test_torchvisions_own_networks_take_a_file_but_not_a_deeper_ones():
    overrides = "model=timm", "model._target_=torchvision.models.resnet18"
    state = scrambled(torchvision.models.resnet18(num_classes=7))
    found = from_file(state, *overrides)
    torch.testing.assert_close(found, {name: state[name] for name in state if "fc." not in name}, rtol=0, atol=0)
    with pytest.raises(ClasslabError, match=r"deeper network, with layer1\.2\.conv1"):
        from_file(torchvision.models.resnet34().state_dict(), *overrides)
    chosen = recipe(*overrides, "model.weights=weights.pth", "data.limit=20", "model.pretrained=true")
    assert build_classifier(chosen, load_data(chosen), begun=True).backbone.layer1[1].bn1.weight.eq(1).all()


def test_a_network_that_wants_version_marks_loads_trains_and_opens(train):
    state = torchvision.models.mnasnet0_5().state_dict()
    torch.save({name: state[name] for name in state if "num_batches" not in name}, "weights.pth")
    overrides = "model=timm", "model._target_=torchvision.models.mnasnet0_5", "data.image_size=32"
    folder = train(*overrides, "model.weights=weights.pth", "strategy=frozen", "trainer.dry_run=true")
    assert torch.equal(weights(folder)["backbone.layers.0.weight"], state["layers.0.weight"])


def test_googlenet_trains_without_its_further_outputs(train):
    overrides = "model=timm", "model._target_=torchvision.models.googlenet", "model.pretrained=false"
    overrides += "data=folder", f"data.path={write_photos('photos')}", "data.image_size=32"
    train(*overrides, "trainer.dry_run=true", "+model.init_weights=false", code=1)
    assert "add +model.aux_logits=false" in train.result.err
    train(*overrides, "trainer.dry_run=true", "+model.init_weights=false", "+model.aux_logits=false")


def transformer(num_layers):
    return torchvision.models.VisionTransformer(32, 16, num_layers, 1, 8, 8)


def test_a_deeper_transformers_file_is_refused():
    overrides = "model=timm", "model._target_=test_models.transformer", "+model.num_layers=1", "data.image_size=32"
    with pytest.raises(ClasslabError, match=r"deeper network, with \S+encoder_layer_1"):
        from_file(transformer(2).state_dict(), *overrides)


def staged(depths):
    stages = (torch.nn.Sequential(*(torch.nn.Conv2d(3, 3, 1) for _ in range(depth))) for depth in depths)
    return torch.nn.Sequential(OrderedDict(stages=torch.nn.Sequential(*stages), flatten=torch.nn.Flatten()))


def test_only_a_files_last_layers_may_go_unused():
    overrides = "model=timm", "model._target_=test_models.staged", "+model.depths=[2,2]"
    state = staged([2, 3, 1]).state_dict()
    found = from_file(state, *overrides)
    assert len(found) == 8 and all(torch.equal(found[name], state[name]) for name in found)
    with pytest.raises(ClasslabError, match="deeper network"):
        from_file(staged([3, 2]).state_dict(), *overrides)


def flat(names):
    layers = {name: torch.nn.Conv2d(3, 3, 1) for name in names}
    return torch.nn.Sequential(OrderedDict(**layers, flatten=torch.nn.Flatten()))


def test_flat_names_too_may_only_go_unused_at_the_end():
    overrides = "model=timm", "model._target_=test_models.flat", "+model.names=[conv1,conv2,mix1]"
    assert len(from_file(flat(["conv1", "conv2", "mix1", "mix2"]).state_dict(), *overrides)) == 6
    with pytest.raises(ClasslabError, match="deeper network, with conv3"):
        from_file(flat(["conv1", "conv2", "conv3", "mix1"]).state_dict(), *overrides)


class HeadFirst(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.top = torch.nn.Sequential(torch.nn.LazyLinear(4), torch.nn.Linear(4, 7))
        self.features = staged([1])

    def forward(self, images):
        return self.top(self.features(images))


def test_a_files_head_is_no_skipped_layer():
    (network := HeadFirst())(torch.zeros(1, 3, 32, 32))
    found = from_file(network.state_dict(), "model=timm", "model._target_=test_models.HeadFirst", "data.image_size=32")
    assert torch.equal(found["top.0.weight"], network.top[0].weight)


def test_a_runs_checkpoint_and_a_damaged_file_are_no_starting_weights(train):
    train(f"model.weights={train(name='first')}/checkpoint.pt", code=1)
    assert "the run's folder" in train.result.err
    Path("junk.pth").write_text("hello")
    train("model=resnet18", "model.weights=junk.pth", code=1)
    assert "is damaged" in train.result.err


def test_timm_still_adapts_a_files_weights():
    state = scrambled(timm.create_model("test_vit", num_classes=7))
    overrides = "model=timm", "model.name=test_vit", "model.pretrained=false", "data.image_size=32"
    found = from_file(SAVED_AS["lightning"](state), *overrides, shape=(32, 32, 1))
    torch.testing.assert_close(found["patch_embed.proj.weight"], state["patch_embed.proj.weight"].sum(1, keepdim=True))
    assert torch.equal(found["pos_embed"], timm.layers.resample_abs_pos_embed(state["pos_embed"], [2, 2]))


def test_a_file_may_have_its_authors_names_and_no_head():
    state = scrambled(timm.create_model("test_convnext"))
    original = {name.replace("conv_dw", "dwconv"): state[name] for name in state if not name.startswith("head.")}
    found = from_file(prefixed("module.", original), "model=timm", "model.name=test_convnext")
    assert all(torch.equal(found[name], state[name]) for name in found if not name.startswith("head."))


def test_a_model_that_was_published_without_a_head_loads_quietly_from_a_file_with_one(caplog):
    state = scrambled(timm.create_model(name := "eva02_tiny_patch14_224.mim_in22k", num_classes=7))
    found = from_file(prefixed("module.", state), "model=timm", f"model.name={name}", "data.image_size=224")
    assert all(torch.equal(found[key], state[key]) for key in found) and not caplog.records


def test_the_advice_on_changed_settings_can_be_typed(train):
    train(*(speednet := ["model=speednet", "model.widths=[8,8]"]), name="hard")
    train(*speednet, "model.weights=hard", "model.softness=0.5", name="soft")
    assert train.result.err.endswith("add: model.softness=0\n")
    train(*speednet, "model.weights=soft", name="plain")
    train(*speednet, "model.weights=soft", train.result.err.split()[-1])
    assert not train.result.err

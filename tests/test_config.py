import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import CONF, ROOT, TINY, epoch_rows, recipe, summary
from hydra import initialize_config_dir
from hydra.core.global_hydra import GlobalHydra

from classlab.cli.compose import GROUPS, own_hydra
from classlab.data.split import Dataset, Split
from classlab.hardware import Hardware
from classlab.models.build import build_classifier
from classlab.training.stages import plan_stages
from classlab.training.step import Stepper
from classlab.training.team import Team


def options(*groups):
    return [f"{group}={path.stem}" for group in groups for path in sorted((ROOT / "conf" / group).glob("*.yaml"))]


@pytest.mark.parametrize("option", options("augment", "optimizer", "schedule", "strategy", "logger"))
def test_every_option_trains(train, option):
    folder = train(f"--config-dir={CONF}", "model=tiny", option, "trainer.dry_run=true")
    assert summary(folder)["status"] == "finished"


@pytest.mark.parametrize("option", options("model"))
@pytest.mark.parametrize("shape", [(28, 28, 1), (40, 48, 3)])
def test_every_model_adapts_and_takes_a_step(option, shape):
    if shape[2] == 1 and option in ("model=vgg16", "model=resnet50"):
        pytest.skip("slow, and built as resnet18 is")
    chosen = recipe(option, "model.pretrained=false", "optimizer=sgd", "optimizer.momentum=0")
    images, labels = torch.randint(256, (3, *shape), dtype=torch.uint8), torch.arange(3)
    model = build_classifier(chosen, Dataset(list("abc"), Split.whole(images, labels)))
    before = model.head.weight.clone()
    stepper = Stepper(model, plan_stages(chosen)[0], chosen, Hardware(torch.device("cpu")), Team())
    stepper.begin_epoch()
    assert stepper(images, labels, 1.0, 3)[0].isfinite()
    assert model.head.out_features == 3 and not torch.equal(before, model.head.weight)


@pytest.mark.parametrize("option", options("experiment"))
def test_every_experiment_trains(train, option, monkeypatch):
    if recipe(option).model.pretrained:  # the real architecture, without a download
        import timm

        create = timm.create_model
        monkeypatch.setattr("classlab.hub.download", lambda *_: "unused")
        monkeypatch.setattr(timm, "create_model", lambda name, **rest: create(name, **rest | {"pretrained": False}))
    folder = train(option, "data=sample", "trainer.dry_run=true", "data.batch_size=2")
    assert summary(folder)["status"] == "finished"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.lrr=1", "Did you mean optimizer.lr?"),
        ("+optimizer.lrr=1", "Did you mean optimizer.lr?"),
        ("++trainer.epoch=1", "Did you mean trainer.epochs?"),
        ("+data.batchsize=1", "Did you mean data.batch_size?"),
        ("+model.widht=1", "Did you mean model.widths?"),
        ("+seeed=1", "Did you mean seed?"),
        ("experiment=speedrun_cifar10 optimizer=sgd", "remove it with '~optimizer.iterations'"),
        ("optimizer.relative=true", "It belongs to optimizer=muon."),
        ("optimizer.momentum=0.5", "It belongs to optimizer=muon or optimizer=sgd."),
        ("optimizer.amsgrad=true", "If torch.optim.Adam takes it, write +optimizer.amsgrad."),
        ("model.scale=1", "It belongs to model=speednet."),
        ("experiment=speedrun_cifar10 model=lenet5", "model.widths=[64, 320, 512] is not valid for LeNet"),
        ("model=speednet model.widths=[]", "at least 1 item"),
        ("epochs=3", "Did you mean trainer.epochs?"),
        ("lr=3", "Did you mean optimizer.lr?"),
        ("modle=lenet5", "Did you mean model?"),
        ("optimiser.lr=1", "Did you mean optimizer.lr?"),
        ("model=lenet", "Did you mean lenet5?"),
        ("experiment=lenet5_cifar", "Did you mean lenet5_cifar10?"),
        ("model=timm model.name=resnett18", "Did you mean resnet18?"),
        ("optimizer.lr=-1", "greater than 0"),
        ("optimizer.lr=fast", "optimizer.lr=fast is not valid"),
        ("optimizer=sgd optimizer.momentum=high", "optimizer.momentum=high is not valid"),
        ("optimizer=sgd optimizer.momentum=-1", "Invalid momentum"),
        ("schedule=steplr schedule.step_size=0", "greater than 0"),
        ("trainer.epochs=0", "greater than 0"),
        ("trainer.precision=fp8", "'bf16'"),
        ("trainer.device=cuda:99", "Choose from: auto, cpu"),
        ("data.val_fraction=1", "less than 1"),
        ("strategy=frozen", "freeze the random weights"),
        ("model=resnet18 model.pretrained=false strategy=finetune", "freeze the random weights"),
        ("model=resnet18 strategy=finetune trainer.epochs=1", "two stages"),
        ("model.pretrained=true", "no pretrained weights"),
        ("model.weights=nowhere", "There is no model at"),
        ("data=folder", "data.path needs a value"),
        ("data=hub", "data.repo needs a value"),
        ("data.path=photos", "Add data=folder"),
        ("data=folder data.path=nowhere", "Check data.path"),
        ("trainer.device=gpu", "Choose from: auto, cpu, cuda"),
        ("experiment=classic_simple_cnn augment=none", "Set augment.greyscale instead"),
        ("experiment=classic_stl10_scratch augment=none", "Set augment.vflip instead"),
        ("-m experiment=classic_resnet18_finetune strategy=frozen,full", "would overrule"),
        ("-m experiment=lenet5_cifar10,lenet5_cifar10_best augment=none", "would overrule"),
        ("experiment=speedrun_cifar10 +model.softness=0.5", "leave out the +"),
        ("optimizer.smoothing=0.1", "It belongs to optimizer=muon."),
        ("seed=0,1", "with train -m"),
        ("lenet5", "KEY=VALUE"),
        ("--epochs 3", "Cannot read --epochs. Write settings as KEY=VALUE"),
        ("-m seed=0,1 --lr=0.1", "Cannot read --lr=0.1"),
        ("seed=(", "KEY=VALUE"),
        ("resume=nowhere", "is not a run"),
    ],
)
def test_mistakes_are_refused_before_any_work(cli, overrides, message):
    result = cli("train", *overrides.split(), code=1)
    assert message in result.err
    assert len(result.err.splitlines()) <= 2
    assert not Path("outputs").exists()


def test_an_argument_that_the_target_has_can_be_added(train):
    assert "amsgrad: true" in (train("+optimizer.amsgrad=true") / "config.yaml").read_text()


def test_a_targets_annotations_may_exist_only_for_type_checkers(train):
    run = train("schedule=constant", "schedule._target_=tiny_models.hinted_schedule", "+schedule.share=0.5")
    assert epoch_rows(run)[0]["lr"] == recipe().optimizer.lr / 2


def test_typed_values_outrank_every_preset():
    chosen = recipe("model=resnet18", "strategy=frozen", "data=mnist", "augment=strong", "trainer.epochs=7")
    assert (chosen.trainer.epochs, chosen.augment.erase) == (7, 0.25)
    assert plan_stages(chosen)[0].augmented


def test_digits_are_not_mirrored_by_default():
    assert recipe("data=mnist").augment.hflip == 0


def test_one_rate_moves_every_stage_and_group():
    slow, fast = (plan_stages(recipe("model=resnet18", "strategy=finetune", f"optimizer.lr={lr}")) for lr in (1, 3))
    assert [3 * slow[0].head_lr, 3 * slow[1].head_lr, 3 * slow[1].backbone_lr] == pytest.approx(
        [fast[0].head_lr, fast[1].head_lr, fast[1].backbone_lr]
    )


def test_help_and_refusals_do_not_import_torch():
    script = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules))\n"
    script += "from classlab.cli.main import main; main()"
    for arguments in (["train", "--help"], ["train", "optimizer.lrr=1"], ["predict", "--help"], ["compare", "."]):
        output = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True).stdout
        assert output.splitlines()[-1] == "False"
        assert arguments != ["train", "--help"] or "lenet5_sigmoid" in output


def test_help_lists_the_options_that_hydra_finds(cli):
    listed = dict(line.split(": ") for line in cli("train", TINY[0], "-h").out.partition("=VALUE.\n\n")[2].splitlines())
    assert listed.keys() == set(GROUPS) and "tiny" in listed["model"]
    with own_hydra(), initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        for group, options in listed.items():
            found = GlobalHydra.instance().config_loader().get_group_options(group)
            assert set(options.split(", ")) - {"tiny"} == set(found)
    assert "Check --config-dir" in cli("train", "--config-dir=nowhere", "--help", code=1).err


def test_tritons_parting_words_are_hidden_and_pythons_are_not():
    script = "import atexit, os, sys; sys.modules['triton'] = None\n"
    script += "atexit.register(os.write, 2, b'leaked 9 types'); atexit.register(divmod, 1, 0)\n"
    script += "from classlab.cli.main import main; main(['compare', '--help'])"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "ZeroDivisionError" in error and "leaked" not in error


@pytest.mark.parametrize("through_git", [False, True])
def test_an_installed_copy_trains_from_any_folder(tmp_path, through_git):
    source = tmp_path / "source"
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if through_git:
        script = "git init -q && git add . && git -c user.name=a -c user.email=a@example.org commit -qm a"
        subprocess.run(script, shell=True, cwd=source, check=True)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target=site"]
    subprocess.run([*install, f"git+file://{source}" if through_git else source], check=True)
    shutil.rmtree(source)
    script = "import classlab.__main__ as m; assert '/site/' in m.__file__; m.main()"
    command = [sys.executable, "-c", script, "train", "trainer.dry_run=true", "logger=none", "hydra.run.dir=run"]
    environment = dict(os.environ, PYTHONPATH=str(tmp_path / "site"))
    assert subprocess.run(command, env=environment, check=True, stderr=subprocess.PIPE).stderr == b""
    assert (tmp_path / "run/report.html").exists() and (tmp_path / "site/hydra_plugins/classlab_launcher.py").exists()

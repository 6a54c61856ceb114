"""These skip without a GPU. Their tolerances allow for TF32, in which NVIDIA's convolutions compute fp32."""

from pathlib import Path

import pytest
import torch
from helpers import QUIET, TINY, epoch_rows, finish, spawn, summary, write_photos

import classlab

pytestmark = pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

SHORT = ["data.limit=300", "data.batch_size=32"]


def assert_same_losses(one, other):
    for key in ("train_loss", "val_loss"):
        expected = [row[key] for row in epoch_rows(other)]
        assert [row[key] for row in epoch_rows(one)] == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize("overrides", [[], ["optimizer=muon", "augment=strong"], ["trainer.precision=fp16"]])
def test_it_learns(cli, overrides):
    cli("train", *QUIET[:2], *overrides, "hydra.run.dir=run")
    assert summary("run")["hardware"]["device"] != "cpu" and summary("run")["test"]["accuracy"] > 0.75


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_fp32_follows_the_cpu(train, optimizer):
    overrides = [f"optimizer={optimizer}", "model=lenet5_sigmoid", "augment=strong", *SHORT]
    assert_same_losses(train(*overrides, "trainer.device=auto"), train(*overrides, name="cpu"))


@needs_cuda
@pytest.mark.parametrize(
    "overrides",
    [
        "optimizer=sgd augment=strong",
        "optimizer=adamw data.balance=true trainer.precision=bf16",
        "optimizer=muon model=simple_cnn",
        "experiment=speedrun_cifar10 data=sample data.val_fraction=0.1 model.widths=[16,32] trainer.epochs=6",
        "model=timm model.name=resnet18 model.pretrained=false data.image_size=32",
        "model=timm model.name=vgg11 model.pretrained=false data.image_size=32 optimizer=sgd",
        f"{' '.join(TINY)} strategy=finetune trainer.epochs=6",  # with dropout
    ],
)
def test_graphs_follow_the_plain_steps(train, monkeypatch, overrides):
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    settings = [*SHORT, "trainer.device=cuda", *overrides.split()]
    plain = train(*settings, "trainer.graphs=false", name="plain")
    assert not replays
    assert_same_losses(train(*settings, "trainer.graphs=true"), plain)
    assert len(replays) > epoch_rows(plain)[-1]["step"] / 3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_dropout_is_seeded_on_every_device(train):
    runs = [train(*TINY, *SHORT, f"trainer.device=cuda:{index}", name=f"on-{index}") for index in (0, 1)]
    assert_same_losses(*runs)


@needs_cuda
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "muon"])
def test_a_run_goes_on_without_its_gpu(train, interrupt, monkeypatch, optimizer):
    interrupt(6)
    train("trainer.device=auto", "trainer.precision=auto", *SHORT, f"optimizer={optimizer}", code=143)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code, output = finish(spawn("resume=run"))
    assert code == 0 and summary("run")["hardware"]["device"] == "cpu", output


def test_predictions_match_the_cpus(train):
    photos = write_photos("photos")
    run = train("data=folder", "data.path=photos", "model=simple_cnn", "trainer.device=auto")
    on_gpu, on_cpu = (
        torch.stack([seen.logits for _, seen in classlab.load(run, device).look(sorted(photos.rglob("*.png")))])
        for device in ("auto", "cpu")
    )
    torch.testing.assert_close(on_gpu, on_cpu, atol=1e-2, rtol=1e-2)


@needs_cuda
def test_jobs_of_a_sweep_share_a_gpu():
    settings = [*QUIET[:2], *SHORT, "data.test_limit=50", "trainer.epochs=2"]
    code, output = finish(spawn("-m", *settings, "seed=0,1", "hydra.launcher.jobs_per_gpu=2", "hydra.sweep.dir=sweep"))
    assert code == 0, output
    devices = [summary(path.parent)["hardware"]["device"] for path in Path("sweep").glob("*/summary.json")]
    assert len(devices) == 2 and all(device.startswith("cuda") for device in devices)

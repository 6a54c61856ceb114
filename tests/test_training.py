import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import QUIET, TINY, assert_same_run, epoch_rows, recipe, summary, weights
from safetensors import safe_open
from torch import nn

import classlab
from classlab.cores import usable_cores
from classlab.data.load import load_data
from classlab.data.split import Split
from classlab.hardware import Hardware
from classlab.models.build import build_classifier
from classlab.run import Run
from classlab.training import evaluate
from classlab.training.muon import Muon, orthogonalize
from classlab.training.sampler import Sampler
from classlab.training.stages import batch_sizes, plan_stages
from classlab.training.step import Stepper
from classlab.training.team import Team


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("sgd", lambda parameters: torch.optim.SGD(parameters, 0.03, momentum=0.9, weight_decay=5e-4)),
        ("adam", lambda parameters: torch.optim.Adam(parameters, 0.002)),
        ("adamw", lambda parameters: torch.optim.AdamW(parameters, 0.002, weight_decay=0.05)),
    ],
)
def test_fp32_follows_a_plain_pytorch_loop_step_for_step(train, name, make):
    overrides = [f"optimizer={name}", "optimizer.decay_biases=true", "augment=none", "schedule.warmup=0"]
    overrides += ["data.limit=200", "data.val_fraction=0", "data.normalize=half", "trainer.label_smoothing=0.1"]
    folder = train(*overrides)

    torch.manual_seed(0)
    plain = nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(512, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    data = load_data(recipe(*overrides)).train
    images = (data.store[data.rows].permute(0, 3, 1, 2) / 255 - 0.5) / 0.5
    optimizer, losses = make(plain.parameters()), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    for epoch in range(2):
        for batch in torch.from_numpy(np.random.default_rng([0, epoch, 0]).permutation(200)).split(64):
            loss = F.cross_entropy(plain(images[batch]), data.labels[batch], label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
    assert [row["loss"] for row in Run(folder).rows() if "loss" in row] == pytest.approx(losses, abs=1e-4)
    torch.testing.assert_close(weights(folder)["head.weight"], plain[-1].weight.data, atol=2e-4, rtol=0)


def test_muon_follows_torchs_on_matrices():
    torch.manual_seed(0)
    ours, theirs = (torch.ones(24, 40, requires_grad=True) for _ in range(2))
    optimizers = [
        Muon([{"params": [ours], "hidden_matrices": True}], 0.01, 0.9, weight_decay=0.1),
        torch.optim.Muon([theirs], 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(5):
        ours.grad = torch.randn(24, 40)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.02 * (theirs - 1).norm()  # torch iterates in bf16


@pytest.mark.parametrize("iterations", [1, 3, 5, 10])
def test_muon_maps_each_singular_value_by_its_quintic_and_is_stable_in_bf16(iterations):
    torch.manual_seed(0)
    for rows, columns, decay in torch.randint(1, 60, (40, 3)).tolist():
        matrix = torch.randn(rows, 60) * torch.arange(1, 61) ** (-decay / 20) @ torch.randn(60, columns)
        left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
        values = values / values.norm()
        for _ in range(iterations):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        torch.testing.assert_close(orthogonalize(matrix.double(), iterations), left * values @ right, atol=1e-4, rtol=0)
        assert torch.linalg.matrix_norm(orthogonalize(matrix.bfloat16(), iterations).float(), 2) < 1.6


def test_the_default_run_passes_80_percent_and_writes_its_folder(cli):
    output = cli("train", "model=lenet5").out
    (folder,) = Path("outputs").iterdir()
    found = summary(folder)
    assert found["test"]["accuracy"] > 0.8 and found["status"] == "finished" and found["format"] == 1
    assert found["counts"] == {"train": 5400, "val": 600, "test": 1000}
    assert 0 < found["seconds"]["train"] < found["seconds"]["total"]
    assert "data=cifar10" in output and "wandb sync" in output and "\x1b" not in output and "\r" not in output
    assert {"config.yaml", "metrics.jsonl", "report.html", "figures", "wandb"} < {
        path.name for path in folder.iterdir()
    }
    assert torch.load(folder / "checkpoint.pt", weights_only=True)["format"] == 1
    with safe_open(folder / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["classes"]) == found["classes"]


@pytest.mark.parametrize(("keep", "best"), [("accuracy", max), ("loss", min)])
def test_weights_are_chosen_on_validation(train, keep, best):
    folder = train("trainer.epochs=8", "optimizer.lr=0.02", "schedule=constant", f"trainer.keep={keep}")
    expected = best(row[f"val_{keep}"] for row in epoch_rows(folder))
    val = load_data(Run(folder).recipe()).val
    reloaded = evaluate.score(classlab.load(folder, "cpu").model(val.store[val.rows]).detach(), val.labels)
    assert summary(folder)["val"][keep] == expected == pytest.approx(reloaded[keep], abs=1e-5)


def test_without_validation_the_last_weights_are_kept(train):
    found = summary(train("data.val_fraction=0", "trainer.track_test=true", "trainer.epochs=3"))
    assert found["best_epoch"] == 3 and found["val"] is None and found["counts"]["val"] is None
    assert found["test"]["accuracy"] == epoch_rows("run")[-1]["test_accuracy"]


def test_a_seed_gives_the_same_weights_twice_and_another_seed_does_not(train):
    one, again, other = (train(*TINY, f"seed={seed}", name=name) for seed, name in ((1, "a"), (1, "b"), (2, "c")))
    assert_same_run(one, again)
    assert not torch.equal(weights(one)["head.weight"], weights(other)["head.weight"])


@pytest.mark.parametrize(
    "overrides", [["strategy=frozen"], ["strategy=frozen", "augment=strong"], ["strategy.freeze=[0,4,5]"]]
)
def test_frozen_means_parameters_and_statistics(train, overrides):
    folder = train(*TINY, *overrides, "optimizer=adamw")
    chosen = Run(folder).recipe()
    start = build_classifier(chosen, load_data(chosen)).state_dict()
    changed = {name for name, tensor in weights(folder).items() if not torch.equal(tensor, start[name])}
    assert changed == {"head.weight", "head.bias"}


@pytest.mark.parametrize("frozen", [True, False])
def test_fine_tuning_may_keep_the_statistics_while_the_weights_train(train, frozen):
    found = weights(train(*TINY, "strategy=finetune", f"strategy.freeze_statistics={frozen}", "trainer.keep=last"))
    assert (found["backbone.5.running_mean"] == 0).all() == frozen and (found["backbone.5.bias"] != 0).any()


def test_cached_features_are_computed_once_and_change_nothing(train, cold_cache, monkeypatch):
    cached = train(*TINY, "strategy=frozen", name="cached")
    entries = {path: path.stat().st_mtime_ns for path in cold_cache.glob("features/*.bin")}
    train(*TINY, "strategy=frozen", "seed=5", "optimizer=sgd", name="again")
    assert len(entries) == 3 and entries == {
        path: path.stat().st_mtime_ns for path in cold_cache.glob("features/*.bin")
    }
    monkeypatch.setattr("classlab.training.stages.Stage.on_features", False)
    torch.testing.assert_close(weights(train(*TINY, "strategy=frozen", name="direct")), weights(cached))


def test_a_best_head_keeps_the_backbone_that_it_was_trained_on(train):
    folder = train(*TINY, "strategy=finetune", "strategy.full_lr_scale=3000", "trainer.keep=loss", "trainer.epochs=4")
    frozen = train(*TINY, "strategy=frozen", "trainer.keep=loss", name="frozen")
    assert summary(folder)["best_epoch"] <= 2
    torch.testing.assert_close(weights(folder), weights(frozen), rtol=0, atol=0)


@pytest.mark.parametrize("images", [65, 10])
def test_a_last_batch_of_one_does_not_crash_batch_norm(train, images):
    assert summary(train(*TINY, f"data.limit={images}", "data.val_fraction=0"))["counts"]["train"] == images


def test_batches_cover_every_image():
    for images, size, processes in np.random.default_rng(0).integers((8, 8, 1), (300, 70, 5), (200, 3)).tolist():
        sizes = batch_sizes(images, size, processes)
        assert sum(sizes) == images and min(sizes) >= 2 * processes


@pytest.mark.parametrize("option", ["trainer.precision=bf16", "trainer.precision=fp16", "data.balance=true"])
@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_other_precisions_and_balancing_learn(train, option, optimizer):
    rows = epoch_rows(train(*TINY, option, f"optimizer={optimizer}", "data.batch_size=16", "optimizer.lr=0.01"))
    assert rows[-1]["train_loss"] < 0.95 * math.log(10)


def test_a_dry_run_takes_one_step_of_each_stage(train):
    rows = epoch_rows(train(*TINY, "strategy=finetune", "trainer.epochs=30", "trainer.dry_run=true"))
    assert [(row["stage"], row["step"]) for row in rows] == [("head", 1), ("full", 2)]
    assert summary("run")["caveats"][-1] == "dry run: one batch"


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_a_step_stays_on_the_device_and_never_reads_it(optimizer):
    """Meta tensors refuse both to mix devices and to give a value to the host."""
    chosen = recipe("model=tiny", "augment=strong", "augment.shift=0.1", "data.image_size=40", f"optimizer={optimizer}")
    model = build_classifier(chosen, load_data(chosen)).to(device := torch.device("meta"))
    stepper = Stepper(model, plan_stages(chosen)[0], chosen, Hardware(torch.device("cpu")), Team())
    for group in stepper.optimizer.param_groups:
        group["fused"] = False  # there are no fused kernels for meta tensors
    stepper.begin_epoch()
    train = Split.whole(torch.zeros(4, 28, 28, 1, dtype=torch.uint8), torch.arange(4))
    (batch,) = Sampler(4, chosen, Hardware(device), Team(), {}).batches(train, 0, 0, 40)
    assert {output.device for output in stepper(batch.inputs, batch.labels, 1.0, 4)} == {device}


def test_a_split_reaches_its_device_whole(monkeypatch):
    class Elsewhere(str):
        type = "cuda"

    monkeypatch.setattr("classlab.data.split._free_memory", lambda _: 2**30)
    split = Split.whole(torch.rand(3000, 4), torch.arange(3000) % 7).limited(2500)
    sent = split.to(Elsewhere("cpu"))
    assert torch.equal(sent.store, split.store[split.rows]) and torch.equal(sent.rows, torch.arange(2500))


@pytest.mark.parametrize(("flags", "expected"), [("avx2 fma", "fp32"), ("avx512f avx512_bf16", "bf16")])
def test_precision_follows_the_processor(monkeypatch, flags, expected):
    monkeypatch.setattr("classlab.hardware._cpu_info", lambda _: flags)
    assert Hardware.choose("cpu").precision == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000"}, 192),
        ({"cpu.max": "800000 100000"}, 8),
        ({"jobs/7/cpu.max": "max 100000", "jobs/cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 192),
    ],
)
def test_cores_follow_affinity_and_quota(monkeypatch, files, expected):
    monkeypatch.setattr("os.process_cpu_count", lambda: 192)
    for name, text in (files | {"membership": "0::/jobs/7\n"}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert usable_cores(Path(), Path("membership")) == expected


def test_a_milestone_exits_by_its_mark(cli):
    words = ["lenet5_cifar10", "data=sample", *QUIET, "data.limit=500", "data.val_fraction=0"]
    assert re.search(r"lenet5_cifar10 +sample .* pass", cli("milestones", *words, "mark=0.1").out)
    assert "miss" in cli("milestones", *words, "mark=0.99", code=1).out


def test_a_step_has_one_rate(train):
    rows = Run(train("schedule=linear", "schedule.warmup=0", "optimizer.lr=0.006")).rows()
    assert [row["lr"] for row in rows] == pytest.approx([0.001 * (7 - row["step"]) for row in rows])

import json
import os
import pickle
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import (
    QUIET,
    ROOT,
    SMALL,
    TINY,
    assert_same_run,
    contents,
    finish,
    picture,
    spawn,
    summary,
    wait_for,
    weights,
    write_photos,
)
from safetensors import safe_open
from safetensors.torch import save_file

import classlab
from classlab import ClasslabError
from classlab.data.split import digest
from classlab.resume import require_same_photos
from classlab.run import Run
from classlab.training import trainer
from classlab.training.step import Stepper

LONG = [*TINY, *QUIET, "strategy=finetune", "trainer.epochs=12", "data.limit=2000", "data.batch_size=16"]


@pytest.fixture
def stopped(train, interrupt):
    interrupt(4)
    return train(code=143)


@pytest.mark.parametrize(
    "overrides",
    [
        "optimizer=sgd schedule=steplr strategy=full",
        "optimizer=adam schedule=cosine strategy=frozen",
        "optimizer=adamw schedule=linear strategy=finetune",
        "optimizer=muon schedule=constant strategy=finetune strategy.head_augment=true augment=strong",
        "optimizer=sgd strategy=finetune trainer.precision=fp16",
        "optimizer=muon strategy=full trainer.precision=bf16",
        "optimizer=muon optimizer.relative=true strategy=finetune trainer.average=0.5 trainer.start_scale=0.5",
        "strategy=finetune trainer.focus=0.5 data.batch_size=30 augment.alternate_flips=true",
    ],
)
def test_a_resume_is_bit_identical(train, cli, interrupt, overrides):
    overrides = [*TINY, *overrides.split(), "trainer.epochs=4"]
    whole = train(*overrides, name="whole")
    # Three steps an epoch: mid-epoch, just before the stage change, at it, just after it, and at the very end.
    interrupt(2, 5, 6, 7, 12)
    train(*overrides, code=143)
    for code in (143, 143, 143, 143, 0):
        assert summary("run")["status"] == "interrupted"
        cli("train", TINY[0], "resume=run", code=code)
    assert_same_run(whole, "run")


def test_a_signal_during_validation_loses_no_step(train, cli, interrupt):
    whole = train(*TINY, name="whole")
    interrupt(2, owner=trainer, name="predict_logits")
    train(*TINY, code=143)
    assert "after 1 epochs and 3 steps" in cli("train", TINY[0], "resume=run").out
    assert_same_run(whole, "run")


def test_real_signals_and_a_kill(cli):
    cli("train", *LONG, "hydra.run.dir=whole")
    folder = Path("my run (é, 1)")
    arguments = [*LONG, f"hydra.run.dir={folder}"]
    for epochs, number in enumerate([signal.SIGINT, signal.SIGUSR1, signal.SIGKILL, signal.SIGTERM], start=1):
        process = spawn(*arguments)
        wait_for(lambda epochs=epochs: summary(folder).get("epochs_done", 0) >= 2 * epochs)
        process.send_signal(number)
        code, output = finish(process)
        assert Run(folder).status() == "interrupted" and "Traceback" not in output
        if number != signal.SIGKILL:
            assert code == 128 + number
            arguments = shlex.split(output.splitlines()[-1])[2:]
    cli("train", *arguments)
    assert_same_run("whole", folder)


def test_the_soak_script():
    command = [sys.executable, ROOT / "scripts/soak.py", "--kills=6", "--epochs=14"]
    assert "identical" in subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_checkpoints_come_within_a_long_epoch(train, monkeypatch):
    saved = []
    monkeypatch.setattr(trainer.State, "save", lambda state, _: saved.append((state.epoch, len(state.losses))))
    train("trainer.checkpoint_minutes=0")
    assert saved == [(0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (2, 0)]


def test_a_run_without_a_checkpoint_starts_again(train, cli, stopped):
    for name in ("checkpoint.pt", "summary.json"):
        (stopped / name).unlink()
    cli("train", "resume=run")
    assert_same_run(train(name="whole"), stopped)


def test_a_finished_run_is_left_as_it_is(train, cli):
    before = contents(train())
    assert "already finished" in cli("train", "resume=run").out
    train()
    train("seed=1", code=1)
    assert "seed was 0, not 1" in train.result.err and contents("run") == before


@pytest.mark.parametrize("launcher", [[], ["hydra/launcher=local"]])
def test_a_dry_run_makes_way_for_a_real_one_but_never_the_reverse(train, launcher):
    (train("trainer.dry_run=true", "report=true") / "notes.txt").write_text("mine")
    assert finish(spawn(*SMALL, *launcher, "hydra.run.dir=run"))[0] == 0
    assert_same_run("run", train(name="whole"))
    assert "dry_run" not in summary("run")["command"] and not Path("run/report.html").exists()
    before = contents("run")
    train("trainer.dry_run=true", code=1)
    assert contents("run") == before and before[Path("run/notes.txt")] == b"mine"


def test_a_dry_run_is_kept_for_a_recipe_that_starts_from_it(train):
    before = contents(train("trainer.dry_run=true"))
    train("model.weights=run", code=1)
    assert contents("run") == before


def test_a_running_run_is_left_to_its_process(cli):
    process = spawn(*LONG, "hydra.run.dir=run")
    wait_for(lambda: summary("run").get("epochs_done"))
    process.send_signal(signal.SIGSTOP)
    before = contents("run")
    try:
        assert Run(Path("run")).status() == "running"
        assert "Another process" in cli("train", TINY[0], "resume=run", code=1).err
        assert contents("run") == before
    finally:
        process.kill()
        finish(process)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("optimizer.lr=0.1", "optimizer.lr was 0.002, not 0.1"),
        ("trainer.epochs=9", "trainer.epochs was 2, not 9"),
        ("model=simple_cnn", "another recipe"),
        ("trainer.epoch=9", "Did you mean trainer.epochs?"),
    ],
)
def test_a_changed_recipe_is_refused(cli, stopped, change, message):
    before = contents(stopped)
    assert message in cli("train", "resume=run", change, code=1).err
    assert contents(stopped) == before


def test_another_device_and_working_directory_are_fine(cli, stopped, monkeypatch):
    folder = stopped.resolve()
    monkeypatch.chdir(folder.parent.parent)
    cli("train", f"resume={folder}", "trainer.device=auto", "trainer.threads=2")
    assert summary(folder)["status"] == "finished"


def test_changed_data_is_refused_and_moved_data_is_not(train, cli, interrupt):
    write_photos("photos")
    interrupt(3)
    train("data=folder", "data.path=photos", code=143)
    before = contents("run")
    picture(99).save("photos/cat/new.png")
    assert "images or their labels have changed" in cli("train", "resume=run", code=1).err
    assert contents("run") == before
    Path("photos/cat/new.png").unlink()
    Path("photos").rename("moved")
    cli("train", "resume=run", "data.path=moved")


def test_divergence_stops_the_run(train):
    folder = train("optimizer=sgd", "optimizer.lr=1e6", "trainer.epochs=50", code=1)
    assert "diverged at step" in train.result.err and "Lower optimizer.lr" in train.result.err
    assert summary(folder)["status"] == "failed" and summary(folder)["test"] is None
    assert "Traceback" in (folder / "train.log").read_text()
    assert not (folder / "model.safetensors").exists() or all(x.isfinite().all() for x in weights(folder).values())


def test_too_little_memory(train, monkeypatch):
    monkeypatch.setattr(Stepper, "__call__", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert summary(train(code=1))["status"] == "failed"
    assert "Lower data.batch_size" in train.result.err


def test_a_full_disk_keeps_the_previous_checkpoint(train, cli, stopped):
    before = (stopped / "checkpoint.pt").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 10, limits[1]))  # the write really fails half-way
    try:
        assert "disk is full" in cli("train", "resume=run", code=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert summary(stopped)["status"] == "failed" and (stopped / "checkpoint.pt").read_bytes() == before
    cli("train", "resume=run")
    assert_same_run(train(name="whole"), stopped)


def test_a_read_only_folder(cli, tmp_path):
    (tmp_path / "locked").mkdir(mode=0o555)
    folder = "/sys/run" if os.geteuid() == 0 else tmp_path / "locked/run"  # root may write almost anywhere
    assert "hydra.run.dir" in cli("train", *SMALL, f"hydra.run.dir={folder}", code=1).err


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:1000]),
        lambda path: path.write_bytes(path.read_bytes()[:50_000] + b"flipped" + path.read_bytes()[50_007:]),
        lambda path: path.write_bytes(pickle.dumps(Trap())),
        lambda path: torch.save({"format": 1, "origin": Trap()}, path),
        lambda path: torch.save(torch.nn.Linear(2, 2).state_dict(), path),
        lambda path: torch.save(torch.zeros(3), path),
    ],
)
def test_a_damaged_or_foreign_checkpoint_is_refused(cli, stopped, damage):
    damage(stopped / "checkpoint.pt")
    assert "delete it to train" in cli("train", "resume=run", code=1).err
    assert not Path("sprung").exists()


def test_another_runs_checkpoint_is_refused(train, cli, stopped):
    shutil.copy(train("optimizer.lr=0.1", name="other") / "checkpoint.pt", stopped)
    assert "another run" in cli("train", "resume=run", code=1).err


@pytest.mark.parametrize("section", ["model", "data", "optimizer", "schedule"])
def test_a_stored_target_cannot_run_code(cli, stopped, section):
    config = yaml.safe_load((stopped / "config.yaml").read_text())
    config[section] |= {"_target_": "os.mkdir", "path" if section != "data" else "mode": "sprung"}
    (stopped / "config.yaml").write_text(yaml.safe_dump(config))
    assert "os.mkdir" in cli("train", "resume=run", code=1).err
    assert section != "data" or "os.mkdir" in cli("evaluate", "run", code=1).err
    assert not Path("sprung").exists()


def rewrite_metadata(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(
        weights(path.parent),
        path,
        metadata | {key: json.dumps(change(json.loads(metadata[key]))) for key, change in changes.items()},
    )


def test_a_model_file_cannot_run_code(train, cli):
    rewrite_metadata(
        train() / "model.safetensors", architecture=lambda old: old | {"_target_": "os.mkdir", "path": "sprung"}
    )
    for command in (["evaluate", "run"], ["predict", "run", "."], ["export", "run"]):
        assert "none of your configs names" in cli(*command, code=1).err
    torch.save(Trap(), "weights.pt")
    train("model.weights=weights.pt", name="other", code=1)
    assert not Path("sprung").exists()


@pytest.mark.parametrize("link", [".report.html.partial", "train.log", "figures/.loss.svg.partial"])
def test_a_runs_links_are_not_written_through(train, cli, link):
    Path("precious").write_text("mine")
    (train() / "figures").mkdir()
    Path("run", link).symlink_to(Path("precious").resolve())
    cli("report", "run", code=0 if "/" in link else 1)
    assert Path("precious").read_text() == "mine"


def test_changed_starting_weights_are_refused(train, cli, interrupt):
    train(name="start")
    other = train("seed=1", name="other")
    interrupt(2)
    train("model.weights=start", "strategy=frozen", code=143)
    shutil.copy(other / "model.safetensors", "start")
    assert "starts from have changed" in cli("train", "resume=run", code=1).err


def test_a_newer_format_is_refused(cli, stopped):
    rewrite_metadata(stopped / "model.safetensors", format=lambda _: 99)
    assert "Upgrade classlab" in cli("evaluate", "run", code=1).err
    torch.save({"format": 99}, stopped / "checkpoint.pt")
    assert "Upgrade classlab" in cli("train", "resume=run", code=1).err
    Run(stopped).update_summary(format=99)
    assert "Upgrade classlab" in cli("report", "run", code=1).err


@pytest.mark.parametrize("stored", sorted((ROOT / "tests/stored_runs").glob("format*")), ids=lambda path: path.name)
def test_runs_of_every_released_format_open_and_resume(cli, stored):
    shutil.copytree(stored, "runs")
    expected = summary("runs/finished")["test"]
    assert f"{expected['accuracy']:.2%}" in cli("evaluate", "runs/finished").out
    assert f"{100 * expected['accuracy']:.2f}" in cli("compare", "runs").out
    cli("report", "runs/finished")
    assert classlab.load("runs/finished").predict(picture(0))[0].label in summary("runs/finished")["classes"]
    cli("train", "resume=runs/interrupted")
    torch.testing.assert_close(weights("runs/interrupted"), weights("runs/finished"), atol=1e-3, rtol=0)


def test_a_job_keeps_its_identity_as_settings_are_added():
    assert Run(ROOT / "tests/stored_runs/format1/finished").recipe().identity() == "404b0f47b6"


def test_a_signal_while_the_average_is_swapped_out_changes_nothing(train, cli, interrupt):
    whole = train(*TINY, "trainer.average=1", name="whole")
    interrupt(2, owner=trainer.Average, name="_set")
    train(*TINY, "trainer.average=1", code=143)
    cli("train", TINY[0], "resume=run")
    assert_same_run("run", whole)


def test_a_run_whose_source_gave_its_classes_as_a_tuple_resumes(train, cli, interrupt):
    interrupt(2)
    run = train("data.limit=300", "data.batch_size=32", code=143)
    stored = torch.load(run / "checkpoint.pt")
    stored["origin"]["classes"] = digest(repr(tuple(summary(run)["classes"])))
    torch.save(stored, run / "checkpoint.pt")
    cli("train", "resume=run")
    assert summary(run)["status"] == "finished"


def test_a_finished_run_does_not_answer_for_other_photos(train, cli):
    overrides = "data=folder", f"data.path={write_photos('photos')}"
    train(*overrides, "trainer.dry_run=true")
    for _ in range(2):
        train(*overrides)
    assert "already finished" in train.result.out
    write_photos("photos", ["emu"], first=50)
    train(*overrides, code=1)
    assert "have changed since" in train.result.err and "another hydra.run.dir" in train.result.err
    assert "already finished" in cli("train", "resume=run").out


@pytest.mark.parametrize("command", ["train", "inspect"])
@pytest.mark.parametrize("name", ["report.html", "files.json", "metrics.jsonl", "figures/loss.svg"])
def test_another_programs_files_are_not_written_over(cli, command, name):
    Path("mine", name).parent.mkdir(parents=True)
    Path("mine", name).write_text("[]")
    assert f"holds {name} but no config.yaml" in cli(command, "hydra.run.dir=mine", code=1).err
    assert contents("mine") == {Path("mine", name): b"[]"}


def test_an_inspection_makes_way(train, cli):
    overrides = "data=folder", f"data.path={write_photos('photos')}"
    for _ in range(2):
        cli("inspect", *overrides, "hydra.run.dir=run")
    assert summary(train(*overrides))["status"] == "finished"


def test_an_empty_resume_starts_nothing(cli):
    assert "has no folder" in cli("train", "resume=", code=1).err and not Path("outputs").exists()


def test_a_finished_run_does_not_stand_in_once_conflicting_labels_are_put_right(train):
    photos = write_photos("photos")
    wrong = Path(shutil.copy(photos / "cat/0.png", photos / "dog/wrong.png"))
    train(*(overrides := ["data=folder", "data.path=photos"]))
    for harmless in (".DS_Store", "cat/notes.txt"):
        (photos / harmless).write_text("no picture")
    shutil.copy(photos / "cat/1.png", photos / "cat/again.png")
    train(*overrides)
    assert "already finished" in train.result.out
    wrong.unlink()
    train(*overrides, code=1)
    assert "have changed since" in train.result.err
    Path("run/config.yaml").unlink()
    train(*overrides, code=1)
    assert "but no config.yaml" in train.result.err


def test_each_finished_job_is_checked_against_the_labels_that_it_found(train):
    photos, overrides = write_photos("photos"), ["data=folder", "data.path=photos"]
    wrong = Path(shutil.copy(photos / "cat/0.png", photos / "dog/wrong.png"))
    stale = Run(train(*overrides, name="stale"))
    wrong.unlink()
    (photos / "cat/0.png").unlink()
    fresh, checked = Run(train(*overrides, name="fresh")), set()
    assert fresh.summary()["data"]["fingerprints"] == stale.summary()["data"]["fingerprints"]
    require_same_photos(fresh, fresh.recipe(), "hydra.sweep.dir", checked)
    with pytest.raises(ClasslabError, match="have changed"):
        require_same_photos(stale, stale.recipe(), "hydra.sweep.dir", checked)

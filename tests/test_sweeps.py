import csv
import io
import os
import shlex
import shutil
import signal
import statistics
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import QUIET, SMALL, TINY, assert_same_run, contents, finish, spawn, wait_for, wandb_read, write_photos

from classlab import ClasslabError
from classlab.run import Run
from classlab.sweep.local import Slot, chosen_gpus, plan_slots, visible_gpus
from classlab.sweep.results import find_runs

SLOW = [*TINY, *QUIET, "data.limit=2000", "data.batch_size=16", "trainer.epochs=10"]


def sweep(*overrides, **options):
    return spawn("-m", *overrides, "hydra.sweep.dir=sweep", "hydra.launcher.cpu_jobs=2", **options)


def runs(folder="sweep"):
    return [Run(path.parent) for path in sorted(Path(folder).glob("*/summary.json"))]


def training():
    return [run for run in runs() if run.summary().get("epochs_done") and run.summary()["status"] == "running"]


def test_slots():
    assert plan_slots(9, ["2", "5"], 2, None, 8) == [Slot(gpu, 2) for gpu in "2525"]
    assert plan_slots(2, ["0", "1", "2"], 4, None, 8) == [Slot("0", 4), Slot("1", 4)]
    assert plan_slots(2, [], 1, None, 8) == [Slot(None, 4)] * 2
    assert plan_slots(9, [], 1, 3, 2) == [Slot(None, 1)] * 3


def test_the_callers_visible_devices_are_respected(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-ab12")
    assert visible_gpus() == ["3", "GPU-ab12"] and chosen_gpus([1]) == ["GPU-ab12"]
    with pytest.raises(ClasslabError, match="no GPU number 3"):
        chosen_gpus([3])


def test_jobs_queue_for_made_up_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    Path("conf/schedule").mkdir(parents=True)
    Path("conf/schedule/spy.yaml").write_text("_target_: tiny_models.spying_schedule")
    overrides = ["--config-dir=conf", "schedule=spy", "seed=0,1,2,3,4", "hydra.launcher.gpus=[71,72]"]
    assert finish(sweep(*SMALL, *overrides))[0] == 0
    seen = [path.read_text() for path in Path().glob("device-of-*")]
    assert len(seen) == 5 and set(seen) == {"71", "72"}


def test_failures_are_listed_and_each_job_is_its_own_wandb_run():
    code, output = finish(sweep(*SMALL[1:], "optimizer.lr=1e30,1e-3", "data.image_size=28,8"))
    assert code == 1 and "3 of 4 jobs did not finish" in output and "Traceback" not in output
    assert output.count("diverged") == 1 and output.count("cannot take grey images of 8 px") == 2
    for run in runs():
        assert (run.summary().get("error") or "Saved") in run.log_path.read_text()
    logged = {
        run.status(): wandb_read("summary", run.folder / "wandb")
        for run in runs()
        if run.recipe().data.image_size == 28
    }
    assert {status: (found["state"], found["config"]["optimizer"]["lr"]) for status, found in logged.items()} == {
        "finished": ("finished", 1e-3),
        "failed": ("failed", 1e30),
    }
    assert logged["finished"]["name"] == "optimizer.lr=0.001 data.image_size=28"
    assert {run.summary()["group"] for run in runs()} == {"sweep"}


def test_jobs_keep_to_omp_num_threads():
    assert finish(sweep(*SMALL, "seed=0"))[0] == 0  # alone, it could have every core
    assert [run.summary()["hardware"]["threads"] for run in runs()] == [1]


def test_a_sweep_of_one_run_names_its_folder(train):
    train(name="runs/one")
    train("hydra/launcher=local", name="runs/one")
    assert "1 job in runs/one\n" in train.result.out


def test_one_bad_config_stops_the_sweep_before_it_starts():
    code, output = finish(sweep(*SMALL, "strategy=full,frozen"))
    assert code == 1 and "random weights" in output and not runs()


def test_a_killed_job_spares_the_rest_and_continues_later(cli):
    process = sweep(*SLOW, "seed=0,1,2")
    victim = wait_for(training)[0]
    log = str(victim.log_path.resolve())
    for child in psutil.Process(process.pid).children(recursive=True):
        if any(file.path == log for file in child.open_files()):
            child.kill()
    code, output = finish(process)
    assert code == 1 and "SIGKILL" in output and victim.status() == "failed"
    finished = {run.folder: contents(run.folder) for run in runs() if run.status() == "finished"}

    code, output = finish(sweep(*SLOW, "seed=3,2,1,0"))  # another order, and one more job
    assert code == 0 and len(runs()) == 4 and len(finished) == 2
    assert finished == {folder: contents(folder) for folder in finished}
    assert "Continuing after" in victim.log_path.read_text()
    cli("train", *SLOW, f"seed={victim.recipe().seed}", "hydra.run.dir=alone")
    assert_same_run("alone", victim.folder)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_a_sweep_checkpoints_and_leaves_no_process(number):
    process = sweep(*SLOW[:2], *SLOW[3:], "seed=0,1,2", start_new_session=True)  # with W&B and its helper
    wait_for(lambda: len(training()) == 2)
    family = psutil.Process(process.pid).children(recursive=True)
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    code, output = finish(process)
    wait_for(lambda: all(not member.is_running() or member.status() == "zombie" for member in family), 60)
    assert [run.summary()["status"] for run in runs()] == ["interrupted"] * 2 and "Traceback" not in output
    if number == signal.SIGINT:
        assert code == 130 and finish(spawn(*shlex.split(output.splitlines()[-1])[2:]))[0] == 0
        assert [run.status() for run in runs()] == ["finished"] * 3


def test_ctrl_c_during_a_sweeps_imports_is_quiet():
    process = sweep(*SLOW, "seed=0,1", start_new_session=True)

    def server_loads_torch():
        with suppress(psutil.Error):
            children = psutil.Process(process.pid).children()
            return any("libtorch" in loaded.path for child in children for loaded in child.memory_maps())

    wait_for(server_loads_torch)
    os.killpg(process.pid, signal.SIGINT)
    code, output = finish(process)
    assert code == 130 and "Traceback" not in output, output


def test_seeds_fold_however_their_device_was_named(train, cli):
    for seed, device in enumerate(["auto", "cpu"]):
        folder = train(f"seed={seed}", "trainer.device=cpu", name=f"runs/{seed}")
        config = Run(folder).config_path
        config.write_text(config.read_text().replace("device: cpu", f"device: {device}"))
    (row,) = csv.DictReader(io.StringIO(cli("compare", "runs", "--format=csv").out))
    assert "trainer.device" not in row


@pytest.fixture
def grid(cli):
    cli("train", "-m", "hydra/launcher=basic", *SMALL, "optimizer.lr=1e-5,3e-3", "seed=0,1", "hydra.sweep.dir=sweep")
    return runs()


def test_compare_tells_apart_runs_that_differ_by_an_added_argument(train, cli):
    for name, overrides in enumerate([[], ["+optimizer.amsgrad=true"], ["optimizer=sgd"]]):
        train(*overrides, name=f"runs/{name}")
    rows = list(csv.DictReader(io.StringIO(cli("compare", "runs", "--format=csv").out)))
    assert sorted(row["optimizer.amsgrad"] for row in rows) == ["", "", "true"] and "optimizer.momentum" not in rows[0]


def test_compare_takes_an_argument_at_its_default_for_one_left_out(train, cli):
    for seed, overrides in enumerate([[], ["optimizer.smoothing=0"], ["optimizer.smoothing=0.1"]]):
        train("optimizer=muon", *overrides, f"seed={seed}", name=f"runs/{seed}")
    rows = csv.DictReader(io.StringIO(cli("compare", "runs", "--format=csv").out))
    assert {row["optimizer.smoothing"]: row["n"] for row in rows} == {"0": "2", "0.1": "1"}


def test_a_lone_row_shows_what_its_sweep_varied(cli):
    cli("train", "-m", "hydra/launcher=basic", *SMALL, "data.val_fraction=0,0.2", "hydra.sweep.dir=sweep")
    rows = csv.DictReader(io.StringIO(cli("compare", "sweep", "--format=csv").out))
    assert sorted(float(row["data.val_fraction"]) for row in rows) == [0, 0.2]


@pytest.mark.parametrize("experiments", ["choice(lenet5_cifar10,lenet5_cifar10_best)", "glob(lenet5*)"])
def test_no_swept_experiment_overrules_a_typed_group(cli, experiments):
    result = cli("train", "-m", f"experiment={experiments}", "augment=none", "hydra.sweep.dir=sweep", code=1)
    assert "lenet5_cifar10_best would overrule" in result.err and not runs()


@pytest.mark.parametrize(("values", "others"), [("null,my run (1)", [None]), ("choice('my run (1)')", [])])
def test_starting_weights_can_be_swept(train, cli, values, others):
    first = train(name="my run (1)").resolve()
    cli("train", "-m", "hydra/launcher=basic", *SMALL, f"model.weights={values}", "hydra.sweep.dir=sweep")
    assert {run.recipe().model.weights for run in runs()} == {str(first), *others}


def test_compare_folds_seeds_and_ranks_on_validation(grid, cli):
    for run in grid:  # the test scores would rank the other way
        val = 0.1 * run.recipe().seed + (0.6 if run.recipe().optimizer.lr > 1e-4 else 0.2)
        run.update_summary(val={"accuracy": val, "loss": 1}, test={"accuracy": 1 - val})
    first, second = csv.DictReader(io.StringIO(cli("compare", "sweep", grid[0].folder, "--format=csv").out))
    assert (first["rank"], first["optimizer.lr"], first["n"], second["optimizer.lr"]) == ("1", "0.003", "2", "1e-05")
    expected = [0.65, statistics.stdev([0.6, 0.7]), 0.35]
    assert [float(first[key]) for key in ("val_accuracy", "val_deviation", "test_accuracy")] == pytest.approx(
        expected, abs=1e-6
    )
    assert "seed" not in first and "trainer.epochs" not in first
    assert "65.00 ± 7.07" in cli("compare", "sweep").out
    assert Path("sweep/comparison.html").read_text().count("<img") == 4


def test_compare_counts_a_repeated_seed_once(train, cli):
    for name, seed, accuracy in (("a", 0, 0.1), ("b", 0, 0.5), ("c", 1, 0.7)):
        Run(train(f"seed={seed}", name=f"runs/{name}")).update_summary(val={"accuracy": accuracy, "loss": 1})
    result = cli("compare", "runs", "--format=csv")
    (row,) = csv.DictReader(io.StringIO(result.out))
    assert (row["n"], float(row["val_accuracy"])) == ("2", 0.6)
    assert "runs/a: the same settings and seed as runs/b" in result.err


def test_other_data_is_ranked_apart_and_damage_is_named(grid, train, cli):
    train("data.limit=300", name="sweep/more")
    shutil.copytree(grid[0].folder, "sweep/damaged")
    Path("sweep/damaged/summary.json").write_text("{")
    result = cli("compare", "sweep", "--format=csv")
    assert sorted(row["rank"] for row in csv.DictReader(io.StringIO(result.out))) == ["1", "1", "2"]
    assert "damaged" in result.err and len(find_runs([Path("sweep")])) == 6


def test_every_format_escapes(train, cli):
    train("model.name='=a|b_%&<i>'", name="runs/a")
    train(name="runs/b")
    assert "'=a|b_%&<i>" in cli("compare", "runs", "--format=csv").out
    assert r"=a\|b\_%\&\<i\>" in cli("compare", "runs", "--format=markdown").out
    assert r"=a\textbar{}b\_\%\&\textless{}i\textgreater{}" in cli("compare", "runs", "--format=latex").out
    cli("compare", "runs", "--output", "page.html")
    assert "&amp;&lt;i&gt;" in Path("page.html").read_text() and "<i>" not in Path("page.html").read_text()


@pytest.mark.parametrize("launcher", ["local", "basic"])
def test_different_jobs_never_share_a_folder(train, launcher):
    before = contents(train())
    train(f"hydra/launcher={launcher}", "seed=1", code=1)
    assert "seed was 0, not 1" in train.result.err and contents("run").items() >= before.items()
    train(f"hydra/launcher={launcher}", "seed=0,1", name="two", code=1)
    assert "would share two" in train.result.err


@pytest.mark.parametrize(("old", "new"), [("cat/0.png", "dog/moved.png"), ("cat/0.png", "../gone.png"), ("dog", "fox")])
def test_results_of_photos_that_have_changed_are_not_shown_as_current(cli, cold_cache, old, new):
    photos = write_photos("photos")
    command = ["train", "-m", *SMALL, "data=folder", "data.path=photos", "hydra.sweep.dir=sweep"]
    cli(*command, "hydra/launcher=basic", "seed=0")
    before = contents(runs()[0].folder)
    (photos / old).rename(photos / new)
    result = cli(*command, "seed=1,0", code=1)
    assert (
        "have changed since" in result.err and not result.out and [contents(run.folder) for run in runs()] == [before]
    )
    (photos / new).rename(photos / old)
    shutil.rmtree(cold_cache)
    assert "1 skipped" in cli(*command, "seed=0").out


def test_lopsided_classes_are_ranked_on_balanced_accuracy(train, cli):
    write_photos("photos", ("common",), 50)
    write_photos("photos", ("rare",), 6, first=100)
    for name, plain, balanced in (("lazy", 0.9, 0.5), ("fair", 0.7, 0.8)):
        run = Run(train("data=folder", "data.path=photos", f"optimizer.lr={plain / 100}", name=f"runs/{name}"))
        run.update_summary(val={"accuracy": plain, "balanced_accuracy": balanced, "loss": 1})
    output = cli("compare", "runs").out
    assert "val balanced %" in output and "80.00" in output and "Best      runs/fair" in output
    best = next(csv.DictReader(io.StringIO(cli("compare", "runs", "--format=csv").out)))
    assert (best["folder"], float(best["val_balanced_accuracy"])) == ("runs/fair", 0.8)
    run = Run(train("data=folder", "data.path=photos", f"optimizer.lr={0.7 / 100}", "seed=1", name="again"))
    run.update_summary(val={"accuracy": 0.7, "balanced_accuracy": 0.6, "loss": 1})
    best = next(csv.DictReader(io.StringIO(cli("compare", "runs/fair", "again", "--format=csv").out)))
    assert float(best["val_balanced_deviation"]) == pytest.approx(0.02**0.5, abs=1e-6)
    write_photos("photos", ("rare",), 6, first=200)
    train("data=folder", "data.path=photos", name="runs/grown")
    assert cli("compare", "runs").out.count("optimizer.lr") == 2


@pytest.mark.parametrize("name", ["mine.csv", "mine.md", "mine.tex", "mine.html"])
def test_compare_replaces_only_comparisons(train, cli, name):
    command = ["compare", train(), f"--output={name}"]
    cli(*command)
    cli(*command)
    Path(name).write_text(text := Path(name).read_text() + "my note\n")
    assert "your corrections" in cli(*command, code=1).err and Path(name).read_text() == text
    Path(name).write_text(text := "path,label\na.jpg,cat\n")
    assert "other than a comparison" in cli(*command, code=1).err and Path(name).read_text() == text


def test_compare_may_replace_a_sweeps_own_page(cli):
    cli("train", "-m", *SMALL, "hydra/launcher=basic", "hydra.sweep.dir=sweep")
    cli("compare", "sweep", "--output=sweep/comparison.html")

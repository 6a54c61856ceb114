import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from helpers import QUIET, ROOT, TINY, assert_same_run, epoch_rows, finish, summary, wait_for, weights

import classlab
from classlab.run import Run

PLAIN = [*TINY, "model.batch_norm=false", "model.dropout=0", *QUIET[1:], "optimizer=sgd", "strategy=finetune"]
PLAIN += ["augment=strong", "data.limit=230", "data.batch_size=25", "data.test_limit=101", "trainer.epochs=4"]
LONG = [*TINY, *QUIET, "strategy=finetune", "trainer.epochs=8", "data.limit=1500", "data.batch_size=16"]


def torchrun(ranks, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", ROOT / "train.py", *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)


@pytest.mark.parametrize(("ranks", "focus"), [(2, 1), (3, 1), (2, 0.6)])
def test_ranks_match_one_process_in_one_folder(cli, ranks, focus):
    overrides = [*PLAIN, f"trainer.focus={focus}"]
    cli("train", *overrides, "logger=none", "hydra.run.dir=alone")
    code, output = finish(torchrun(ranks, *overrides))
    assert code == 0 and output.count("Saved") == 1, output
    (folder,) = Path("outputs").iterdir()
    assert len(list(folder.glob("wandb/offline-run-*"))) == 1 and summary(folder)["hardware"]["processes"] == ranks
    torch.testing.assert_close(weights(folder), weights("alone"), atol=1e-5, rtol=0)
    for key in ("train_loss", "train_accuracy", "val_loss"):
        assert [row[key] for row in epoch_rows(folder)] == pytest.approx(
            [row[key] for row in epoch_rows("alone")], abs=1e-5
        )
    confusion = Run(folder).evaluation()["confusion"]
    assert confusion == Run(Path("alone")).evaluation()["confusion"] and sum(map(sum, confusion)) == 101


def test_all_ranks_exit_when_one_stops_and_the_run_resumes_exactly():
    assert finish(torchrun(2, *LONG, "hydra.run.dir=whole"))[0] == 0
    for number, epochs, arguments in (
        (signal.SIGUSR1, 2, [*LONG, "hydra.run.dir=run"]),
        (signal.SIGKILL, 5, [TINY[0], "resume=run"]),
    ):
        process = torchrun(2, *arguments)
        wait_for(lambda epochs=epochs: summary("run").get("epochs_done", 0) >= epochs)
        ranks = psutil.Process(process.pid).children()
        ranks[-1].send_signal(number)
        code, output = finish(process)
        assert code != 0 and not any(rank.is_running() for rank in ranks)
        assert number == signal.SIGKILL or re.search(
            r"^torchrun --nproc-per-node 2 \S+train.py .* resume=run$", output, re.M
        )
    assert finish(torchrun(2, TINY[0], "resume=run"))[0] == 0
    assert_same_run("whole", "run")


def test_ranks_that_read_different_data_are_refused():
    code, output = finish(torchrun(2, *QUIET, "data._target_=tiny_models.data_by_rank"))
    assert code != 0 and "read different images" in output and "Saved" not in output


def test_a_sweep_is_refused_under_torchrun(cli, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert "torchrun is for one run" in cli("train", "-m", "seed=0,1", code=1).err and not Path("outputs").exists()


def test_an_unused_parameter_is_named_as_the_cause():
    code, output = finish(torchrun(2, *PLAIN, "logger=none", "model._target_=tiny_models.with_a_spare"))
    assert code != 0 and "every step must use all parameters" in output, output


def test_more_ranks_resume_an_epoch_that_is_a_step_shorter_for_them(cli, interrupt):
    interrupt(10)
    cli("train", *PLAIN, "data.limit=228", "logger=none", "hydra.run.dir=run", code=143)  # nine batches and 3 images
    code, output = finish(torchrun(2, TINY[0], "resume=run"))
    assert code == 0 and [row["step"] for row in epoch_rows("run")] == [9, 18, 27, 36], output


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a compiler")
def test_a_compiled_runs_weights_load_into_a_plain_model():
    overrides = [*TINY, *QUIET, "trainer.compile=true", "trainer.dry_run=true", "strategy=frozen", "augment=flip"]
    code, output = finish(torchrun(2, *overrides, "hydra.run.dir=run"))
    assert code == 0, output
    plain = classlab.load("run", config_dir=ROOT / "tests/conf").model
    assert plain.state_dict().keys() == weights("run").keys() and plain.head.weight.abs().sum() > 0

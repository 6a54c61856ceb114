"""Against a real one-node cluster, which `make test-slurm` starts and stops."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from helpers import QUIET, SMALL, TINY, assert_same_run, finish, spawn, summary, wait_for

pytestmark = pytest.mark.skipif("TEST_SLURM" not in os.environ, reason="run with: make test-slurm")

SLURM = ["hydra/launcher=slurm", "hydra.launcher.partition=test", "hydra.launcher.cpus_per_task=1"]
SLURM += ["hydra.launcher.timeout_min=10", "hydra.sweep.dir=sweep"]


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def test_a_sweep_lists_its_failure_and_finishes_the_rest():
    code, output = finish(spawn("-m", *SMALL, "optimizer.lr=1e30,1e-3", *SLURM))
    assert code == 1 and "diverged" in output and "1 of 2 jobs" in output, output
    assert sorted(summary(folder)["status"] for folder in Path("sweep").glob("lenet5*")) == ["failed", "finished"]


def test_a_bad_partition_is_a_short_error():
    code, output = finish(spawn(*SMALL, *SLURM, "hydra.launcher.partition=nowhere"))
    assert code == 1 and "Slurm refused" in output and "Traceback" not in output, output


def test_a_job_is_requeued_and_resumes_after_the_time_warning_and_after_pre_emption(cli):
    overrides = [*TINY, *QUIET, "data.limit=3000", "data.batch_size=16", "trainer.epochs=20"]
    process = spawn(*overrides, *SLURM)
    folder = wait_for(lambda: next(Path("sweep").glob("tiny*"), None))
    job = slurm("squeue", "--noheader", "--format=%i")
    for epochs, stop in ((2, ("scancel", "--signal=USR2", job)), (8, ("scontrol", "requeue", job))):
        wait_for(lambda epochs=epochs: summary(folder).get("epochs_done", 0) >= epochs)
        slurm(*stop)
        wait_for(lambda: slurm("squeue", "--noheader", "--format=%T") == "PENDING")
        assert summary(folder)["status"] == "interrupted"
        time.sleep(3)  # Slurm can drop a job that restarts within moments of its requeue
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")  # Slurm would hold it for a while
    code, output = finish(process)
    assert code == 0, output
    assert "".join(path.read_text() for path in Path("sweep/.slurm").rglob("*.out")).count("Continuing after") == 2
    cli("train", *overrides, "hydra.run.dir=alone")
    assert_same_run("alone", folder)

"""A sweep on Slurm, through hydra-submitit-launcher. A job that is stopped saves, is requeued and continues."""

import os
import secrets
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hydra.core.utils import JobReturn

from classlab.cli.launchers import check_and_run, compose_jobs
from classlab.errors import ClasslabError, first_line
from classlab.signals import Interrupted, Stop
from classlab.sweep.board import Board, SweepJob

try:
    from hydra_plugins.hydra_submitit_launcher.submitit_launcher import SlurmLauncher
except ImportError:
    raise ClasslabError("Slurm needs an extra package. In the checkout, run: pip install -e '.[slurm]'") from None

POLL_SECONDS = 2
REQUEUE_SECONDS = 15  # a job that is being requeued drops out of squeue for a moment


class Submitter(SlurmLauncher):
    def __call__(self, *arguments: Any, **named: Any) -> JobReturn:
        """Runs on the node."""
        try:
            return super().__call__(*arguments, **named)
        except Interrupted as interruption:  # the checkpoint is written by now
            if interruption.number in (signal.SIGUSR1, signal.SIGUSR2):
                signal.raise_signal(signal.SIGUSR2)  # the time limit is near, and submitit's handler requeues
            os._exit(128 + interruption.number)  # pre-empted or cancelled: leave no result, and let Slurm decide


def launch_slurm(launcher: Any, batch: Sequence[Sequence[str]], first: int, **settings: Any) -> list[JobReturn]:
    if not shutil.which("sbatch"):
        raise ClasslabError("Slurm's sbatch is not on the PATH. Run this on a login node, or leave out hydra/launcher.")
    name = f"{settings['name']}-{secrets.token_hex(3)}"
    logs = Path(launcher.config.hydra.sweep.dir, ".slurm", name)
    submitter = Submitter(**settings | {"name": name, "submitit_folder": str(logs)})
    submitter.setup(hydra_context=launcher.hydra_context, task_function=launcher.task_function, config=launcher.config)
    jobs = compose_jobs(launcher, batch, first)

    def run(distinct: list[SweepJob]) -> None:
        if queued := [job for job in distinct if job.state == "queued"]:
            _submit(submitter, [batch[jobs.index(job)] for job in queued], first)
            _watch(distinct, queued, name, logs)

    return check_and_run(launcher, jobs, run)


def _submit(submitter: Submitter, batch: list[Sequence[str]], first: int) -> None:
    # Skip submitit's own wait: it gives up at the first failure, and never ends for a killed job without accounting.
    with patch("submitit.Job.results", return_value=[None]):
        try:
            submitter.launch(batch, first)
        except (RuntimeError, NameError) as error:  # from sbatch, or for a setting that submitit does not know
            raise ClasslabError(
                f"Slurm refused the jobs: {first_line(error)}. Check the hydra.launcher settings."
            ) from error


def _watch(jobs: list[SweepJob], submitted: list[SweepJob], name: str, logs: Path) -> None:
    with Stop() as stop, Board(jobs) as board, stop.held():
        last_seen = time.monotonic()
        while True:
            if stop.received:
                subprocess.run(["scancel", "--name", name], check=False)
            queue = _queue(name)
            for index, job in enumerate(submitted if queue is not None else []):
                state, job.place = (queue or {}).get(index, ("", job.place))
                job.state = "queued" if state == "PENDING" else "running" if state else job.run.status()
            board.update()
            if queue != {}:
                last_seen = time.monotonic()
            elif all(job.state != "interrupted" for job in submitted) or time.monotonic() > last_seen + REQUEUE_SECONDS:
                break
            time.sleep(POLL_SECONDS)
        for job in submitted:
            if job.state == "interrupted" and not stop.received:
                job.run.record_failure(job.recipe, f"Slurm ended the job. Its output is in {logs}.")
                job.state = "failed"


def _queue(name: str) -> dict[int, tuple[str, str]] | None:
    """The state and node of each array task that Slurm still has; None if it does not answer."""
    command = ["squeue", "--noheader", "--array", "--name", name, "--format", "%K|%T|%N"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    tasks = (line.split("|") for line in answer.stdout.splitlines())
    return (
        None
        if answer.returncode
        else {int(index) if index.isdigit() else 0: (state, node) for index, state, node in tasks}
    )

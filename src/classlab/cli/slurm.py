"""A sweep on Slurm, through hydra-submitit-launcher. A job that is stopped saves, is requeued and continues."""

import os
import secrets
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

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
        queued = [job for job in distinct if job.state == "queued"]
        if queued:
            submission = _in_background(submitter, [batch[jobs.index(job)] for job in queued], first)
            _watch(distinct, queued, submission, name, logs)

    return check_and_run(jobs, run)


def _in_background(submitter: Submitter, batch: list[Sequence[str]], first: int) -> Future[Any]:
    # submitit's own wait gives up at the first failure, and never ends for a killed job without accounting.
    submission: Future[Any] = Future()

    def submit() -> None:
        try:
            submission.set_result(submitter.launch(batch, first))
        except Exception as error:
            submission.set_exception(error)

    threading.Thread(target=submit, daemon=True).start()
    return submission


def _watch(jobs: list[SweepJob], submitted: list[SweepJob], submission: Future[Any], name: str, logs: Path) -> None:
    with Stop() as stop, Board(jobs) as board, stop.held():
        while not any(logs.glob("*_submitted.pkl")):
            if submission.done() and (error := submission.exception()):
                raise ClasslabError(f"Slurm refused the jobs: {first_line(error)}. Check the hydra.launcher settings.")
            time.sleep(0.1)
        while (queue := _queue(name)) != {}:
            if stop.received:
                subprocess.run(["scancel", "--name", name], check=False)
            for index, job in enumerate(submitted if queue else []):
                state, job.place = (queue or {}).get(index, ("", job.place))
                job.state = "queued" if state == "PENDING" else "running" if state else job.run.status()
            board.update()
            time.sleep(POLL_SECONDS)
        for job in submitted:
            if job.run.status() == "interrupted" and not stop.received:
                job.run.record_failure(job.recipe, f"Slurm ended the job. Its output is in {logs}.")
            job.state = job.run.status()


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

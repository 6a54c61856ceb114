"""A sweep on this machine: a queue of jobs, each in its own process, over the GPUs or a share of the cores."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from unittest.mock import patch

from classlab.cores import usable_cores
from classlab.errors import ClasslabError
from classlab.memory import reuse_freed_memory
from classlab.recipe import Recipe
from classlab.signals import Interrupted, Stop
from classlab.sweep.board import Board, SweepJob

MEMORY_PER_JOB = 2 * 2**30  # only limits how many CPU jobs run at once by default
PROCESSES = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class Slot:
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it
    threads: int

    def __str__(self) -> str:
        return f"GPU {self.gpu}" if self.gpu else f"{self.threads} core{'s' * (self.threads > 1)}"


def preload(recipes: Sequence[Recipe]) -> None:
    """Start the process that jobs are forked from. It does their imports once, while we check their configs."""
    modules = ["classlab.job", "torch._dynamo", "matplotlib.figure", "matplotlib.backends.backend_svg"]
    modules += ["wandb"] * any(recipe.logger.enabled for recipe in recipes)
    modules += ["timm"] * any(recipe.model.target.endswith("timm_backbone") for recipe in recipes)
    PROCESSES.set_forkserver_preload([*modules, __name__])
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # it inherits that, or Ctrl-C would break its imports
    try:
        with patch.dict(os.environ, TTY_COMPATIBLE="0"):  # jobs write to their logs, so rich must not use colour
            forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, handler)


def visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")[:count]] if named else [str(gpu) for gpu in range(count)]


def chosen_gpus(numbers: Sequence[int | str]) -> list[str]:
    """Numbers count within the caller's CUDA_VISIBLE_DEVICES, as torch's do."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(number) for number in numbers]
    allowed = {str(place): name.strip() for place, name in enumerate(named.split(",")) if name}
    if outside := [number for number in numbers if str(number) not in allowed]:
        raise ClasslabError(f"CUDA_VISIBLE_DEVICES={named} has no GPU number {outside[0]}. Count its GPUs from 0.")
    return [allowed[str(number)] for number in numbers]


def plan_slots(jobs: int, gpus: Sequence[str], jobs_per_gpu: int, cpu_jobs: int | None, cores: int) -> list[Slot]:
    """One slot for each job that may run at once. Every GPU gets a job before any gets a second."""
    if gpus:
        places: list[str | None] = [*gpus] * jobs_per_gpu
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        places = [None] * (cpu_jobs or max(1, min(cores, memory // MEMORY_PER_JOB)))
    places = places[:jobs]
    return [Slot(place, max(1, cores // len(places))) for place in places]


def run_jobs(jobs: list[SweepJob], gpus: Sequence[str] | None, jobs_per_gpu: int, cpu_jobs: int | None) -> None:
    """Run the queued jobs. A stop signal checkpoints those that are running, and then raises `Interrupted`."""
    from classlab.hardware import choose_device

    queue = deque(job for job in jobs if job.state == "queued")
    devices = {job.recipe.trainer.device for job in queue}
    if gpus is None:
        gpus = visible_gpus() if devices & {"auto", "cuda"} else []
    if not gpus and any(choose_device(device).type != "cpu" for device in devices):
        cpu_jobs = jobs_per_gpu  # they all share one device, such as Apple's
    free = deque(plan_slots(len(queue), gpus, jobs_per_gpu, cpu_jobs, usable_cores()))
    running: dict[BaseProcess, tuple[SweepJob, Slot]] = {}

    def collect() -> None:
        wait([process.sentinel for process in running], timeout=0.25)
        for process in [process for process in running if process.exitcode is not None]:
            job, slot = running.pop(process)
            _settle(job, process.exitcode or 0, stopping=bool(stop.received))
            free.append(slot)
        board.update()

    with Stop() as stop, Board(jobs) as board, stop.held():
        try:
            while (queue or running) and not stop.received:
                while queue and free:
                    job, slot = queue.popleft(), free.popleft()
                    process = PROCESSES.Process(target=_work, args=(job, slot))
                    try:
                        process.start()
                    except EOFError, BrokenPipeError:  # the server was stopped during its imports
                        raise ClasslabError("Could not start a job's process. Run the sweep again.") from None
                    job.state, job.place, running[process] = "running", str(slot), (job, slot)
                collect()
        finally:
            for survivor in running:
                survivor.terminate()
            while running:
                collect()


def _settle(job: SweepJob, exit_code: int, stopping: bool) -> None:
    job.state = job.run.status()
    if job.state == "interrupted" and not stopping:
        cause = signal.Signals(-exit_code).name if exit_code < 0 else f"exit code {exit_code}"
        hint = " It may have run out of memory: lower hydra.launcher.cpu_jobs or data.batch_size." * (
            cause == "SIGKILL"
        )
        job.state = "failed"
        with suppress(OSError):
            job.run.record_failure(job.recipe, f"The job was stopped by {cause}.{hint}")


def _work(job: SweepJob, slot: Slot) -> None:
    if slot.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = slot.gpu  # read when CUDA is first used, which is still to come
    import torch

    from classlab.hardware import default_threads
    from classlab.job import train

    most = default_threads()
    torch.set_num_threads(min(slot.threads, most))
    reuse_freed_memory()
    gc.freeze()  # or the collector would walk, and so copy, all that the imports made
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    job.folder.mkdir(parents=True, exist_ok=True)
    with job.run.log_path.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    try:
        train(job.recipe, job.folder, job.launch, feature_threads=None if slot.gpu else most)
    except Interrupted as interruption:
        sys.exit(128 + interruption.number)
    except ClasslabError as error:
        job.run.record_failure(job.recipe, str(error))
        sys.exit(1)
    finally:
        if "wandb" in sys.modules:  # a forked process runs no exit handlers, so W&B's helper would linger
            sys.modules["wandb"].teardown()


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

"""What the `local` and `slurm` launchers share: every job is composed and checked before the first one starts."""

from collections.abc import Callable, Sequence
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import open_dict

from classlab.checks import check_recipe
from classlab.cli.hydra_app import Sweep, validation_accuracy
from classlab.errors import ClasslabError
from classlab.sweep import local
from classlab.sweep.board import SweepJob
from classlab.terminal import say


def launch_local(
    launcher: Any,
    batch: Sequence[Sequence[str]],
    first: int,
    gpus: Sequence[int | str] | None,
    jobs_per_gpu: int,
    cpu_jobs: int | None,
) -> list[JobReturn]:
    for name, count in (("jobs_per_gpu", jobs_per_gpu), ("cpu_jobs", 1 if cpu_jobs is None else cpu_jobs)):
        if not isinstance(count, int) or count < 1:
            raise ClasslabError(f"hydra.launcher.{name}={count} is not valid. Give a whole number, 1 or more.")
    if isinstance(gpus, int | str):
        raise ClasslabError(f"hydra.launcher.gpus={gpus} is not valid. Give a list, such as [0,1].")
    jobs = compose_jobs(launcher, batch, first)
    local.preload([job.recipe for job in jobs])
    names = None if gpus is None else local.chosen_gpus(gpus)
    return check_and_run(launcher, jobs, lambda distinct: local.run_jobs(distinct, names, jobs_per_gpu, cpu_jobs))


def compose_jobs(launcher: Any, batch: Sequence[Sequence[str]], first: int) -> list[SweepJob]:
    sweep: Sweep = launcher.task_function.__self__
    jobs = []
    for number, overrides in enumerate(batch, first):
        config = launcher.hydra_context.config_loader.load_sweep_config(launcher.config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        jobs.append(sweep.add(config, config.hydra))
    return jobs


def check_and_run(launcher: Any, jobs: list[SweepJob], run: Callable[[list[SweepJob]], None]) -> list[JobReturn]:
    distinct = list({job.folder: job for job in jobs}.values())
    for job in distinct:
        check_recipe(job.recipe)
        if job.run.summary().get("status") == "finished":
            job.state = "skipped"
    say("Sweep", f"{len(distinct)} job{'s' * (len(distinct) > 1)} in {launcher.config.hydra.sweep.dir}")
    run(distinct)
    # To Hydra every job has completed, because it would stop at the first that has not.
    return [
        JobReturn(job.launch.overrides, status=JobStatus.COMPLETED, _return_value=validation_accuracy(job))
        for job in jobs
    ]

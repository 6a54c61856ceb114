"""One run from start to finish. Calling `train` again on the same folder continues it."""

import secrets
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from classlab import display
from classlab.crowding import giving_way
from classlab.data.load import SPLIT_RULES, load_data
from classlab.data.split import Dataset, Split, digest
from classlab.description import describe
from classlab.errors import ClasslabError, explain
from classlab.files import write_json
from classlab.hardware import Hardware, default_threads, threads
from classlab.models.build import STATISTICS_IMAGES, build_classifier, stored_size
from classlab.models.classifier import Classifier, is_unsure
from classlab.models.store import load_model, require_faithful, save_model
from classlab.provenance import Launch, git_commit, versions
from classlab.recipe import Recipe
from classlab.report.exhibits import prediction_galleries, setup_exhibits
from classlab.report.page import write_report
from classlab.resume import discard_other_dry_run, require_same_recipe
from classlab.run import Row, Run
from classlab.signals import Interrupted, Stop
from classlab.terminal import console, say, warn
from classlab.tracking import Tracker
from classlab.training.checkpoint import Mismatch, State, load_state
from classlab.training.evaluate import cached_features, confusion_matrix, predict_logits, score, settled_logits
from classlab.training.stages import plan_stages
from classlab.training.team import Team, join_team
from classlab.training.trainer import Trainer
from classlab.trust import is_trusted


def train(recipe: Recipe, folder: Path, launch: Launch, feature_threads: int | None = None) -> Run:
    """Train `recipe` in `folder`. Raises `ClasslabError` or `Interrupted`, once the folder says so too."""
    hardware = Hardware.choose(recipe.trainer.device, recipe.trainer.precision)
    hardware = replace(hardware, feature_threads=recipe.trainer.threads or feature_threads)
    with hardware.selected(), join_team(hardware.device) as team, Stop() as stop, ExitStack() as stack:
        stack.enter_context(threads(recipe.trainer.threads or default_threads()))
        stack.enter_context(giving_way(hardware.device))
        stack.enter_context(hardware.apart_from_caller())
        if team.leads:
            discard_other_dry_run(Run(folder), recipe)
        run = Run(team.leaders(folder))
        console.quiet |= not team.leads
        require_same_recipe(run, recipe)
        if team.leads and not _finished(run):
            stack.enter_context(run.claim())
            require_same_recipe(run, recipe)  # another process may have been here in between
        if team.leaders(_finished(run)):
            console.print(f"{run.folder} has already finished. Nothing was changed.")
        else:
            Job(recipe, run, launch, hardware, team, stop).execute()
    return run


def _finished(run: Run) -> bool:
    return run.summary().get("status") == "finished"


class Job:
    """Every process of a team trains; only the leader writes."""

    def __init__(self, recipe: Recipe, run: Run, launch: Launch, hardware: Hardware, team: Team, stop: Stop) -> None:
        self.recipe, self.run, self.launch = recipe, run, launch
        self.hardware, self.team, self.stop = hardware, team, stop
        self.tracker = Tracker(run)
        self._earlier = run.summary()
        earlier = self._earlier.get("seconds", {})
        self._started = time.monotonic() - earlier.get("total", 0)
        self._train_seconds = earlier.get("train", 0)
        self._epochs_shown = 0

    def execute(self) -> None:
        try:
            self._begin()
            begun = self.run if self.run.checkpoint_path.exists() else None
            data = load_data(self.recipe, stored_size(self.recipe), begun)
            self._require_same_data(data)
            model = build_classifier(self.recipe, data, begun=bool(begun)).to(self.hardware.device)
            self._fit(model, data)
            self._conclude(model, data)
        except Interrupted as interruption:
            self._abandon("interrupted", None, 128 + interruption.number)
            console.print(f"\nInterrupted. Continue with:\n{self._continuation()}")
            raise
        except Mismatch:
            if self.team.leads:
                self.run.update_summary(**self._earlier)
            raise
        except Exception as error:
            with suppress(OSError):
                self.run.log(traceback.format_exc())
            self._abandon("failed", explain(error), 1)
            foreseen = isinstance(error, ClasslabError)
            raise ClasslabError(explain(error) + f"\nDetails: {self.run.log_path}" * (not foreseen)) from error

    def _continuation(self) -> str:
        """`resume=` would refuse a `_target_` that was only typed, so then the whole command is repeated."""
        if all(is_trusted(*named, self.launch.config_dirs) for named in self.recipe.components().items()):
            return self.launch.command(f"resume={self.run.folder}")
        return self.launch.command(*self.launch.overrides, f"hydra.run.dir={self.run.folder}")

    def _begin(self) -> None:
        if not self.team.leads:
            return
        with self.stop.held():
            if not self.run.checkpoint_path.exists():
                self.run.write_recipe(self.recipe)
                self.run.files_path.unlink(missing_ok=True)  # an earlier attempt's, perhaps with other splits
            first = {
                "id": secrets.token_hex(6),
                "name": self.launch.name or self.run.folder.resolve().name,
                "group": self.launch.group,
                "command": self.launch.command(*self.launch.overrides),
                "val": None,
                "test": None,
                "mark": None if self.recipe.trainer.dry_run else self.recipe.mark,
                "versions": versions(),
                "git_commit": git_commit(),
            }
            earlier = self._earlier
            # A run that failed before its first checkpoint starts afresh, perhaps with another recipe.
            afresh = earlier.get("status") == "failed" and not self.run.checkpoint_path.exists()
            rules = {} if self.run.checkpoint_path.exists() else {"split_rules": SPLIT_RULES}
            self._record(**first | ({} if afresh else earlier) | rules | {"status": "running", "error": None})

    def _require_same_data(self, data: Dataset) -> None:
        mine = data.classes, data.fingerprints()
        if any(self.team.any(mine != self.team.leaders(mine))):
            raise ClasslabError(
                "The processes read different images or splits. Give them the same files, and seed any random split."
            )

    def _fit(self, model: Classifier, data: Dataset) -> None:
        origin = {
            "run": self.team.leaders(self.run.summary().get("id", "")),
            "weights": self._start(model),
        }
        origin |= data.fingerprints()
        origin["classes"] = digest(repr(data.classes))
        as_tuple = origin | {"classes": digest(repr(tuple(data.classes)))}  # as a stored run's source may have had them
        state = load_state(self.run, origin, as_tuple)
        trainer = Trainer(
            model,
            data,
            self.recipe,
            self.hardware,
            self.team,
            state,
            self.stop,
            self._checkpoint,
            self._epoch,
        )
        if self.team.leads:
            self.run.write_recipe(self.recipe)
            if data.files:
                write_json(self.run.files_path, data.files, indent=1)
            self.run.write_rows(state.rows)  # a kill may have come between a checkpoint and its rows
            self._record(**describe(self.recipe, model, data, self.hardware, self.team.size))
            display.show_plan(self.run.summary(), self.run)
            if state.epoch or state.losses:
                console.print(f"Continuing after {state.epoch} epochs and {len(state.losses)} steps.")
            self.tracker.start(self.recipe, self.launch, state.rows)
        try:
            trainer.fit()
        finally:  # a run that stops early still leaves its best model so far
            if self.team.leads and state.best:
                trainer.keep_best()
                save_model(model, self.run.model_path)
        best = state.epoch_rows()[state.best_epoch - 1]
        val = {key.removeprefix("val_"): value for key, value in best.items() if key.startswith("val_")}
        self._record(val=val or None, best_epoch=state.best_epoch)

    def _start(self, model: Classifier) -> str:
        """A mark of the trained weights that the run starts from, coarse enough to hold on another machine."""
        size = sum(parameter.detach().cpu().double().abs().sum().item() for parameter in model.parameters())
        return f"{size:.6g}" if self.recipe.model.starts_trained else "random"

    def _conclude(self, trained: Classifier, data: Dataset) -> None:
        """Score the model as a user will get it: read back from its file."""
        self.team.leaders(None)  # waits until the file is there
        model = load_model(self.run.model_path, trusted_target=self.recipe.model.target).to(self.hardware.device)
        name, images = list(data.splits.items())[-1]  # test, or else the nearest thing to it
        if self.team.leads and not self.recipe.model.target.startswith("classlab."):
            require_faithful(trained, model, next(images.batches(4)).to(self.hardware.device))
        views, model.views = model.views, ()
        if all(stage.on_features for stage in plan_stages(self.recipe)):
            exact = replace(self.hardware, precision="fp32")
            logits = predict_logits(model, cached_features(model, images, exact), exact, self.team)
        else:
            logits = settled_logits(model, images, self.hardware, self.team)
        if views:
            if name != "train":
                self._record(without_tta=score(logits, images.labels))
            model.views, doubtful = views, is_unsure(logits).nonzero()[:, 0]
            logits[doubtful] = settled_logits(model, images.subset(doubtful), self.hardware, self.team)
        if not self.team.leads:
            return
        write_json(
            self.run.evaluation_path, {"split": name, "confusion": confusion_matrix(logits, images.labels).tolist()}
        )
        with self.stop.held():
            self._record(status="finished", **({} if name == "train" else {name: score(logits, images.labels)}))
            summary = self.run.summary()
            display.show_result(summary)
            say("Saved", f"{self.run.model_path} (epoch {summary['best_epoch']})")
            if self.recipe.report:
                self._report(model, data, images, logits)
            self.tracker.log_results(self.recipe.logger.upload_images)
            self.tracker.finish(0)
            if self.tracker.where:
                say("W&B", self.tracker.where)
            self.stop.received = 0  # too late to matter

    def _report(self, model: Classifier, data: Dataset, images: Split, logits: torch.Tensor) -> None:
        try:
            exhibits = setup_exhibits(model, data, self.recipe, STATISTICS_IMAGES)
            exhibits["galleries"] |= prediction_galleries(images, logits, data)
            write_json(self.run.exhibits_path, exhibits)
            say("Report", str(write_report(self.run)))
        except Exception as error:
            warn(
                f"The model is saved, but its report failed ({explain(error)}). Try: classlab report {self.run.folder}"
            )
            with suppress(OSError):
                self.run.log(traceback.format_exc())

    def _abandon(self, status: str, error: str | None, exit_code: int) -> None:
        with suppress(OSError):  # a full disk; `Run.status` still sees that nothing is running
            self._record(status=status, error=error)
        self.tracker.finish(exit_code)

    def _checkpoint(self, state: State) -> None:
        if self.team.leads:
            state.save(self.run.checkpoint_path)
            self.run.write_rows(state.rows)
            self._train_seconds = state.seconds + sum(row["seconds"] for row in state.epoch_rows())
            self._record(epochs_done=state.epoch)

    def _epoch(self, rows: list[Row]) -> None:
        display.show_epoch(rows[-1], with_header=not self._epochs_shown, balanced=self.recipe.data.balance)
        self._epochs_shown += 1
        self.tracker.log_rows(rows)

    def _record(self, **fields: Any) -> None:
        if self.team.leads:
            seconds = {"total": time.monotonic() - self._started, "train": self._train_seconds}
            self.run.update_summary(**fields | {"seconds": seconds})

"""Weights & Biases: online when the user is logged in, offline otherwise, and never in training's way."""

import os
import shlex
import traceback
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple
from io import BytesIO
from typing import Any

from PIL import Image

from classlab.errors import first_line
from classlab.provenance import Launch
from classlab.recipe import Recipe, flatten
from classlab.run import Row, Run
from classlab.scores import per_class
from classlab.terminal import warn

CONNECT_SECONDS, FINISH_SECONDS = 10, 60


class Tracker:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._warned: set[str] = set()
        self.client: Any = None  # the W&B run, while there is one
        self.where: str | None = None  # its address, or the command that uploads it

    def start(self, recipe: Recipe, launch: Launch, rows: list[Row]) -> None:
        """`rows` are those so far. W&B lacks the last ones after a kill, and all in a new offline file."""
        if not recipe.logger.enabled:
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with self.guarded():
            import wandb

            mode = wandb.setup(wandb.Settings(silent=True)).settings.mode  # from WANDB_MODE or `wandb offline`
            if mode == "online":
                with self.guarded("It will record offline"):
                    if wandb.login(prompt=False, verify=False):
                        self._open_online(recipe, launch)
            if self.client is None and mode != "disabled":
                self._open(recipe, launch, "offline")
                folder = shlex.quote(str(self.run.folder / "wandb"))
                self.where = f"offline; upload with: wandb sync {folder}/offline-run-*"
            if self.client and rows:
                self.log_rows(rows[self.client.step :])

    def log_rows(self, rows: list[Row]) -> None:
        if self.client:
            with self.guarded():
                for row in rows:
                    self.client.log(row)

    def log_results(self, with_images: bool) -> None:
        """The confusion matrix and the per-class table."""
        if not self.client:
            return
        import wandb

        with self.guarded():
            classes, confusion = self.run.summary()["classes"], (self.run.evaluation() or {})["confusion"]
            cells = [
                [true, predicted, images]
                for true, row in zip(classes, confusion, strict=True)
                for predicted, images in zip(classes, row, strict=True)
                if images
            ]
            columns: Any = ["Actual", "Predicted", "nPredictions"]
            fields = {name: name for name in columns}
            scores = [list(astuple(found)) for found in per_class(confusion, classes)]
            results: dict[str, Any] = {
                "confusion_matrix": wandb.plot_table("wandb/confusion_matrix/v1", wandb.Table(columns, cells), fields),
                "per_class": wandb.Table(["class", "images", "precision", "recall", "f1"], scores),
            }
            if with_images and (tiles := self.run.exhibits().get("galleries", {}).get("mistakes")):
                pictures = (Image.open(BytesIO(b64decode(tile["data"]))) for tile in tiles)
                captions = (" ".join(tile["caption"]) for tile in tiles)
                results["mistakes"] = [wandb.Image(picture, caption=next(captions)) for picture in pictures]
            self.client.log(results)

    def finish(self, exit_code: int) -> None:
        if self.client:
            with self.guarded():
                summary = self.run.summary()
                kept = ("status", "error", "val", "test", "without_tta", "seconds", "counts", "best_epoch", "caveats")
                self.client.summary.update(dict(flatten({key: summary.get(key) for key in kept})))
            with self.guarded():
                self.client.finish(exit_code)
            self.client = None

    @contextmanager
    def guarded(self, consequence: str = "The run itself is not affected") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (message := f"W&B failed: {first_line(error).rstrip('.')}. {consequence}.") not in self._warned:
                self._warned.add(message)
                warn(message)
            with suppress(OSError):
                self.run.log(traceback.format_exc())

    def _open_online(self, recipe: Recipe, launch: Launch) -> None:
        import wandb

        try:
            self._open(recipe, launch, "online")
        except Exception:
            wandb.teardown()  # frees the run's id for an offline run
            raise
        self.where = self.client.url

    def _open(self, recipe: Recipe, launch: Launch, mode: Any) -> None:
        import wandb

        summary = self.run.summary()
        self.client = wandb.init(
            id=summary["id"],
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=self.run.folder.resolve(),  # its helper process may have another working directory
            project=recipe.logger.project,
            entity=recipe.logger.entity,
            group=recipe.logger.group or summary["group"],
            name=launch.name or summary["name"],
            tags=recipe.logger.tags,
            config=recipe.to_dict(),
            save_code=False,
            reinit="create_new",
            settings=wandb.Settings(
                silent=True,
                console="off",
                disable_code=True,
                disable_git=True,
                init_timeout=CONNECT_SECONDS,
                finish_timeout=FINISH_SECONDS,
                x_save_requirements=False,
                x_disable_stats=True,
            ),
        )
        # Our own axes, because W&B's counts rows, of which some are steps and some epochs.
        self.client.define_metric("*", step_metric="epoch", step_sync=False)
        for name in ("loss", "lr"):
            self.client.define_metric(name, step_metric="step", step_sync=False)

"""The training loop. Order, augmentation and dropout follow from the seed and the step, so it resumes exactly."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from classlab.data.split import Dataset, Split
from classlab.errors import ClasslabError
from classlab.hardware import Hardware
from classlab.models.classifier import Classifier
from classlab.models.store import Weights, load_weights
from classlab.recipe import Recipe
from classlab.run import Row
from classlab.seeds import seed_generators
from classlab.signals import Interrupted, Stop
from classlab.terminal import progress
from classlab.training.average import Average
from classlab.training.checkpoint import State
from classlab.training.evaluate import cached_features, predict_logits, score
from classlab.training.sampler import Sampler
from classlab.training.schedules import rate_shares
from classlab.training.stages import Stage, frozen_layers, plan_stages, training_size
from classlab.training.step import Stepper
from classlab.training.team import Team

SYNC_SECONDS = 0.5  # how often losses are fetched from the device
STEP_ROWS = 500  # about how many points the loss curve gets


@dataclass
class Trainer:
    model: Classifier
    data: Dataset
    recipe: Recipe
    hardware: Hardware
    team: Team
    state: State
    stop: Stop
    on_checkpoint: Callable[[State], None]
    on_epoch: Callable[[list[Row]], None]

    def __post_init__(self) -> None:
        self.stages = plan_stages(self.recipe)
        self.sampler = Sampler(len(self.data.train), self.recipe, self.hardware, self.team, self.state.history)
        self.sizes = self.sampler.sizes
        del self.state.losses[len(self.sizes) :]  # fewer processes may have taken the epoch's remainder as a step
        if min(self.sizes) < self.team.size:
            raise ClasslabError(f"A batch must give each of {self.team.size} processes an image. Use fewer.")
        frozen_layers(self.model, self.stages[0], self.recipe)  # refuses a mistyped name before any training
        self._masks = _not_finite(dict(self.model.named_buffers()))  # as attention's may be, from the start
        self._load(self.state.model)
        self._saved_at = time.monotonic()

    def fit(self) -> None:
        """Train from wherever `state` stands to the end."""
        for stage in self.stages:
            if self.state.epoch < stage.end:
                self._fit_stage(stage)

    def keep_best(self) -> None:
        self._load(self.state.best)

    def _fit_stage(self, stage: Stage) -> None:
        state, device = self.state, self.hardware.device
        watched = ("train", "val", "test") if self.recipe.trainer.track_test else ("train", "val")
        splits = {name: split for name, split in self.data.splits.items() if name in watched}
        if stage.on_features:
            cached = ["train"] if self.model.views else splits  # further views need the images
            splits |= {name: cached_features(self.model, splits[name], self.hardware) for name in cached}
        splits = {name: split.to(device) for name, split in splits.items()}
        train = splits.pop("train")

        stepper = Stepper(self.model, stage, self.recipe, self.hardware, self.team, self._class_weights())
        if state.optimizer:
            stepper.optimizer.load_state_dict(state.optimizer)
        if state.scaler:
            stepper.scaler.load_state_dict(state.scaler)
        if state.best:  # the best so far may be a head, whose backbone is about to change
            state.best = self._snapshot(stage) | state.best
        shares = rate_shares(self.recipe.schedule, stage.epochs, len(self.sizes))
        trained = self.model.head if stage.backbone_lr is None else self.model
        self.average = Average(trained, self.recipe.trainer.average * len(shares), state.average)

        while state.epoch < stage.end:
            first = (state.epoch - stage.first_epoch) * len(self.sizes)
            rates = shares[first : first + len(self.sizes)]
            try:
                with self.stop.held():
                    self._train_epoch(stepper, train, rates)
                self.team.align_buffers(self.model)
                with self.average.applied():
                    self.team.align_buffers(self.model)  # each process has averaged its own statistics
                    scores = {
                        name: score(predict_logits(self.model, split, self.hardware, self.team), split.labels)
                        for name, split in splits.items()
                    }
            except Interrupted:
                self.average.restore()
                self._checkpoint(stepper)
                raise
            with self.stop.held():
                self._end_epoch(stepper, rates, scores)

    def _train_epoch(self, stepper: Stepper, train: Split, rates: list[float]) -> None:
        state, stage, size, steps = self.state, stepper.stage, self.model.preprocessing.size, len(self.sizes)
        done, first = (state.epoch - stage.first_epoch) * steps, len(state.losses)
        stepper.begin_epoch()
        pending: list[tuple[Tensor, ...]] = []
        synced_at = time.monotonic()
        crop = size if stage.augmented else None
        batches = self.sampler.batches(train, state.epoch, first, crop, for_graphs=bool(stepper.graphs))
        title = f"Epoch {state.epoch + 1}/{self.stages[-1].end}"
        with progress(title, self.sampler.length, sum(self.sizes[:first])) as advance:
            for step, (positions, inputs, labels) in enumerate(batches, first):
                self._seed_dropout(step)
                if stage.backbone_lr:
                    self.model.training_size = training_size(self.recipe, size, (done + step) / (stage.epochs * steps))
                pending.append((*stepper(inputs, labels, rates[step], self.sizes[step]), labels, positions))
                self.average.update(done + step)
                advance(self.sizes[step])

                now, last = time.monotonic(), step == steps - 1
                save_due = now - self._saved_at >= 60 * self.recipe.trainer.checkpoint_minutes and not last
                signal, save, sync = self.team.any(self.stop.received, save_due, now - synced_at > SYNC_SECONDS)
                if signal or save or sync or last:
                    self._fetch(pending)
                    state.seconds += time.monotonic() - synced_at
                    if signal:
                        self.stop.received = signal
                        return
                    if save:
                        self._checkpoint(stepper)
                    pending, synced_at = [], time.monotonic()

    def _fetch(self, pending: list[tuple[Tensor, ...]]) -> None:
        sums, *columns = zip(*pending, strict=True)
        logits, labels, positions = map(torch.cat, columns)
        for loss in self.team.total(torch.stack(sums)).tolist():
            self.state.losses.append(loss / self.sizes[len(self.state.losses)])
            self._require_finite(math.isfinite(loss))
        self.state.correct += int(self.team.total((logits.argmax(1) == labels).sum()))
        self.sampler.note(positions, logits.float(), labels)

    def _end_epoch(self, stepper: Stepper, rates: list[float], scores: dict[str, dict[str, float]]) -> None:
        state, stage, steps = self.state, stepper.stage, len(self.sizes)
        self._require_finite(all(math.isfinite(found["loss"]) for found in scores.values()))
        window = math.ceil(steps * self.stages[-1].end / STEP_ROWS)
        rows: list[Row] = [
            {
                "step": state.epoch * steps + min(start + window, steps),
                "loss": float(np.mean(state.losses[start : start + window])),
                "lr": stage.head_lr * rates[min(start + window, steps) - 1],
            }
            for start in range(0, steps, window)
        ]
        row: Row = {
            "epoch": state.epoch + 1,
            "stage": stage.name,
            "step": (state.epoch + 1) * steps,
            "lr": stage.head_lr * rates[-1],
            "train_loss": float(np.average(state.losses, weights=self.sizes)),
            "train_accuracy": state.correct / self.sampler.length,
            **{f"{name}_{key}": value for name, found in scores.items() for key, value in found.items()},
            "seconds": state.seconds,
        }
        rows.append(row)
        weights = self._snapshot(stage)
        if not state.best or self._merit(row) > self._merit(state.epoch_rows()[state.best_epoch - 1]):
            with self.average.applied():
                state.best, state.best_epoch = self._snapshot(stage) if self.average.weights else weights, row["epoch"]
        state.rows += rows
        self.sampler.end_epoch(state.epoch)
        state.epoch, state.losses, state.correct, state.seconds = state.epoch + 1, [], 0, 0.0
        self._checkpoint(stepper, weights)
        self.on_epoch(rows)

    def _merit(self, row: Row) -> tuple[float, ...]:
        keep = self.recipe.trainer.keep
        if keep == "last" or not self.data.val:
            return (row["epoch"],)
        accuracy = row["val_balanced_accuracy" if self.recipe.data.balance else "val_accuracy"]
        return (accuracy, -row["val_loss"]) if keep == "accuracy" else (-row["val_loss"],)

    def _checkpoint(self, stepper: Stepper, weights: Weights | None = None) -> None:
        self.state.model = weights or self._snapshot(stepper.stage)
        self.state.optimizer, self.state.scaler, self.state.average = None, None, {}
        live = {
            "optimizer": stepper.optimizer.state_dict(),
            "scaler": stepper.scaler.state_dict(),
            "average": self.average.weights,
        }
        self.on_checkpoint(replace(self.state, **live) if self.state.epoch < stepper.stage.end else self.state)  # type: ignore[arg-type]
        self._saved_at = time.monotonic()

    def _snapshot(self, stage: Stage) -> Weights:
        frozen = stage.backbone_lr is None
        live = self.model.head.state_dict(prefix="head.") if frozen else self.model.state_dict()
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in live.items()}
        self._require_finite(_not_finite(weights) <= self._masks)
        return weights

    def _load(self, weights: Weights) -> None:
        load_weights(self.model, self.model.state_dict() | weights)

    def _require_finite(self, finite: bool) -> None:
        if not finite:
            step = self.state.epoch * len(self.sizes) + len(self.state.losses)
            raise ClasslabError(
                f"Training diverged at step {step} (epoch {self.state.epoch + 1}): the loss or the weights are "
                f"no longer finite. Lower optimizer.lr from {self.recipe.optimizer.lr:g}, or raise schedule.warmup."
            )

    def _seed_dropout(self, step: int) -> None:
        seed = hash((self.recipe.seed, self.state.epoch, step, self.team.rank)) % 2**63  # stable for integers
        seed_generators(seed, self.hardware.device)

    def _class_weights(self) -> Tensor | None:
        if not self.recipe.data.balance:
            return None
        counts = torch.tensor(self.data.class_counts()["train"])
        return (counts.sum() / counts.count_nonzero() / counts).nan_to_num(posinf=0).to(self.hardware.device)


def _not_finite(weights: Weights) -> set[str]:
    return {name for name, tensor in weights.items() if not tensor.sum().isfinite()}

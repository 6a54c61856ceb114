"""Runs folded over their seeds and ranked on validation, with one table for each set of held-out images."""

import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from classlab.errors import ClasslabError
from classlab.recipe import flatten
from classlab.run import Run
from classlab.scores import is_lopsided

SCORES = ("val", "test")


@dataclass(frozen=True)
class Outcome:
    run: Run
    settings: dict[str, Any]
    summary: dict[str, Any]
    status: str

    @property
    def fingerprints(self) -> dict[str, str]:
        return dict(self.summary["data"]["fingerprints"])


@dataclass(frozen=True)
class Entry:
    """Runs that differ only in their seed."""

    settings: dict[str, str]  # only those that differ between runs on this data
    outcomes: list[Outcome]

    @property
    def finished(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "finished"]

    @property
    def caveats(self) -> str:
        return "; ".join(self.outcomes[0].summary.get("caveats", []))

    def values(self, section: str, key: str = "accuracy") -> list[float]:
        return [found[key] for outcome in self.finished if key in (found := outcome.summary.get(section) or {})]

    def mean(self, section: str, key: str = "accuracy") -> float | None:
        return statistics.fmean(values) if (values := self.values(section, key)) else None

    def deviation(self, section: str, key: str = "accuracy") -> float | None:
        return statistics.stdev(values) if len(values := self.values(section, key)) > 1 else None

    def best_folder(self, key: str) -> str:
        """Of the seed with the best validation score, or else the first."""
        best = max(self.finished, key=lambda outcome: (outcome.summary.get("val") or {}).get(key, 0), default=None)
        return str(best.run.folder) if best else ""


@dataclass(frozen=True)
class Ranking:
    title: str
    entries: list[Entry]  # best first, then those with no validation score
    measure: str  # "accuracy" or "balanced_accuracy"

    def rank(self, place: int) -> str:
        return "" if self.entries[place].mean("val") is None else str(place + 1)


@dataclass(frozen=True)
class Comparison:
    rankings: list[Ranking]
    problems: list[str]  # a line for each run that is left out


def find_runs(folders: Iterable[Path]) -> list[Run]:
    found = {}
    for folder in folders:
        if not folder.is_dir():
            raise ClasslabError(f"There is no folder {folder}. Give the folders of runs or sweeps.")
        for place, below, files in os.walk(folder):
            below.sort()
            if "summary.json" in files and "config.yaml" in files:
                found[os.path.realpath(place)] = Run(Path(place))
                below.clear()
    if not found:
        raise ClasslabError("No runs were found. Give the folders of runs or sweeps, such as outputs/.")
    return list(found.values())


def compare(runs: Iterable[Run]) -> Comparison:
    outcomes, by_data, problems = [], defaultdict(list), []
    for run in runs:
        try:
            recipe, summary = run.recipe(), run.summary()
            implied = {name: component.implied for name, component in recipe.components().items()}
            settings = recipe.settings() | dict(flatten(implied))
            if "hardware" in summary:  # seeds on `auto`, `cuda:0` and `cuda:1` belong in one row
                settings["trainer.device"] = summary["hardware"]["device"].partition(":")[0]
            outcomes.append(Outcome(run, settings, summary, run.status()))
        except ClasslabError as error:
            problems.append(str(error))
    latest = {_trial(outcome): outcome.run for outcome in outcomes if outcome.status == "finished"}
    tables: dict[str, str] = {}  # by fingerprints, so that the same data shares a table wherever it was read from
    for outcome in outcomes:
        if outcome.status != "finished":
            problems.append(f"{outcome.run.folder}: {outcome.status}. {outcome.summary.get('error') or ''}".strip())
        elif (repeat := latest[_trial(outcome)]) is not outcome.run:
            problems.append(f"{outcome.run.folder}: the same settings and seed as {repeat.folder}.")
            continue
        if "data" in outcome.summary:
            by_data[tables.setdefault(str(outcome.fingerprints), _scored_on(outcome))].append(outcome)
    return Comparison([_rank(same_data, by_data.values()) for same_data in by_data.values()], problems)


def _scored_on(outcome: Outcome) -> str:
    """One folder's training images may differ between runs, as copies are judged at each run's image size."""
    path, held_out = outcome.settings["data.path"], outcome.fingerprints | {"train": ""}
    return str([path, outcome.summary["classes"], held_out] if path and "val" in held_out else outcome.fingerprints)


def _trial(outcome: Outcome) -> str:
    """What two runs share if one only repeats the other, and would make the seeds' deviation look small."""
    return str([sorted((outcome.settings | {"data.path": None}).items()), outcome.fingerprints])


def differing(settings: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """Each run's values, as text, of the settings that tell the runs apart."""
    keys = list(dict.fromkeys(key for one in settings for key in one))
    varied = [key for key in keys if _varies(key, settings)]
    varied = [key for key in varied if key.replace("_target_", "name") not in set(varied) - {key}]
    return [{key.removesuffix("._target_"): _text(key, one.get(key, "")) for key in varied} for one in settings]


def _varies(key: str, settings: Sequence[dict[str, Any]]) -> bool:
    """An argument that only some choices have, always with one value, says nothing more than the choice does."""
    section = key.partition(".")[0]
    choices = [(one.get(f"{section}._target_"), one.get(f"{section}.name")) for one in settings]
    having = {choice for choice, one in zip(choices, settings, strict=True) if key in one}
    return len({str(one.get(key, "")) for choice, one in zip(choices, settings, strict=True) if choice in having}) > 1


def _text(key: str, value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(_text(key, item) for item in value)}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return value.rpartition(".")[2] if key.endswith("_target_") else str(value)


def _measure(outcomes: list[Outcome]) -> str:
    lopsided = is_lopsided(outcomes[0].summary["data"]["class_counts"]["train"])
    balanced = lopsided or any(outcome.settings["data.balance"] for outcome in outcomes)
    return "balanced_accuracy" if balanced else "accuracy"


def _columns(outcomes: list[Outcome]) -> list[dict[str, str]]:
    """A table's data is the same, wherever it was read from."""
    return differing([outcome.settings | {"seed": None, "data.path": None} for outcome in outcomes])


def _rank(outcomes: list[Outcome], tables: Iterable[list[Outcome]]) -> Ranking:
    # A lone row would have no columns. So it gets those of its folder's other tables, or else of its sweep's.
    path, sweep = outcomes[0].settings["data.path"], outcomes[0].summary.get("group")
    elsewhere = [other for table in tables if table is not outcomes for other in table]
    shown = _columns(outcomes + [other for other in elsewhere if path and other.settings["data.path"] == path])
    if sweep and not shown[0]:
        shown = _columns(outcomes + [other for other in elsewhere if other.summary.get("group") == sweep])
    same_training = len({outcome.fingerprints["train"] for outcome in outcomes}) == 1
    entries: dict[str, Entry] = {}
    for settings, outcome in zip(shown, outcomes, strict=False):
        if not same_training:
            settings["train"] = f"{outcome.summary['counts']['train']:,} (data {outcome.fingerprints['train'][:4]})"
        entries.setdefault(str(settings), Entry(settings, [])).outcomes.append(outcome)
    measure = _measure(outcomes)
    ranked = sorted(
        entries.values(),
        key=lambda entry: (-(entry.mean("val", measure) or 0), entry.mean("val", "loss") or float("inf")),
    )
    summary = outcomes[0].summary
    shared = {name: digest for name, digest in outcomes[0].fingerprints.items() if same_training or name != "train"}
    counts = ", ".join(f"{summary['counts'][name]:,} {name}" for name in shared)
    fingerprint = "".join(digest[:2] for digest in shared.values())
    return Ranking(f"{summary['data']['name']} ({counts}; data {fingerprint})", ranked, measure)

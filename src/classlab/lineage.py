"""The runs behind a set of weights, and so the images that those weights have trained on."""

from dataclasses import dataclass
from pathlib import Path

from classlab.run import Run


@dataclass(frozen=True)
class Lineage:
    runs: list[Run]  # the weights' own run, then the one that it started from, and so on
    untraced: str | None  # the earliest weights, if they have no run folder

    @classmethod
    def of(cls, weights: str | None) -> Lineage:
        runs: list[Run] = []
        while weights:
            path = Path(weights)
            run = Run(path if path.is_dir() else path.parent)
            if run in runs or not (run.config_path.exists() and run.summary_path.exists()):
                break
            runs.append(run)
            weights = run.recipe().model.weights
        return cls(runs, weights)

    def file_splits(self) -> dict[str, str]:
        """Each photo's latest split, or `train` if any of the runs trained on it."""
        splits: dict[str, str] = {}
        for run in reversed(self.runs):
            splits |= {content: split for content, split in run.file_splits().items() if splits.get(content) != "train"}
        return splits

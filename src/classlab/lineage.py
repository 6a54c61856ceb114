"""The runs behind a set of weights, and so the images that those weights have trained on."""

from dataclasses import dataclass
from pathlib import Path

from classlab.run import FileRecord, Run


@dataclass(frozen=True)
class Lineage:
    runs: list[Run]  # the weights' own run, then the one that it started from, and so on
    untraced: str | None  # the earliest weights, if they have no run folder

    @classmethod
    def of(cls, weights: str | None) -> Lineage:
        runs: list[Run] = []
        while weights:
            run = Run.around(Path(weights))
            if run in runs or not run.exists():
                break
            runs.append(run)
            weights = run.recipe().model.weights
        return cls(runs, weights)

    def files(self) -> list[list[FileRecord]]:
        return [run.files() for run in self.runs]

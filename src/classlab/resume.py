"""Whether a run may continue: it must be the same recipe. Its checkpoint knows its data and first weights."""

from pathlib import Path

from classlab.errors import ClasslabError
from classlab.recipe import Recipe
from classlab.run import FileRecord, Run

MACHINE = {"trainer.device", "trainer.compile", "trainer.graphs"}
# Files may move; a checkpoint knows their contents.
LOCATIONS = {"data.path", "model.weights"}
PAGE_MARK = b"<summary>Every setting</summary>"  # in each report.html that classlab has written


def discard_other_dry_run(run: Run, recipe: Recipe) -> None:
    """A dry run only checks a set-up, so it makes way for any other recipe that does not start from its weights."""
    if recipe.model.weights and Run.around(Path(recipe.model.weights)).folder.resolve() == run.folder.resolve():
        return
    if run.config_path.exists() and (before := run.recipe()).trainer.dry_run and before.settings() != recipe.settings():
        run.discard()


def require_vacant(run: Run) -> None:
    """A folder with no config.yaml may hold another program's files, under the names that a run writes."""
    inspected = run.report_path.is_file() and PAGE_MARK in run.report_path.read_bytes()
    ours = [run.report_path, run.files_path, *run.figures().values()] if inspected else []
    for path in run.results():
        if path.exists() and path not in ours:
            name = path.relative_to(run.folder).as_posix()
            raise ClasslabError(f"{run.folder} holds {name} but no config.yaml. Move it, or use another folder.")


def require_same_recipe(run: Run, recipe: Recipe) -> None:
    summary = run.summary()
    if not run.config_path.exists():
        return require_vacant(run)
    if summary.get("status") == "failed" and not run.checkpoint_path.exists():
        return  # there is nothing to lose, and the new recipe may be the remedy
    movable = summary.get("status") != "finished" and run.checkpoint_path.exists()
    if changes := _changes(run, recipe, MACHINE | LOCATIONS if movable else MACHINE):
        named = "; ".join(changes[:4]) + " and more" * (len(changes) > 4)
        remedy = "Leave the change out to continue it, or start a new run in another folder."
        if summary.get("status") == "finished":
            remedy = f"It has finished. Start a run in another folder; model.weights={run.folder} builds on this one."
        raise ClasslabError(f"{run.folder} holds a run with another recipe: {named}.\n{remedy}")


def has_recipe(run: Run, recipe: Recipe) -> bool:
    return run.config_path.exists() and not _changes(run, recipe, MACHINE)


def require_same_photos(run: Run, recipe: Recipe, folder_key: str, checked: set[str]) -> None:
    """A finished run of this recipe stands in for a new one only while its photos are as it found them.

    Runs that share `checked` load the same photos once.
    """
    summary = run.summary()
    if summary.get("status") != "finished" or not run.files_path.exists():
        return
    # What a run left out stays out of its fingerprints, even once conflicting labels are put right.
    then = summary["classes"], summary["data"]["fingerprints"], _labelled(run.files())
    if (key := str([recipe.data, then])) in checked:
        return
    from classlab.data.load import load_data
    from classlab.models.build import stored_size

    data = load_data(recipe, stored_size(recipe), run)
    if (data.classes, data.fingerprints(), _labelled(data.files)) != then:
        raise ClasslabError(
            f"The images or labels of {recipe.data.path} have changed since {run.folder} finished. "
            f"Put back what was there, or choose another {folder_key}."
        )
    checked.add(key)


def _labelled(files: list[FileRecord]) -> list[tuple[str, str]]:
    return sorted({(file["content"], file["label"]) for file in files if file["content"]})


def _changes(run: Run, recipe: Recipe, ignored: set[str]) -> list[str]:
    before, now = run.recipe().settings(), recipe.settings()
    changed = (key for key in sorted((before | now).keys() - ignored) if before.get(key) != now.get(key))
    return [f"{key} was {before.get(key)}, not {now.get(key)}" for key in changed]

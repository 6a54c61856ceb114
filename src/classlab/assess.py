"""A saved model's logits on labelled images: its run's held-out ones, or any others."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from classlab.crowding import giving_way
from classlab.data.decode import Unreadable
from classlab.data.load import load_data
from classlab.data.photos.history import History, Marks, was_lenient
from classlab.data.photos.listing import Photo, list_folder, no_images
from classlab.data.photos.store import thumbnail
from classlab.data.photos.table import list_table
from classlab.data.split import digest
from classlab.display import SPLIT_TITLES
from classlab.errors import ClasslabError, did_you_mean
from classlab.files import content_digest
from classlab.hardware import Hardware
from classlab.lineage import Lineage
from classlab.predictor import Predictor
from classlab.run import Run
from classlab.terminal import progress, warn
from classlab.training.evaluate import settled_logits
from classlab.trust import require_trusted


@dataclass(frozen=True)
class Assessment:
    logits: torch.Tensor
    labels: torch.Tensor
    description: str
    caveats: list[str]
    paths: list[Path]  # one for each image, where they are files


def assess_own(predictor: Predictor, run: Run, config_dirs: Sequence[Path]) -> Assessment:
    """On the run's test split or, where it has none, its validation split."""
    recipe, summary = run.local_recipe(), run.summary()
    require_trusted("data", recipe.data, config_dirs)
    shape, files = predictor.model.preprocessing.stored_shape, run.files()
    try:
        data = load_data(recipe, max(shape[:2]), run, shape)
    except ClasslabError as error:
        if files:
            raise ClasslabError(
                f"The run's images in {recipe.data.path} have moved or changed. Put them back, or add --data DIR."
            ) from error
        raise
    name, split = list(data.splits.items())[-1]
    if name == "train":
        raise ClasslabError("This run held out no images. Add --data DIR.")
    if data.classes != predictor.classes or summary["data"]["fingerprints"].get(name) != split.fingerprint:
        raise ClasslabError(
            f"The run's {SPLIT_TITLES[name]} images have changed since it trained. Put them back, or add --data DIR."
        )
    hardware = Hardware.choose(str(predictor.device), "fp32" if recipe.trainer.precision == "fp32" else "auto")
    with giving_way(hardware.device):
        logits = settled_logits(predictor.model, split, hardware)
    paths = [data.paths[row] for row in split.rows.tolist()] if data.paths else []
    return Assessment(logits, split.labels, f"the run's {SPLIT_TITLES[name]} split", summary["caveats"], paths)


def assess_files(predictor: Predictor, location: Path, run: Run | None) -> Assessment:
    """On a folder or table. Of one that is already split, only the most held-out part counts."""
    listed = _list_photos(location, run, predictor.classes)
    present = {photo.split for photo in listed if not photo.problem}
    part = next((split for split in ("test", "val") if split in present), None)
    for photo in listed:
        if photo.problem:
            warn(f"Skipped {photo.path}: {photo.problem}.")
    photos = [photo for photo in listed if not photo.problem and part in (None, photo.split)]
    index = {name: position for position, name in enumerate(predictor.classes)}
    if unknown := sorted({photo.label for photo in photos} - index.keys()):
        raise ClasslabError(f"The model has no class {unknown[0]}. {did_you_mean(unknown[0], index)}")

    lineage = Lineage.of(str(run.folder) if run else None)
    history = History(lineage.files())
    rows, labels, paths, seen, pictures = [], [], [], 0, Counter[tuple[str, str]]()
    with progress("Evaluating", len(photos)) as advance:
        for photo, (_, result) in zip(photos, predictor.look(photo.path for photo in photos), strict=True):
            advance(1)
            if isinstance(result, Unreadable):
                photo.problem = str(result)
                warn(f"Skipped {photo.path}: {result}.")
                continue
            pixels = digest(result.pixels)
            pictures[pixels, photo.label] += 1
            if pictures[pixels, photo.label] == 1:
                rows.append(result.logits)
                labels.append(index[photo.label])
                paths.append(photo.path)
                if history.runs:
                    marks = content_digest(photo.path), pixels, thumbnail(result.pixels)
                    seen += history.split(Marks(photo.path, *marks)) == "train"
    if not rows:
        raise no_images(location, listed)
    caveats = _model_caveats(predictor, run, lineage)
    caveats += [f"{seen:,} images from the model's training split"] * bool(seen)
    caveats += [f"{pictures.total() - len(pictures):,} copies left out"] * (pictures.total() > len(pictures))
    description = f"the {SPLIT_TITLES[part]} split of {location}" if part else str(location)
    return Assessment(torch.stack(rows), torch.tensor(labels), description, caveats, paths)


def _model_caveats(predictor: Predictor, run: Run | None, lineage: Lineage) -> list[str]:
    caveats = ["pretrained weights"] * predictor.model.architecture.pretrained
    caveats += ["test-time augmentation"] * bool(predictor.model.views)
    # A subset of the run's test images has no bearing on other images.
    caveats += [caveat for caveat in (run.summary().get("caveats", []) if run else []) if "test images" not in caveat]
    for unlisted in (each for each in lineage.runs if not each.files_path.exists()):
        caveats.append(f"no check for images from the {unlisted.recipe().data.name} data that it trained on")
    if not lineage.runs:
        caveats.append("no run folder to show what the model trained on")
    elif lineage.untraced:
        caveats.append(f"starting weights whose training images cannot be traced ({lineage.untraced})")
    return list(dict.fromkeys(caveats))


def _list_photos(location: Path, run: Run | None, classes: list[str]) -> list[Photo]:
    """The run's own data is read as the run read it."""
    settings, lenient = {}, False
    if run and (data := run.recipe().data).path == str(location.resolve()):
        settings, lenient = data.arguments, was_lenient(run.files())
    if not location.is_file():
        return list_folder(location, lenient, classes)
    columns = {role: settings.get(f"{role}_column") for role in ("path", "label", "split")}
    return list_table(location, columns, settings.get("encoding"), settings.get("image_folder") or "", lenient)

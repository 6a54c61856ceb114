"""Image-classification data in the parquet schema of the Hugging Face hub."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from classlab.data.decode import Shape, decode, probe
from classlab.errors import ClasslabError, did_you_mean, first_line
from classlab.terminal import progress

SPLIT_NAMES = {"train": "train", "test": "test", "validation": "val", "valid": "val", "val": "val"}


def files_by_split(names: Iterable[str], subset: str | None, where: str) -> dict[str, list[str]]:
    """Sort `[SUBSET/]SPLIT-*.parquet` and `[SUBSET/]SPLIT/*.parquet` by split."""
    subsets: dict[str, dict[str, list[str]]] = {}
    for name in sorted(name for name in names if name.endswith(".parquet")):
        path = PurePosixPath(name)
        in_folder = path.parent.name in SPLIT_NAMES
        split = path.parent.name if in_folder else re.sub(r"-\d+(-of-\d+.*)?$", "", path.stem)
        if split in SPLIT_NAMES:
            files = subsets.setdefault(str(path.parents[in_folder]), {})
            files.setdefault(SPLIT_NAMES[split], []).append(name)
    usable = {name: files for name, files in subsets.items() if "train" in files}
    if not usable:
        raise ClasslabError(
            f"{where} has no train-*.parquet files. For a hub data set in another format, "
            "try data.revision=refs/convert/parquet."
        )
    if subset is None and len(usable) == 1:
        return usable.popitem()[1]
    if subset not in usable:
        raise ClasslabError(f"Set data.subset to one folder of {where}. {did_you_mean(subset or '', usable)}")
    return usable[subset]


def survey(files: dict[str, list[Path]], label: str | None) -> dict[str, Any]:
    """The classes, each split's labels and the images' shapes, without decoding any pixels."""
    first = files["train"][0]
    label, classes = _label_column(first, label)
    values = {
        split: [value for path in paths for batch in _column(path, label) for value in batch]
        for split, paths in files.items()
    }
    # The hub marks withheld labels with -1, and such a split cannot be scored.
    values = {split: found for split, found in values.items() if split == "train" or set(found) - {-1, None}}
    known = list(range(len(classes))) if classes else sorted(set(values["train"]) - {None})
    index = {value: position for position, value in enumerate(known)}
    for split, found in values.items():
        if unknown := set(found) - set(known):
            raise ClasslabError(
                f"{files[split][0].parent} has {split} images labelled {unknown.pop()}, which is not a "
                "training class. Remove them, or choose another column with data.label."
            )
    shapes, checksums = set(), {}
    for split in values:
        hasher = xxhash.xxh3_128()
        for batch in _map_images(lambda file: (probe(file), file.getvalue()), files[split], "Checking"):
            shapes |= {shape for shape, _ in batch}
            hasher.update(b"".join(content for _, content in batch))
        checksums[split] = hasher.hexdigest()
    return {
        "classes": classes or [str(value) for value in known],
        "labels": {split: [index[value] for value in found] for split, found in values.items()},
        "shapes": sorted(shapes),
        "checksums": checksums,
    }


def pixels(paths: list[Path], shape: Shape) -> Iterator[np.ndarray]:
    return map(np.stack, _map_images(lambda file: decode(file, shape), paths, "Decoding"))


def _map_images[T](function: Callable[[BytesIO], T], paths: list[Path], verb: str) -> Iterator[list[T]]:
    with progress(f"{verb} images", sum(_open(path).metadata.num_rows for path in paths)) as advance:
        for path in paths:
            for cells in _column(path, _image_column(path)):
                try:
                    yield [function(BytesIO(cell["bytes"])) for cell in cells]
                except (OSError, TypeError) as error:
                    raise _damaged(path, error) from error
                advance(len(cells))


def _open(path: Path) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(path)
    except (pa.ArrowException, OSError) as error:
        raise _damaged(path, error) from error


def _column(path: Path, name: str) -> Iterator[list[Any]]:
    try:
        for batch in _open(path).iter_batches(256, columns=[name]):
            yield batch[name].to_pylist()
    except (pa.ArrowException, OSError, KeyError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> ClasslabError:
    return ClasslabError(f"Cannot read {path}: {first_line(error)}. Replace the file, or delete its folder.")


def _image_column(path: Path) -> str:
    for field in _open(path).schema_arrow:
        if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0:
            return field.name
    raise ClasslabError(f"{path} has no image column. Use a data set with {{bytes, path}} image cells.")


def _label_column(path: Path, label: str | None) -> tuple[str, list[str]]:
    """The label column, and its class names if the schema has them."""
    schema = _open(path).schema_arrow
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    named = {column: about["names"] for column, about in info.get("features", {}).items() if "names" in about}
    candidates = list(named) or [column for column in schema.names if column in ("label", "labels")]
    if label is None and (len(candidates) == 1 or "label" in candidates):
        label = "label" if "label" in candidates else candidates[0]
    if label is None or label not in schema.names:
        hint = did_you_mean(label or "", set(schema.names) - {_image_column(path)})
        raise ClasslabError(f"Set data.label to the label column of {path}. {hint}")
    return label, named.get(label, [])

"""Image-classification data in the parquet schema of the Hugging Face hub."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from itertools import chain, count
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from classlab.data.decode import Shape, decode, probe
from classlab.errors import ClasslabError, did_you_mean, first_line
from classlab.files import cache_folder
from classlab.terminal import progress

SPLIT_NAMES = {"train": "train", "test": "test", "validation": "val", "valid": "val", "val": "val"}
SHARD = r"-(\d+)-of-(\d+)"


def files_by_split(names: Iterable[str], subset: str | None, where: str) -> tuple[dict[str, list[str]], list[str]]:
    """`[SUBSET/]SPLIT-*.parquet` and `[SUBSET/]SPLIT/*.parquet` by split, and the subset's files of other names."""
    subsets: dict[str, dict[str, list[str]]] = {}
    others = []
    for name in sorted(name for name in names if name.endswith(".parquet")):
        path = PurePosixPath(name)
        in_folder = path.parent.name in SPLIT_NAMES
        split = path.parent.name if in_folder else re.sub(r"-\d+(-of-\d+.*)?$", "", path.stem)
        if split in SPLIT_NAMES:
            files = subsets.setdefault(str(path.parents[in_folder]), {})
            files.setdefault(SPLIT_NAMES[split], []).append(name)
        else:
            others.append(path)
    usable = {name: files for name, files in subsets.items() if "train" in files}
    if not usable:
        raise ClasslabError(
            f"{where} has no train-*.parquet or train/*.parquet files. For a hub data set in another format, "
            "try data.revision=refs/convert/parquet, or download its files and name them so."
        )
    if subset is None and len(usable) == 1:
        (subset,) = usable
    if subset is None or subset not in usable:
        raise ClasslabError(f"Set data.subset to one folder of {where}. {did_you_mean(subset or '', usable)}")
    return usable[subset], [str(path) for path in others if path.is_relative_to(subset)]


def survey(files: dict[str, list[Path]], label: str | None) -> dict[str, Any]:
    """The classes, each split's labels, the images' shapes and what is amiss, without decoding any pixels."""
    chosen, classes = _label_column(files["train"][0], label)
    known, labels = _numbered_labels(files, chosen, classes)
    hashers = {split: xxhash.xxh3_128() for split in labels}
    shapes, contents = set(), defaultdict[str, list[int]](list)
    for split, hasher in hashers.items():
        for shape, content in chain(*_map_images(_identify, files[split], "Checking", hasher)):
            shapes.add(shape)
            contents[split].append(content)
    return {
        "classes": classes or [str(value) for value in known],
        "labels": labels,
        "shapes": sorted(shapes),
        "checksums": {split: hasher.hexdigest() for split, hasher in hashers.items()},
        "notices": list(_notices(files, known, contents)),
        "flaw": next(_flaws(files, chosen, classes, is_typed=label is not None), None),
    }


def pixels(paths: list[Path], shape: Shape, checksum: str) -> Iterator[np.ndarray]:
    """`checksum` is the survey's, whose labels would not fit a newer download."""
    hasher = xxhash.xxh3_128()
    yield from map(np.stack, _map_images(lambda file: decode(file, shape), paths, "Decoding", hasher))
    if hasher.hexdigest() != checksum:
        raise ClasslabError(
            f"The images in {paths[0].parent} have changed since their labels were read. "
            f"To use the new ones, delete {cache_folder('images')}."
        )


def _numbered_labels(
    files: dict[str, list[Path]], label: str, classes: list[str]
) -> tuple[list[Any], dict[str, list[int]]]:
    """The values that stand for the classes, and each labelled split's labels as positions among those."""
    values = {split: {path: _labels(path, label) for path in paths} for split, paths in files.items()}
    present = {split: set(chain(*found.values())) for split, found in values.items()}
    known = list(range(len(classes))) if classes else sorted(present["train"] - {None})
    index = {value: position for position, value in enumerate(known)}

    def number(path: Path, row: int, value: Any) -> int:
        if value not in index:
            raise ClasslabError(
                f"Row {row} of {path} is labelled {value}, which is not a training class. "
                "Remove such rows, or choose another column with data.label."
            )
        return index[value]

    return known, {
        split: [number(path, *cell) for path, column in found.items() for cell in enumerate(column)]
        for split, found in values.items()
        if split == "train" or present[split] - {-1, None}  # the hub marks withheld labels with -1
    }


def _identify(file: BytesIO) -> tuple[Shape, int]:
    return probe(file), xxhash.xxh3_64_intdigest(file.getvalue())


def _notices(splits: Iterable[str], known: list[Any], contents: dict[str, list[int]]) -> Iterator[str]:
    yield from (f"The {split} split has no labels, and is not used." for split in splits if split not in contents)
    if -1 in known:
        yield "The label -1 is taken for a class. If it marks unlabelled images, remove them."
    in_training = set(contents["train"])
    for split, held_out in contents.items():
        if split != "train" and (copies := sum(content in in_training for content in held_out)):
            yield f"{copies:,} of the {len(held_out):,} {split} images are also in the train split."


def _flaws(files: dict[str, list[Path]], label: str, classes: list[str], is_typed: bool) -> Iterator[str]:
    first = files["train"][0]
    if not is_typed and label != "label" and "label" in _open(first).schema_arrow.names:
        yield f"Set data.label to the label column of {first}. Choose from: label, {label}."
    for split, paths in files.items():
        shards = [tuple(map(int, found.groups())) for path in paths if (found := re.search(SHARD, path.name))]
        counts = {total for _, total in shards}
        if shards and not (counts == {len(shards)} and len(set(shards)) == len(shards)):
            yield (
                f"{paths[0].parent} has {len(shards)} {split} shards, whose names count {max(counts)}. "
                "Keep one whole set, or take the -of-N out of the names of those that you want."
            )
    for path in chain(*files.values()):
        if (names := _class_names(path).get(label)) and names != classes:
            yield f"{path} numbers its classes otherwise than {first.name}. Save both with one list of names."


def _labels(path: Path, label: str) -> list[Any]:
    """None for each row of a file without that column."""
    file = _open(path)
    if label not in file.schema_arrow.names:
        return [None] * file.metadata.num_rows
    if pa.types.is_nested(file.schema_arrow.field(label).type):
        raise ClasslabError(f"The column {label} of {path} is not one label for each image. Set data.label to one.")
    return list(chain(*_column(path, label)))


def _map_images[T](
    function: Callable[[BytesIO], T], paths: list[Path], verb: str, hasher: xxhash.xxh3_128
) -> Iterator[list[T]]:
    """In batches. `hasher` is given each image's bytes."""

    def read(path: Path, row: int, cell: Any) -> T:
        try:
            hasher.update(cell["bytes"])
            return function(BytesIO(cell["bytes"]))
        except (OSError, TypeError) as error:
            raise _damaged(path, error, f"the image in row {row} of ") from error

    with progress(f"{verb} images", sum(_open(path).metadata.num_rows for path in paths)) as advance:
        for path in paths:
            rows = count()
            for cells in _column(path, _image_column(path)):
                yield [read(path, next(rows), cell) for cell in cells]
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


def _damaged(path: Path, error: Exception, part: str = "") -> ClasslabError:
    stored = path.resolve() if path.is_symlink() else "its folder"  # a download is a link into the cache
    return ClasslabError(f"Cannot read {part}{path}: {first_line(error)}. Replace the file, or delete {stored}.")


def _image_column(path: Path) -> str:
    for field in _open(path).schema_arrow:
        if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0:
            return field.name
    raise ClasslabError(f"{path} has no image column. Use a data set with {{bytes, path}} image cells.")


def _class_names(path: Path) -> dict[str, list[str]]:
    info = json.loads((_open(path).schema_arrow.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    return {column: about["names"] for column, about in info.get("features", {}).items() if "names" in about}


def _label_column(path: Path, label: str | None) -> tuple[str, list[str]]:
    """The label column, and its class names if the schema has them."""
    schema, named = _open(path).schema_arrow, _class_names(path)
    candidates = list(named) or [column for column in schema.names if column in ("label", "labels")]
    if label is None and (len(candidates) == 1 or "label" in candidates):
        label = "label" if "label" in candidates else candidates[0]
    if label is None or label not in schema.names:
        hint = did_you_mean(label or "", set(schema.names) - {_image_column(path)})
        raise ClasslabError(f"Set data.label to the label column of {path}. {hint}")
    return label, named.get(label, [])

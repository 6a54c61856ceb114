"""The bundled sample and the public data sets."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from classlab import hub
from classlab.data.cache import cached_array, cached_json
from classlab.data.decode import Shape, stored_shape
from classlab.data.split import Dataset, Split
from classlab.errors import ClasslabError, first_line

TORCHVISION_FOLDERS = {
    "CIFAR10": "cifar-10-batches-py",
    "CIFAR100": "cifar-100-python",
    "FashionMNIST": "FashionMNIST/raw",
    "MNIST": "MNIST/raw",
    "STL10": "stl10_binary",
}
PARQUET = "[!.]*.parquet"
SURVEY_VERSION = 2  # part of its cache key

type Files = tuple[dict[str, list[Path]], list[str]]  # by split, and the names of those that belong to none


def sample() -> Dataset:
    with np.load(Path(__file__).parent / "sample" / "fashion_mnist.npz") as arrays:
        train, test = (
            Split.whole(torch.from_numpy(arrays[f"{name}_images"]), torch.from_numpy(arrays[f"{name}_labels"]))
            for name in ("train", "test")
        )
        classes = arrays["classes"].tolist()
    notice = "This is the bundled sample. For CIFAR-10, add data=cifar10."
    return Dataset(classes, train, test=test, notices=[notice], subsets=["a sample of Fashion-MNIST"])


def public(
    name: str,
    root: str,
    size: int,
    repo: str,
    revision: str | None = None,
    subset: str | None = None,
    label: str | None = None,
    torchvision: str | None = None,
) -> Dataset:
    """A copy under `root`, as parquet or in torchvision's layout, and otherwise the hub's."""
    folder = Path(root) / name
    # Through linked folders only if need be, since beside real files a link may be a second name for them.
    if local := sorted(folder.rglob(PARQUET)) or sorted(folder.rglob(PARQUET, recurse_symlinks=True)):
        return _parquet([_stamp(local), subset], lambda: _local_files(folder, local, subset), label, size)
    if torchvision and (files := sorted(Path(root).glob(f"{TORCHVISION_FOLDERS[torchvision]}/*"))):
        return _torchvision(_stamp(files), torchvision, root)
    return _parquet([repo, revision, subset], lambda: _hub_files(repo, revision, subset, folder), label, size)


def _stamp(files: list[Path]) -> list[Any]:
    return [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in files]


def _local_files(folder: Path, paths: list[Path], subset: str | None) -> Files:
    from classlab.data.parquet import files_by_split

    names, others = files_by_split((path.relative_to(folder).as_posix() for path in paths), subset, str(folder))
    return {split: [folder / name for name in found] for split, found in names.items()}, others


def _hub_files(repo: str, revision: str | None, subset: str | None, folder: Path) -> Files:
    from classlab.data.parquet import files_by_split

    by_hand = f"put the files in {folder}"
    listing = cached_json("images", [repo, revision], lambda: hub.list_files(repo, revision, by_hand))
    names, others = files_by_split(listing, subset, repo)
    download = partial(hub.download, repo, by_hand=by_hand, kind="dataset", revision=revision)
    return {split: list(map(download, found)) for split, found in names.items()}, others


def _parquet(key: Any, find: Callable[[], Files], label: str | None, size: int) -> Dataset:
    # With a warm cache nothing below is called, so pyarrow is not even imported.
    files = cache(find)

    def survey() -> dict[str, Any]:
        from classlab.data import parquet

        by_split, others = files()
        found = parquet.survey(by_split, label)
        if others:
            unused = others[0] + f" and {len(others) - 1} more" * (len(others) > 1)
            found["notices"].append(f"Not used, because only train, validation and test name a split: {unused}.")
        return found

    def pixels(split: str, shape: Shape) -> Any:
        from classlab.data import parquet

        return parquet.pixels(files()[0][split], shape, about["checksums"][split])

    about = cached_json("images", [key, label, SURVEY_VERSION], survey)
    shape = stored_shape([tuple(shape) for shape in about["shapes"]], size)
    # By content, so that files which are only moved or touched are not decoded again.
    return _dataset([about["checksums"], shape], about, partial(pixels, shape=shape))


def _torchvision(key: Any, kind: str, root: str) -> Dataset:
    @cache
    def read(split: str) -> Any:
        from torchvision import datasets

        try:
            if kind == "STL10":
                return _Stl10(Path(root) / TORCHVISION_FOLDERS[kind], split)
            return getattr(datasets, kind)(root, train=split == "train")
        except (RuntimeError, OSError, ValueError, AssertionError) as error:
            cause = first_line(error).partition(". You can use download=")[0]  # which is no setting of ours
            raise ClasslabError(
                f"{Path(root) / TORCHVISION_FOLDERS[kind]} is incomplete or damaged ({cause}). "
                "Unpack any .gz files in it, replace it, or delete it to download the data."
            ) from error

    def survey() -> dict[str, Any]:
        labels = {split: np.asarray(read(split).targets).tolist() for split in ("train", "test")}
        return {"classes": read("train").classes, "labels": labels}

    def pixels(split: str) -> list[np.ndarray]:
        images = np.asarray(read(split).data)
        return [images.reshape(*images.shape[:3], -1)]

    return _dataset(key, cached_json("images", key, survey), pixels)


class _Stl10:
    """STL-10's labelled files. torchvision's reader insists on the 2.6 GB of unlabelled images too."""

    def __init__(self, folder: Path, split: str) -> None:
        self.classes = (folder / "class_names.txt").read_text(encoding="utf-8").split()
        self.targets = np.fromfile(folder / f"{split}_y.bin", np.uint8) - 1
        column_major = np.fromfile(folder / f"{split}_X.bin", np.uint8).reshape(len(self.targets), 3, 96, 96)
        self.data = column_major.transpose(0, 3, 2, 1)


def _dataset(key: Any, about: dict[str, Any], pixels: Callable[[str], Any]) -> Dataset:
    splits = {}
    for name, labels in about["labels"].items():
        images = cached_array("images", [key, name], partial(pixels, name))
        checksum = about.get("checksums", {}).get(name, images.checksum)  # of the files, where they may be resized
        splits[name] = Split.whole(images.array, torch.from_numpy(np.array(labels)), checksum)
    held_out = splits.get("val"), splits.get("test")
    return Dataset(about["classes"], splits["train"], *held_out, about.get("notices", []), flaw=about.get("flaw"))

"""Arrays that are computed once, by one process, and then memory-mapped by all."""

import json
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from filelock import FileLock

from classlab.data.split import digest
from classlab.files import atomic_file, cache_folder
from classlab.terminal import warn

LAYOUT = 1  # part of every key: raise it when decoding or the files change


@dataclass(frozen=True)
class Cached:
    array: torch.Tensor
    checksum: str


def cached_array(kind: str, key: Any, compute: Callable[[], Iterable[np.ndarray]]) -> Cached:
    """The chunks that `compute` yields, joined. `key` is all that they depend on, as JSON values."""
    path = entry_path(kind, key)

    def write() -> dict[str, Any]:
        hasher, count = xxhash.xxh3_128(), 0
        with atomic_file(path) as file:
            for chunk in map(np.ascontiguousarray, compute()):
                file.write(chunk.data)
                hasher.update(chunk.data)
                count += len(chunk)
        return {"shape": [count, *chunk.shape[1:]], "dtype": chunk.dtype.name, "checksum": hasher.hexdigest()}

    def read(header: dict[str, Any]) -> Cached:
        array = np.memmap(path, header["dtype"], "r", shape=tuple(header["shape"]))
        if digest(array) != header["checksum"]:
            raise ValueError("wrong checksum")
        return Cached(read_only_tensor(array), header["checksum"])

    return _cached(path, write, read)


def cached_json(kind: str, key: Any, compute: Callable[[], Any]) -> Any:
    return _cached(entry_path(kind, key), compute, lambda value: value)


def read_only_tensor(array: np.ndarray) -> torch.Tensor:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
        return torch.from_numpy(array)


def entry_path(kind: str, key: Any) -> Path:
    return cache_folder(kind) / f"{digest(json.dumps([LAYOUT, key]))}.bin"


def read_record(path: Path) -> Any:
    """What `write_record` stored, or None where that is missing or damaged."""
    if not path.exists():
        return None
    checksum, _, text = path.read_bytes().partition(b"\n")
    if xxhash.xxh3_128_hexdigest(text).encode() == checksum:
        return json.loads(text)
    _report_damage(path)
    return None


def write_record(path: Path, value: Any) -> None:
    text = json.dumps(value).encode()
    with atomic_file(path) as file:
        file.write(xxhash.xxh3_128_hexdigest(text).encode() + b"\n" + text)


def _cached(path: Path, write: Callable[[], Any], read: Callable[[Any], Any]) -> Any:
    header = path.with_suffix(".json")
    with FileLock(path.with_suffix(".lock")):
        if (value := read_record(header)) is not None:
            try:
                return read(value)
            except FileNotFoundError, ValueError:
                _report_damage(path)
        write_record(header, write())
        return read(read_record(header))


def _report_damage(path: Path) -> None:
    warn(f"The cache entry {path} is damaged. Building it again.")

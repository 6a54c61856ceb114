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
from classlab.files import atomic_file, cache_folder, write_json
from classlab.terminal import warn

LAYOUT = 1  # part of every key: raise it when decoding or the files change


@dataclass(frozen=True)
class Cached:
    array: torch.Tensor
    checksum: str


def cached_array(kind: str, key: Any, compute: Callable[[], Iterable[np.ndarray]]) -> Cached:
    """The chunks that `compute` yields, joined. `key` is all that they depend on, as JSON values."""
    path = _entry(kind, key)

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
    return _cached(_entry(kind, key), compute, lambda value: value)


def read_only_tensor(array: np.ndarray) -> torch.Tensor:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
        return torch.from_numpy(array)


def _entry(kind: str, key: Any) -> Path:
    return cache_folder(kind) / f"{digest(json.dumps([LAYOUT, key]))}.bin"


def _cached(path: Path, write: Callable[[], Any], read: Callable[[Any], Any]) -> Any:
    header = path.with_suffix(".json")
    with FileLock(path.with_suffix(".lock")):
        if header.exists():
            try:
                value, checksum = json.loads(header.read_bytes())
                if digest(json.dumps(value)) == checksum:
                    return read(value)
            except (OSError, ValueError, TypeError):
                pass
            warn(f"The cache entry {header.with_suffix('')} is damaged. Building it again.")
        value = write()
        write_json(header, [value, digest(json.dumps(value))])
        return read(value)

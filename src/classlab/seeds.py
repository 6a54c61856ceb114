"""The global generators of torch, NumPy and Python, any of which a user's network or data source may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def seed_generators(seed: int, device: torch.device = CPU) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def generators_restored(device: torch.device = CPU) -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type != "cpu" else []):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


@contextmanager
def same_draws(device: torch.device = CPU) -> Iterator[None]:
    """In every run and process, whatever its seed."""
    with generators_restored(device):
        seed_generators(0, device)
        yield

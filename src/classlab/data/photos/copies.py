"""Copies of one picture, which would make held-out scores look better than they are."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F

from classlab.data.photos.listing import Photo
from classlab.data.photos.store import Store

THUMBNAIL_TOLERANCE = 2.0  # grey levels, root mean square
BLOCK = 512


def drop_identical(photos: list[Photo], store: Store) -> None:
    """Use each picture once, and not at all where its copies disagree about the label."""
    copies = defaultdict(list)
    for photo in sorted(photos, key=_precedence):
        copies[store.digests[photo.row]].append(photo)
    for first, *others in copies.values():
        rival = next((other for other in others if other.label != first.label), None)
        for other in others:
            other.problem = f"{'one picture under two labels, with' if rival else 'a copy of'} {first.path}"
        if rival:
            first.problem = f"one picture under two labels, with {rival.path}"


def drop_leaks(photos: list[Photo], store: Store) -> None:
    """Leave out resized or re-saved copies that would cross splits. Within one split they do no harm."""
    family = list(range(len(photos)))

    def head(member: int) -> int:
        while family[member] != member:
            family[member] = family[family[member]]
            member = family[member]
        return member

    for a, b in _nearest_pairs(store.thumbnails[[photo.row for photo in photos]]):
        one, other = photos[a], photos[b]
        if one.label == other.label and _look_alike(store.pixels[one.row], store.pixels[other.row]):
            first, second = sorted((head(a), head(b)), key=lambda member: _precedence(photos[member]))
            family[second] = first
    for member, photo in enumerate(photos):
        if (kept := photos[head(member)]).split != photo.split:
            photo.problem = f"a copy of {kept.path}"


def _precedence(photo: Photo) -> int:
    """A picture stays where it is held out, unless the weights have trained on it already."""
    return -1 if photo.earlier == "train" else {"test": 0, "val": 1, "train": 2, None: 2}[photo.split]


def _nearest_pairs(thumbnails: np.ndarray) -> Iterator[tuple[int, int]]:
    """Each thumbnail with the nearest of the brighter ones, where that is near enough to be a copy."""
    points = torch.from_numpy(thumbnails).float() - 128
    brightness, order = points.mean(1).sort(stable=True)
    points = points[order]
    for start in range(0, len(points), BLOCK):
        block = points[start : start + BLOCK]
        # Copies are about equally bright, which spares comparing every pair.
        end = int(torch.searchsorted(brightness, brightness[start + len(block) - 1] + THUMBNAIL_TOLERANCE))
        distances = torch.cdist(block, points[start:end])
        distances[:, : len(block)].masked_fill_(torch.ones(len(block), len(block), dtype=torch.bool).tril(), torch.inf)
        least, nearest = distances.min(1)
        close = (least <= THUMBNAIL_TOLERANCE * points.shape[1] ** 0.5).nonzero().flatten()
        yield from zip(order[start + close].tolist(), order[start + nearest[close]].tolist(), strict=True)


def _look_alike(one: np.ndarray, other: np.ndarray) -> bool:
    """No region differs much, and the difference overall is slight beside the picture's own contrast."""
    pair = F.adaptive_avg_pool2d(torch.from_numpy(np.stack([one, other])).permute(0, 3, 1, 2).float(), 16)
    difference = (pair[0] - pair[1]).abs()
    return bool(difference.max() <= 24 and difference.mean() <= 0.06 * pair[0].std((1, 2)).mean())

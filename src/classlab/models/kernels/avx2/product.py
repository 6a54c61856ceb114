"""Matrix products. MKL and oneDNN first copy an operand, which small or thin products never repay."""

from collections.abc import Iterator

from torch import Tensor

from classlab.models.kernels.avx2.jit import run
from classlab.models.kernels.avx2.language import LANES, Array, Number, at_most, filled, loop, variable

AHEAD = 4  # strips, by which those that are not packed are fetched early


def in_strips(rows: Tensor) -> Tensor:
    """A product reads its right side a strip of columns at a time."""
    return rows.unflatten(-1, (-1, LANES))


def pack(rows: Tensor) -> Tensor:
    """A copy `in_strips`, each in one run of memory, which is the fastest to read."""
    return in_strips(rows).transpose(-2, -3).contiguous().transpose(-2, -3)


def products(left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """`torch.bmm`, where `right` is `in_strips`, and its strips' rows and those of `out` are contiguous."""
    # Six rows' sums fill the registers, and fewer than four would leave the processor waiting for them.
    height = min((6, 5, 4), key=lambda height: -(-out.shape[1] // height) * (height + 1))
    packed = right.stride(1) == LANES
    unroll = 2 if packed and left.shape[2] % 2 == 0 else 1
    by_bands = packed and left.stride(2) != 1  # a transposed band is scattered, so it is fetched only once
    run(_product, len(out), left, right, out, height=height, add=add, packed=packed, unroll=unroll, by_bands=by_bands)
    return out


def _product(
    job: Number,
    left: Array,
    right: Array,
    out: Array,
    height: int,
    add: bool,
    packed: bool,
    unroll: int,
    by_bands: bool,
) -> None:
    _, rows, depth = left.shape
    bands, pitch = (rows + height - 1) // height, LANES if packed else right.strides[1]
    # Memory could not fetch the next strip during one band. So each band fetches a part, `pace` floats at a turn.
    pace = (bands + LANES - 1) // bands if packed else pitch
    for number, strip in _blocks(bands, right.shape[2], by_bands):
        band = [at_most(number * height + below, rows - 1) for below in range(height)]  # the last row may repeat
        lines, places = [left[job, row] for row in band], [out[job, row].after(strip * LANES) for row in band]
        sums = [variable(filled(0, LANES)) for _ in band]
        weights = right[job, 0, strip]
        coming = right[job, 0, strip + 1].after(number * depth * pace) if packed else right[job, 0, strip + AHEAD]
        for place in places:
            place.after(LANES).prefetch()
        for first in loop(depth, unroll):
            coming.after(first * pace).prefetch()
            if isinstance(left.strides[2], int):  # its rows are contiguous, so the next band follows this one
                lines[0].after((left.strides[1] + first) * height).prefetch()
            for inner in (first + further for further in range(unroll)):
                vector = weights.after(inner * pitch).load(LANES)
                for line, total in zip(lines, sums, strict=True):
                    total.add(vector * line[inner].load())
        for place, total in zip(places, sums, strict=True) if add else ():
            total.add(place.load(LANES))
        for place, total in zip(places, sums, strict=True):
            place.store(total.load(LANES))


def _blocks(bands: Number, strips: Number, by_bands: bool) -> Iterator[tuple[Number, Number]]:
    for outer in loop(bands if by_bands else strips):
        for inner in loop(strips if by_bands else bands):
            yield (outer, inner) if by_bands else (inner, outer)

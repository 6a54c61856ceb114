"""Matrix products. MKL and oneDNN first copy an operand, which small or thin products never repay."""

from torch import Tensor

from classlab.models.kernels.avx2.jit import run
from classlab.models.kernels.avx2.language import LANES, Array, Number, at_most, filled, loop, variable


def products(left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """`torch.bmm`, where the rows of `right` and `out` are contiguous and a multiple of LANES long."""
    # Six rows' sums fill the registers, and fewer than four would leave the processor waiting for them.
    height = min((6, 5, 4), key=lambda height: -(-out.shape[1] // height) * (height + 1))
    run(_product, len(out), left, right, out, height=height, add=add)
    return out


def _product(job: Number, left: Array, right: Array, out: Array, height: int, add: bool) -> None:
    _, rows, columns = out.shape
    for column in loop(columns, LANES):
        for top in loop(rows, height):
            band = [at_most(top + below, rows - 1) for below in range(height)]  # the last row may repeat
            lines, places = [left[job, row] for row in band], [out[job, row].after(column) for row in band]
            strip, sums = right[job].after(column), [variable(filled(0, LANES)) for _ in band]
            for inner in loop(left.shape[2]):
                vector = strip[inner].load(LANES)
                strip[inner].after(LANES).prefetch()
                for line, total in zip(lines, sums, strict=True):
                    total.add(vector * line[inner].load())
            for place, total in zip(places, sums, strict=True) if add else ():
                total.add(place.load(LANES))
            for place, total in zip(places, sums, strict=True):
                place.store(total.load(LANES))

"""SGD's update of a wide layer, straight from the two thin factors of its gradient, which is then never stored."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from classlab.models.kernels.avx2.jit import run
from classlab.models.kernels.avx2.language import LANES, Array, Number, filled, loop, variable
from classlab.models.kernels.avx2.product import pack
from classlab.models.kernels.avx2.wide import BAND, postponed


@contextmanager
def descending(optimizer: torch.optim.SGD) -> Iterator[None]:
    """Around a backward pass. The weights that it updates get no gradient, so the optimizer's step passes them by."""
    groups = {
        weight: group
        for group in optimizer.param_groups
        if not (group["nesterov"] or group["dampening"] or group["maximize"])
        for weight in group["params"]
        if _suits(weight, optimizer.state.get(weight, {}).get("momentum_buffer"))
    }
    factors: dict[Tensor, list[tuple[Tensor, Tensor]]] = {weight: [] for weight in groups}
    with postponed.set(factors):
        yield
    for weight in filter(factors.get, factors):
        upstream, rows = map(torch.cat, zip(*factors[weight], strict=True))
        if weight.grad is None:
            rates = rows.new_tensor([groups[weight][name] for name in ("lr", "momentum", "weight_decay")])
            momentum = optimizer.state[weight]["momentum_buffer"]
            run(_descend, len(weight) // BAND, upstream, pack(rows), weight, momentum, rates)
        else:  # something else has used it too
            weight.grad.addmm_(upstream.T, rows)


def _suits(weight: Tensor, momentum: Tensor | None) -> bool:
    watched = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return not watched and momentum is not None and momentum.shape == weight.shape and momentum.is_contiguous()


def _descend(job: Number, upstream: Array, rows: Array, weight: Array, momentum: Array, rates: Array) -> None:
    rate, persistence, decay = (rates[at].load() for at in range(3))
    for strip in loop(rows.shape[1]):
        gradients = [(job * BAND + below, variable(filled(0, LANES))) for below in range(BAND)]
        for image in loop(rows.shape[0]):
            vector = rows[image, strip].load(LANES)
            for row, gradient in gradients:
                gradient.add(vector * upstream[image, row].load())
        for row, gradient in gradients:
            place, velocity = weight[row, strip * LANES], momentum[row, strip * LANES]
            for each in (place, velocity):
                each.after(8 * LANES).prefetch()
            step = velocity.load(LANES) * persistence + (gradient.load(LANES) + place.load(LANES) * decay)
            velocity.store(step)
            place.store(place.load(LANES) - step * rate)

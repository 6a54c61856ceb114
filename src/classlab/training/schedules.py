"""Learning-rate schedules: the share of the base rate at `epoch` (such as 2.5) of a stage of `epochs`."""

import math

from pydantic import PositiveFloat, PositiveInt

from classlab.errors import ClasslabError
from classlab.recipe import Schedule, Share

ROUNDING = 1e-6  # by which a share may fall below zero


def constant(epoch: float, epochs: int) -> float:
    return 1.0


def linear(epoch: float, epochs: int) -> float:
    return 1 - epoch / epochs


def cosine(
    epoch: float,
    epochs: int,
    period: PositiveFloat | None = None,
    floor: Share = 0.0,
    per_epoch: bool = False,
) -> float:
    progress = (math.floor(epoch) if per_epoch else epoch) / (period or epochs)
    return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2


def steplr(epoch: float, epochs: int, step_size: PositiveInt | None = None, gamma: Share = 0.1) -> float:
    return gamma ** (epoch // (step_size or epochs * 2 / 3))


def rate_shares(config: Schedule, epochs: int, steps_per_epoch: int) -> list[float]:
    """The share of the base rate at every step of a stage, with the warm-up."""
    schedule, arguments = config.function(), config.arguments
    steps = epochs * steps_per_epoch
    warm_steps = max(1, config.warmup * steps)
    shares = [float(schedule(step / steps_per_epoch, epochs, **arguments)) for step in range(steps)]
    for step, share in enumerate(shares):
        if not -ROUNDING < share < math.inf:
            raise ClasslabError(
                f"{config.target} gives {share:g} at epoch={step / steps_per_epoch:g} of {epochs}. "
                "Return a share of the base rate, 0 or more."
            )
    return [min(1, (step + 1) / warm_steps) * share for step, share in enumerate(shares)]

"""How long a training is, how its crops are shared among workers, and when it cools and ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

BATCH, LEAST_BATCH = 16, 4  # crops a step: of all workers together, and of each

_CROPS = 2000  # times the root of the number of tiles, by default
_LEAST_EPOCH, _FEWEST_EPOCHS = 160, 5  # crops, and by default
_ROUND_STEPS, _FEWEST_ROUNDS = 32, 10
_FEWEST_STEPS = 400  # more workers than leave this many would cost accuracy
_WARMING_STEPS = 60
_COOLING = 0.3  # the share of training in which the rate falls
_MOSAICS, _PLAIN_END = 0.6, 0.1  # the share of crops that are mosaics, but for this last share
_CHECKS = 20  # on the held-out pictures, in a training that runs to its end
_PATIENCE, _GAIN = 4, 0.2  # checks without a gain of these points, after which cooling starts
_LEARNT = 5  # points, below which training has yet to begin rather than stalled
_MASTERED = 95  # points, from which little is left to learn


class Leg(NamedTuple):
    """The work between two averagings, up to the round `until`.

    Each of `replicas` workers takes a step for each of `rates`, on `batch` crops of which a share
    are `mosaics`.
    """

    until: int
    replicas: int
    batch: int
    rates: np.ndarray
    mosaics: float


@dataclass(frozen=True)
class Schedule:
    """The most `rounds` of a training, the `crops` in each, and the crops in an `epoch`."""

    rounds: int
    crops: int
    epoch: int

    @classmethod
    def of(cls, tiles: int, epochs: int | None) -> Self:
        """Lay out a training. A small set is gone through several times in an epoch."""
        epoch = max(tiles, _LEAST_EPOCH)
        total = epochs * epoch if epochs else max(_CROPS * tiles**0.5, _FEWEST_EPOCHS * epoch)
        steps = int(np.clip(total / BATCH / _FEWEST_ROUNDS, 5, _ROUND_STEPS))
        return cls(round(total / steps / BATCH), steps * BATCH, epoch)

    @property
    def most_workers(self) -> int:
        """How many can take part."""
        return max(BATCH, self.rounds * self.crops // _FEWEST_STEPS) // LEAST_BATCH

    def leg(self, done: int, end: int, workers: int) -> Leg:
        """Return what follows `done` rounds of `end`. Many workers take several rounds at once."""
        replicas = min(workers, self.most_workers)
        batch = max(BATCH // replicas, LEAST_BATCH)
        until = min(done + max(1, replicas * batch // BATCH), end)
        steps = math.ceil((until - done) * self.crops / (replicas * batch))
        rounds = done + (np.arange(steps) + 0.5) * (until - done) / steps
        warming = min(_WARMING_STEPS * BATCH / self.crops, self.rounds / 10)
        rates = np.minimum(rounds / warming, (end - rounds) / (_COOLING * end)).clip(max=1)
        # Adam takes shorter steps on a worker's noisier gradients, and there are fewer steps.
        boost = min(replicas * math.sqrt(batch / BATCH), 2)
        return Leg(
            until, replicas, batch, boost * rates, _MOSAICS * (done < (1 - _PLAIN_END) * end)
        )

    def is_checked(self, before: int, after: int) -> bool:
        """Whether the held-out pictures are tried after these rounds."""
        return before * _CHECKS // self.rounds < after * _CHECKS // self.rounds


def ending(figures: Sequence[float], done: int, end: int, *, of_all_classes: bool = True) -> int:
    """Return the round at which to end: sooner than `end`, once the held-out `figures` stall."""
    best = max(figures[:-_PATIENCE], default=0)
    has_stalled = best > _LEARNT and max(figures[-_PATIENCE:]) < best + _GAIN
    is_mastered = of_all_classes and sum(figure >= _MASTERED for figure in figures) > 1
    return min(end, math.ceil(done / (1 - _COOLING))) if has_stalled or is_mastered else end

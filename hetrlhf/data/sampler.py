"""Which records each rank sees at each step: a pure function of the seed, the epoch and the step."""

import math
from itertools import pairwise
from typing import Literal

import numpy as np

from hetrlhf.feedback.records import Feedback, group_indices
from hetrlhf.feedback.threads import conversations

STEPS_A_GROUP_MAY_FILL = 4

Grouping = Literal["record", "prompt", "conversation"]


class GroupSampler:
    """Deals groups of records into steps of `batch_size` records on average, over all ranks.

    Every record comes exactly once an epoch, on one rank, and the steps are the same for any number of
    ranks. With no `seed`, groups keep their order.
    """

    def __init__(
        self, feedback: Feedback, batch_size: int, seed: int | None, by: Grouping = "conversation"
    ) -> None:
        self.batch_size, self.seed = batch_size, seed
        labels = np.arange(len(feedback)) if by == "record" else feedback.prompt
        if by == "conversation":
            labels = conversations(feedback, STEPS_A_GROUP_MAY_FILL * batch_size)
        self.groups = group_indices(labels)
        units = sum(self._pieces(group) for group in self.groups)
        self.steps = min(math.ceil(len(feedback) / batch_size), units)
        self.mean_records = len(feedback) / max(self.steps, 1)
        self._planned: tuple[int, list[list[np.ndarray]]] | None = None

    def records(self, epoch: int, step: int, rank: int = 0, ranks: int = 1) -> np.ndarray:
        """This rank's records for a step; there may be none."""
        if self._planned is None or self._planned[0] != epoch:
            self._planned = (epoch, self._plan(epoch))
        units = self._planned[1][step]
        records = np.concatenate(units)
        if len(units) < ranks:
            return np.array_split(records, ranks)[rank]
        return np.concatenate(_cut(units, ranks)[rank])

    def _pieces(self, group: np.ndarray) -> int:
        whole = len(group) <= STEPS_A_GROUP_MAY_FILL * self.batch_size
        return 1 if whole else math.ceil(len(group) / self.batch_size)

    def _plan(self, epoch: int) -> list[list[np.ndarray]]:
        generator = np.random.default_rng([self.seed or 0, epoch])

        def shuffled(rows: np.ndarray) -> np.ndarray:
            return rows if self.seed is None else generator.permutation(rows)

        units = []
        for group in self.groups:
            pieces = self._pieces(group)
            units += [group] if pieces == 1 else np.array_split(shuffled(group), pieces)
        return _cut([units[index] for index in shuffled(np.arange(len(units)))], self.steps)


def _cut(units: list[np.ndarray], parts: int) -> list[list[np.ndarray]]:
    """Cut a sequence of at least `parts` units into that many non-empty runs of near-equal size."""
    sizes = np.array([len(unit) for unit in units])
    middles = sizes.cumsum() - sizes / 2
    index = np.arange(parts + 1)
    ideal = np.searchsorted(middles, index * sizes.sum() / parts)
    # Each cut must be past the one before, and leave a unit for each run after it.
    cuts = np.maximum.accumulate(np.minimum(ideal - index, len(units) - parts)) + index
    return [units[start:stop] for start, stop in pairwise(cuts)]

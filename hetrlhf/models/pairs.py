"""Any preferences as weighted pairs."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hetrlhf.feedback.identity import first_alike, text_numbers
from hetrlhf.feedback.ratings import compared
from hetrlhf.feedback.records import ANONYMOUS, Feedback

# Two texts compared with many others say more than one comparison does, though less than two.
_SHARED_WEIGHT = 1.7
_WINNER_FIRST = 0.95  # where one side wins this often, the table was written by winner


@dataclass(frozen=True)
class Pairs:
    items: Tensor  # [pairs, 2]; or [ratings, 1], from `Raters.records`
    win: Tensor  # [pairs], the first item's share of the win
    member: Tensor  # [pairs]; anonymous pairs have the number after the last member's
    weight: Tensor  # [pairs], at most 1
    viewer: Tensor | None = None  # [pairs], the annotator who saw the first item on the left, or -1
    choice: Tensor | None = None  # [pairs], equal for those that set one picked response against its rivals

    @classmethod
    def of(cls, feedback: Feedback, member: Tensor | None = None, members: int = 0) -> Self:
        """Pairs that reuse one annotator's judgment of a text share its weight, and repeats count as one.

        A ranking, or a set of agree and disagree votes, implies many more pairs than it has judgments.
        Counted in full they would make the posterior far too sure.

        Annotator i is member i, unless `member` [records] gives each record's among so many `members`.
        """
        lookup = np.arange(len(feedback.annotators) + 1)
        if member is not None:
            lookup[feedback.annotator] = member.numpy() % (members + 1)
        feedback = compared(feedback)
        anonymous = feedback.annotator == ANONYMOUS
        person = np.where(anonymous, len(feedback.annotators), feedback.annotator)
        # Each anonymous record may be by another person.
        judge = np.where(anonymous, len(feedback.annotators) + feedback.rows.min(axis=1), person)
        judged = judge[:, None] * len(feedback.responses) + text_numbers(feedback)[feedback.items]
        judged = np.sort(np.unique(judged, return_inverse=True)[1].reshape(-1, 2), axis=1)
        asked = first_alike(judged[:, 0] * judged.size + judged[:, 1])
        once = 1 / np.bincount(asked)[asked]
        uses = np.bincount(judged.ravel(), once.repeat(2))
        weight = (_SHARED_WEIGHT / uses[judged]).mean(axis=1).clip(max=1) * once
        choice = None
        if feedback.unordered:
            side = (feedback.values < 0.5).astype(int)
            row, item = (np.take_along_axis(own, side, 1)[:, 0] for own in (feedback.rows, feedback.items))
            choice = first_alike(row * len(feedback.responses) + item)
            weight = np.bincount(choice, weight)[choice] / np.bincount(choice)[choice]
        return cls(
            torch.from_numpy(feedback.items),
            torch.from_numpy(feedback.values[:, 0]).float(),
            torch.from_numpy(lookup[person]),
            torch.from_numpy(weight).float(),
            torch.from_numpy(np.where(sided, person, -1)) if (sided := shown_sides(feedback)).any() else None,
            None if choice is None else torch.from_numpy(choice),
        )

    def __len__(self) -> int:
        return len(self.win)

    def __getitem__(self, pairs: Any) -> Self:
        return replace(self, **{name: own[pairs] for name, own in vars(self).items() if own is not None})

    def differences(self, rows: Tensor) -> Tensor:
        """The first item's row less any second's: [items, ...] -> [pairs, ...]."""
        first, *second = (rows.index_select(0, side) for side in self.items.T)
        return first - second[0] if second else first

    def spread(self, count: int) -> Self:
        """At most `count` pairs, the same ones each time."""
        return self[torch.randperm(len(self), generator=torch.Generator().manual_seed(0))[:count]]


def shown_sides(pairs: Feedback) -> np.ndarray:
    """Which comparisons give the side that each response was shown on: [records] bool."""
    if pairs.sided is not None:
        decided = pairs.sided & (pairs.values[:, 0] != 0.5)
        wins = pairs.values[decided, 0]
        if len(wins) and 1 - _WINNER_FIRST < (wins > 0.5).mean() < _WINNER_FIRST:
            return pairs.sided
    return np.zeros(len(pairs), bool)

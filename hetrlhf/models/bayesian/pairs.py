"""Comparisons and rankings as weighted pairs."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hetrlhf.feedback.records import ANONYMOUS, Feedback

# Two texts compared with many others say more than one comparison does, though less than two.
_SHARED_WEIGHT = 1.7


@dataclass(frozen=True)
class Pairs:
    items: Tensor  # [pairs, 2]
    win: Tensor  # [pairs], the first item's share of the win
    member: Tensor  # [pairs]; anonymous pairs have the number after the last annotator's
    weight: Tensor  # [pairs], at most 1

    @classmethod
    def of(cls, feedback: Feedback) -> Self:
        """Pairs that reuse one annotator's judgment of a text share its weight.

        A ranking, or a set of agree and disagree votes, implies many more pairs than it has judgments.
        Counted in full they would make the posterior far too sure.
        """
        feedback = feedback.pairs()
        anonymous = feedback.annotator == ANONYMOUS
        member = np.where(anonymous, len(feedback.annotators), feedback.annotator)
        # Each anonymous record may be by another person.
        judge = np.where(anonymous, len(feedback.annotators) + feedback.rows.min(axis=1), member)
        judgment = judge[:, None] * len(feedback.responses) + feedback.items
        _, index, uses = np.unique(judgment, return_inverse=True, return_counts=True)
        weight = (_SHARED_WEIGHT / uses[index].reshape(-1, 2)).mean(axis=1).clip(max=1)
        return cls(
            torch.from_numpy(feedback.items),
            torch.from_numpy(feedback.values[:, 0]).float(),
            torch.from_numpy(member),
            torch.from_numpy(weight).float(),
        )

    def __len__(self) -> int:
        return len(self.win)

    def __getitem__(self, pairs: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[pairs] for field in fields(self)))

    def differences(self, rows: Tensor) -> Tensor:
        """The first item's row less the second's: [items, ...] -> [pairs, ...]."""
        return rows.index_select(0, self.items[:, 0]) - rows.index_select(0, self.items[:, 1])

    def spread(self, count: int) -> Self:
        """At most `count` pairs, the same ones each time."""
        return self[torch.randperm(len(self), generator=torch.Generator().manual_seed(0))[:count]]

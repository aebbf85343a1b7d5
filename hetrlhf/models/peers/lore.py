"""LoRe: Bose et al. 2025, "LoRe: Personalizing LLMs via Low-Rank Reward Modeling"."""

import torch
from torch import Tensor, nn

from hetrlhf.models.basis_head import BasisHead
from hetrlhf.models.head import with_population
from hetrlhf.models.representation import Representation
from hetrlhf.models.scorer import linear_scores


class LoRe(BasisHead):
    """Each member's reward is a convex combination of a few linear rewards.

    Args:
        rank: how many linear rewards there are.
        ridge: the penalty on them.
        patience: see `Head`. The held-out loss may rise for a while, and then fall further.
    """

    kind, learning_rate = "lore", 0.1

    def __init__(
        self, width: int, members: int, rank: int = 2, ridge: float = 0.4, patience: int = 1000
    ) -> None:
        super().__init__()
        self.ridge, self.patience = ridge, patience
        self.rewards = nn.Parameter(0.1 * torch.randn(width, rank))
        self.logits = nn.Parameter(0.1 * torch.randn(members, rank))

    def basis(self, representation: Representation) -> Tensor:
        return nn.functional.normalize(representation.features, dim=-1) @ self.rewards

    def weights(self) -> Tensor:
        """The logits of the combination, so that any weights, a newcomer's too, lie on the simplex."""
        return with_population(self.logits)

    def forward(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        return linear_scores(self.basis(representation), self.weights().softmax(-1), item, member)

    def penalty(self) -> Tensor:
        return self.ridge * self.rewards.square().sum() / 2

"""One reward for a run's members together (Eq 4.1)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hetrlhf.convex.confidence import checked_level
from hetrlhf.functional.aggregation import aggregate_rewards, anchor_rewards
from hetrlhf.models.head import POPULATION, Representation
from hetrlhf.models.uncertainty import by_chunks, member_limits

if TYPE_CHECKING:
    from hetrlhf.models.reward import RewardModel

_CACHED_FLOATS = 2**18  # Agg's intermediate tensors then fit the processor's cache
_HELD_FLOATS = 2**21  # limits are found a member at a time, so these chunks are better few


@dataclass(frozen=True)
class AggregatedReward:
    """Agg of the members' rewards, each less its mean training reward. See `RewardModel.aggregated`."""

    model: "RewardModel"
    alpha: float
    weights: Tensor  # [members]
    anchored: bool = True

    def __call__(self, representation: Representation) -> Tensor:
        """[items]. An item's reward does not depend on the other items."""
        head = self.model.head
        basis = self.model.anchored_basis(representation) if self.anchored else head.basis(representation)
        members = head.weights()[:POPULATION]
        return by_chunks(lambda rows: self._aggregate(rows @ members.T), basis, len(members), _CACHED_FLOATS)

    @torch.no_grad()
    def score(self, prompt: Any, responses: Sequence[str]) -> Tensor:
        """[responses], each as if scored alone."""
        representation, items = self.model.represent(prompt, responses)
        return self(representation)[items]

    def score_candidates(
        self, prompt: Any, responses: Sequence[str], reference: Tensor | None = None
    ) -> Tensor:
        """[responses], with each member anchored on its mean over these responses instead.

        This also removes what a member thinks of the prompt itself, so use it to choose among candidates.
        `reference` [responses] weights the mean.
        """
        return self._aggregate(anchor_rewards(self.model.score_members(prompt, responses), reference))

    @torch.no_grad()
    def intervals(self, representation: Representation, level: float = 0.95) -> Tensor:
        """[items, 2]. Agg rises with each reward, so it lies between its values at the members' limits."""
        each_level = 1 - (1 - checked_level(level)) / int((self.weights > 0).sum())
        offsets = self.model.anchors() * (not self.anchored)

        def aggregated(items: Tensor) -> Tensor:
            return self._aggregate(member_limits(self.model, representation[items], each_level) + offsets)

        return by_chunks(aggregated, torch.arange(len(representation)), 2 * len(self.weights), _HELD_FLOATS)

    def _aggregate(self, rewards: Tensor) -> Tensor:
        return aggregate_rewards(rewards, self.alpha, self.weights)

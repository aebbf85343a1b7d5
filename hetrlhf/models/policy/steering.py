"""A reward run's members as points in a few coordinates, in which every member's reward is linear."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from hetrlhf.functional.tilting import tilted
from hetrlhf.models.head import POPULATION
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward import RewardModel
from hetrlhf.models.reward.doubt import Doubt
from hetrlhf.models.reward.newcomers import cluster_centres
from hetrlhf.models.reward.objective import Rule

_MIXING_STEPS = 300


@dataclass(frozen=True)
class Steering:
    """A member's reward is `basis(response) . gates`, where their gates are 1 and then their coordinates.

    For a head that is not linear in its weights, that holds to first order around the population's.
    """

    mean: Tensor  # [k], the population's weights
    projection: Tensor  # [k, directions], from weights to coordinates
    directions: Tensor  # [k, directions], and back
    spread: Tensor  # [directions], the coordinates' standard deviations in the population
    support: Tensor  # [items, 1 + directions], the basis of some training responses
    support_prompt: Tensor  # [items], numbered from 0
    gates: Tensor  # [policies, 1 + directions]: the reward's members, its clusters, and last the population
    shares: Tensor  # [members]
    scales: Tensor  # [members], as in `Head.scales`

    @classmethod
    @torch.no_grad()
    def of(
        cls, reward: RewardModel, texts: Representation, prompt: Tensor, count: int, pessimism: float | None
    ) -> Self:
        """The `count` directions in which people differ most on these texts, each of a `prompt` [items]."""
        mean, covariance = (own.detach().double() for own in reward.head.prior())
        root, prompt = torch.linalg.cholesky(covariance), prompt.unique(return_inverse=True)[1]
        effects = _at_mean(reward, texts, mean.float())[1].double() @ root
        sums = effects.new_zeros(int(prompt.max()) + 1, len(mean)).index_add_(0, prompt, effects)
        _, sizes, axes = torch.linalg.svd(effects - (sums / prompt.bincount()[:, None])[prompt], False)
        # Lesser directions get smaller gates, so that they disturb the policy less.
        spread, axes = (sizes[:count] / sizes[0].clamp(min=1e-12)).sqrt().clamp(min=1e-3), axes[:count].T
        parts = torch.linalg.solve_triangular(root.T, axes, upper=True) * spread, root @ axes / spread, spread
        projection, directions, spread = (pad(own.float(), (0, count - len(spread))) for own in parts)
        nothing = torch.zeros(0)
        found = cls(mean.float(), projection, directions, spread, nothing, prompt, nothing, nothing, nothing)
        return replace(found, support=found.basis(reward, texts, pessimism)).following(reward)

    @torch.no_grad()
    def following(self, reward: RewardModel) -> Self:
        """The same coordinates, for the members that `reward` has now."""
        table = reward.head.weights()[:-1]
        centres = cluster_centres(reward)[0] if _has_clusters_apart(reward) else table[:0]
        coordinates = (torch.cat([table, centres, self.mean[None]]) - self.mean) @ self.projection
        scales = torch.tensor(reward.head.scales or [1.0] * len(table))
        return replace(
            self, gates=pad(coordinates, (1, 0), value=1), shares=reward.member_weights(), scales=scales
        )

    @torch.no_grad()
    def basis(self, reward: RewardModel, texts: Representation, pessimism: float | None) -> Tensor:
        """[items, 1 + directions]. Everyone takes the population's `Doubt`, so that rewards stay linear."""
        scores, gradients = _at_mean(reward, texts, self.mean)
        scores = scores - Doubt.of(reward.head, texts, pessimism)(
            torch.arange(len(texts)), torch.tensor(POPULATION)
        )
        return torch.cat([scores[:, None], gradients @ self.directions], 1)

    def compromise(self, rule: Rule, beta: float) -> Tensor:
        """The gates [1 + directions] of the mix of members whose policy has the best `rule` of their gains.

        A gain is that of the exact optimum over the `support`, against picking its responses at random.
        """
        with torch.inference_mode(False), torch.enable_grad():
            members, prompt = self.gates[: len(self.shares)], self.support_prompt
            logits = self.shares.clamp(min=1e-9).log().requires_grad_()
            optimizer, best = torch.optim.Adam([logits], 0.1), (-torch.inf, members[0])
            for _ in range(_MIXING_STEPS):
                gates = logits.softmax(0) @ members
                moved = tilted(self.support @ gates, prompt, beta) - 1 / prompt.bincount()[prompt]
                gains = self.scales * (members @ (moved @ self.support)) / (prompt.max() + 1)
                value = rule(gains, self.shares)
                best = max(best, (value.item(), gates.detach()), key=lambda own: own[0])
                logits.grad = torch.autograd.grad(-value, logits)[0]
                optimizer.step()
        return best[1]


def _has_clusters_apart(reward: RewardModel) -> bool:
    """Whether it has clusters that are not its members."""
    return bool(reward.clusters) and reward.member_kind == "annotator"


def _at_mean(reward: RewardModel, texts: Representation, mean: Tensor) -> tuple[Tensor, Tensor]:
    scorer, at = reward.head.scorer(texts), (mean[None], torch.arange(len(texts)), torch.tensor(0))
    return scorer.scores(*at), scorer.gradients(*at)

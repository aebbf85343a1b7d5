"""What a policy is after: one member's reward or an aggregate, hopeful or pessimistic."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hetrlhf.convex.ellipsoid import Ellipsoid
from hetrlhf.feedback.records import ANONYMOUS, UNSPLIT, Feedback, Prompt
from hetrlhf.functional.aggregation import aggregate_rewards
from hetrlhf.models.head import POPULATION
from hetrlhf.models.reward import RewardModel
from hetrlhf.models.uncertainty import member_ellipsoid

logger = logging.getLogger(__name__)

Rule = Callable[[Tensor, Tensor], Tensor]
"""From anchored rewards [..., members] and the members' weights [members] to one reward [...]."""


def alpha_rule(alpha: float) -> Rule:
    """Agg (Eq 4.1)."""
    return lambda rewards, weights: aggregate_rewards(rewards, alpha, weights)


@torch.no_grad()
def sample_basis(reward: RewardModel, prompts: Sequence[Prompt], texts: list[str]) -> Tensor:
    """The head's anchored basis for `texts`, equally many for each prompt: [prompts, samples, k].

    The reward tokenises the text itself, so its tokenizer need not be the policy's.
    """
    if not texts:
        return torch.zeros(0, 0, len(reward.mean_basis))
    records = np.arange(len(texts))
    prompt = records // (len(texts) // len(prompts))
    feedback = Feedback(
        kind="demonstrations",
        prompts=list(prompts),
        responses=texts,
        item_prompt=prompt,
        annotators=[],
        prompt=prompt,
        annotator=np.full(len(texts), ANONYMOUS),
        items=records[:, None],
        values=np.zeros((len(texts), 0)),
        split=np.full(len(texts), UNSPLIT),
        rows=records[:, None],
    )
    representation = reward.backbone.represent(feedback, logger.debug)  # or each rollout would warn
    return reward.anchored_basis(representation).unflatten(0, (len(prompts), -1))


def member_rewards(reward: RewardModel, basis: Tensor) -> Tensor:
    """[..., k] -> [..., members]."""
    return basis @ reward.head.weights()[:POPULATION].detach().T


class Goal:
    """Turns a reward run's basis, less that of an anchor, into one reward.

    Args:
        member: whose reward it is; or None, for all members together under `rule`.
        pessimism: a confidence level, to take the worst head in each member's confidence set.
    """

    def __init__(
        self,
        reward: RewardModel,
        member: int | None,
        rule: Rule | None = None,
        pessimism: float | None = None,
    ) -> None:
        self.reward, self.rule, self.pessimism = reward, rule or alpha_rule(0), pessimism
        self.members = list(range(len(reward.members))) if member is None else [member]
        self.shares = reward.member_weights() if member is None else torch.ones(1)
        self.heads = reward.head.weights().detach()[self.members]

    def of_policy(self, basis: Tensor) -> Tensor:
        """Rewards of one policy's samples: [..., k] -> [...].

        Under pessimism each member's head is the worst one for the policy as a whole. For one member
        the rewards' mean is then theta . v - rho |v|, where v is the mean of `basis` (Eq F.2).
        """
        heads = self.heads
        if self.pessimism is not None:
            with torch.inference_mode(False), torch.enable_grad():
                basis, heads = basis.clone(), heads.clone().requires_grad_()
                (directions,) = torch.autograd.grad(self.rule(basis @ heads.T, self.shares).mean(), heads)
            heads = torch.stack([_worst_head(*pair) for pair in zip(self._sets, directions, strict=True)])
        return self.rule(basis @ heads.T, self.shares)

    def of_candidates(self, basis: Tensor) -> Tensor:
        """The value of choosing each candidate, anchored on their mean: [..., n, k] -> [..., n]."""
        basis = basis - basis.mean(-2, keepdim=True)
        if self.pessimism is None:
            return self.rule(basis @ self.heads.T, self.shares)
        return self.rule(torch.stack([each.lowest(basis) for each in self._sets], -1).float(), self.shares)

    @cached_property
    def _sets(self) -> list[Ellipsoid]:
        """They hold all the members' heads at once."""
        level = 1 - (1 - (self.pessimism or 0)) / len(self.members)
        return [member_ellipsoid(self.reward, member, level) for member in self.members]


def _worst_head(heads: Ellipsoid, direction: Tensor) -> Tensor:
    """theta - rho S^-1 v / |v|, the head in the set that is lowest along v = `direction` [k]."""
    direction = direction.double()
    along = heads.axes @ direction
    solved = (along / (heads.curvature + heads.ridge)) @ heads.axes
    if heads.ridge:
        solved += (direction - along @ heads.axes) / heads.ridge
    norm = (solved @ direction).sqrt()
    return (heads.centre - heads.radius * solved / norm if norm > 0 else heads.centre).float()

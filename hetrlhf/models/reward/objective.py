"""One reward from a run's members: one of theirs or an aggregate (Eq 4.1), pessimistic or not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hetrlhf.convex.confidence import checked_level
from hetrlhf.convex.ellipsoid import Ellipsoid
from hetrlhf.functional.aggregation import aggregate_rewards, anchor_rewards
from hetrlhf.functional.numerics import checked_alpha
from hetrlhf.models.head import Head, by_chunks
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward.doubt import DEFAULT_PESSIMISM, Doubt
from hetrlhf.models.reward.uncertainty import member_ellipsoid, reward_intervals

_SCORES_AT_ONCE = 2**18

Rule = Callable[[Tensor, Tensor], Tensor]
"""From anchored rewards [..., members] and the members' shares [members] to one reward [...]."""


def as_rule(alpha: float | Rule, scales: list[float] | None = None) -> Rule:
    """Agg (Eq 4.1) for a number. Each member's reward is first multiplied by its entry of `scales`."""
    if scales:
        rule = as_rule(alpha)
        return lambda rewards, shares: rule(rewards * rewards.new_tensor(scales), shares)
    if callable(alpha):
        return alpha
    checked = checked_alpha(alpha)
    return lambda rewards, shares: aggregate_rewards(rewards, checked, shares)


@dataclass(frozen=True)
class Objective:
    """See `RewardModel.objective` and `RewardModel.aggregated`."""

    head: Head
    represent: Callable[[Any, Sequence[str]], tuple[Representation, Tensor]]
    members: slice  # those followed
    weights: Tensor  # [followed], their shares
    rule: Rule
    pessimism: float | None = None
    anchored: bool = True

    def __call__(self, representation: Representation) -> Tensor:
        """[items]. An item's reward does not depend on the other items."""
        rewards = self.head.anchored_rewards if self.anchored else self.head.all_members
        doubt = Doubt.of(self.head, representation, self.pessimism)
        chunks = torch.arange(len(representation)).split(max(_SCORES_AT_ONCE // self._count, 1))
        return torch.cat(
            [self._aggregate(rewards(representation[at]) - doubt.all_members(at)) for at in chunks]
        )

    @torch.no_grad()
    def score(self, prompt: Any, responses: Sequence[str]) -> Tensor:
        """[responses], each as if scored alone."""
        representation, items = self.represent(prompt, responses)
        return self(representation)[items]

    @torch.no_grad()
    def score_candidates(
        self, prompt: Any, responses: Sequence[str], reference: Tensor | None = None
    ) -> Tensor:
        """[responses], with each member anchored on its mean over these responses instead.

        This also removes what a member thinks of the prompt itself, so use it to choose among candidates.
        `reference` [responses] weights the mean.
        """
        representation, items = self.represent(prompt, responses)
        return self.of_candidates(
            self.measure(representation)[items], reference, self.doubts(representation)[items]
        )

    @torch.no_grad()
    def intervals(self, representation: Representation, level: float = 0.95) -> Tensor:
        """[items, 2]. A rule rises with each reward, so it lies between its values at the members' limits."""
        each_level = 1 - (1 - checked_level(level)) / int((self.weights > 0).sum())
        anchors = self.head.anchors() * self.anchored

        def aggregated(own: Representation) -> Tensor:
            item, member = torch.cartesian_prod(torch.arange(len(own)), torch.arange(self._count)).T
            limits = reward_intervals(self.head, own, item, member, each_level)
            return self._aggregate(limits.view(len(own), -1, 2).mT - anchors)

        # Limits are found a member at a time, so the chunks are better few.
        low, high = by_chunks(aggregated, representation, self._count // 4 + 1).T
        if self.pessimism != 0:  # a pessimistic reward may lie under what the posterior allows
            surer = replace(self, pessimism=max(each_level, self.pessimism or DEFAULT_PESSIMISM))
            low = low.minimum(surer(representation))
        return torch.stack([low, high], 1)

    @torch.no_grad()
    def measure(self, representation: Representation) -> Tensor:
        """All members' anchored rewards, and at a `pessimism` level then their gradients: [items, columns].

        Less its mean over any texts, this is the same anchored on those texts.
        """
        rewards = self.head.anchored_rewards(representation)
        if not self.pessimism:
            return rewards
        return torch.cat(
            [rewards, self.head.gradients(representation, torch.arange(self._count)).flatten(1)], 1
        )

    def doubts(self, representation: Representation) -> Tensor:
        """What `marked_down` takes: [items, members]."""
        return Doubt.of(self.head, representation, self.pessimism).all_members()

    def marked_down(self, measured: Tensor, doubts: Tensor) -> Tensor:
        """[..., columns], [..., members] -> [..., columns]. Anchors are not, or odd texts would move them."""
        return measured - torch.nn.functional.pad(doubts, (0, measured.shape[-1] - self._count))

    def member_rewards(self, measured: Tensor) -> Tensor:
        """[..., columns] -> [..., members]."""
        return measured[..., : self._count]

    def of_policy(self, measured: Tensor) -> Tensor:
        """Rewards of one policy's samples: [..., columns] -> [...].

        At a `pessimism` level each member's weights are the worst for the policy as a whole. For one member
        the rewards' mean is then theta . v - rho |v|, where v is their mean gradient (Eq F.2).
        """
        if not self.pessimism:
            return self._aggregate(measured)
        with torch.inference_mode(False), torch.enable_grad():
            rewards, gradients = self._parts(measured.clone())

            def under(moves: Tensor) -> Tensor:
                return self.rule(rewards + torch.einsum("...mk,mk->...m", gradients, moves), self.weights)

            moves = torch.zeros(self._table.shape, requires_grad=True)
            (directions,) = torch.autograd.grad(under(moves).mean(), moves)
        worst = torch.stack(list(map(Ellipsoid.lowest_head, self._sets, directions)))
        return under(worst.float() - self._table)

    def of_candidates(
        self, measured: Tensor, reference: Tensor | None = None, doubts: Tensor | None = None
    ) -> Tensor:
        """The value of choosing each candidate, anchored on their mean: [..., n, columns] -> [..., n]."""
        measured = anchor_rewards(measured, reference)
        measured = measured if doubts is None else self.marked_down(measured, doubts)
        if not self.pessimism:
            return self._aggregate(measured)
        rewards, gradients = self._parts(measured)
        each = zip(self._sets, gradients.expand(*rewards.shape, -1).unbind(-2), self._table, strict=True)
        falls = [own.lowest(gradient).float() - gradient @ weights for own, gradient, weights in each]
        return self.rule(rewards + torch.stack(falls, -1), self.weights)

    def _aggregate(self, measured: Tensor) -> Tensor:
        return self.rule(measured[..., self.members], self.weights)

    def _parts(self, measured: Tensor) -> tuple[Tensor, Tensor]:
        """The followed members' rewards [..., followed] and gradients [..., followed or 1, k]."""
        gradients = measured[..., self._count :].unflatten(-1, (-1, self._table.shape[1]))
        whose = self.members if gradients.shape[-2] > 1 else slice(None)
        return measured[..., self.members], gradients[..., whose, :]

    @cached_property
    def _count(self) -> int:
        return self.head.count

    @cached_property
    def _table(self) -> Tensor:
        return self.head.weights().detach()[self.members]

    @cached_property
    def _sets(self) -> list[Ellipsoid]:
        """They hold all the members' weights at once."""
        level = 1 - (1 - (self.pessimism or 0)) / len(self.weights)
        return [member_ellipsoid(self.head, member, level) for member in range(self._count)[self.members]]

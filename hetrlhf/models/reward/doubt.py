"""How wrong a reward may be about a text, which grows with its distance from the judged texts."""

from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import torch
from torch import Tensor

from hetrlhf.convex.confidence import checked_level
from hetrlhf.feedback.records import Feedback
from hetrlhf.models.head import Head
from hetrlhf.models.judged import JudgedTexts
from hetrlhf.models.representation import Representation
from hetrlhf.models.scorer import linear_scores

DEFAULT_PESSIMISM = 0.8
_CHUNK = 1024
_SOME_MEMBERS = 1024


@dataclass(frozen=True)
class Doubt:
    """What pessimism takes from some items' rewards: the way down to their lower limits.

    A reward's variance is that of the head's basis, if it is Bayesian, plus the square of the text's novelty
    times the member's spread. So a text that nobody judged is no longer a sure zero for everyone.
    """

    by_item: Tensor  # [items, columns]
    by_member: Tensor  # [members + 1, columns]

    @classmethod
    @torch.no_grad()
    def of(cls, head: Head, representation: Representation, pessimism: float | None = None) -> Self:
        """`pessimism` is the limits' confidence level. At 0, or with no `judged`, nothing is taken."""
        if head.judged is None or pessimism == 0 or not len(representation):
            return cls(torch.zeros(len(representation), 1), torch.zeros(head.count + 1, 1))
        by_item = head.judged.novelty(representation)[:, None]
        by_member = spreads(head, torch.arange(head.count + 1))[:, None]
        chunks = (representation[at : at + _CHUNK] for at in range(0, len(representation), _CHUNK))
        if errors := [
            own.square().mean(0).sqrt() for own in map(head.basis_errors, chunks) if own is not None
        ]:
            by_item = torch.cat([by_item, torch.cat(errors)], 1)
            by_member = torch.cat([by_member, head.weights()], 1)
        return cls(by_item * deviations(pessimism or DEFAULT_PESSIMISM), by_member)

    def __call__(self, item: Tensor, member: Tensor) -> Tensor:
        """The two index tensors broadcast: [...] twice -> [...]."""
        return linear_scores(self.by_item.square(), self.by_member.square(), item, member).sqrt()

    def all_members(self, items: Tensor | slice = slice(None)) -> Tensor:
        """[items, members], without the population."""
        return (self.by_item[items].square() @ self.by_member[:-1].square().T).sqrt()


def deviations(level: float) -> float:
    """How many standard deviations lie between a normal variable's mean and its limits at this level."""
    return -NormalDist().inv_cdf((1 - checked_level(level)) / 2)


@torch.no_grad()
def spreads(head: Head, member: Tensor) -> Tensor:
    """The standard deviation of each member's reward over judged texts: [n] -> [n].

    It is at least a typical member's, since a reward that is flat for lack of labels is no surer for it.
    """
    assert head.judged is not None
    examples, units = head.judged.examples, torch.ones(head.count + 1)
    if head.scales:
        units[:-1] = torch.tensor(head.scales)
    own = head(examples, torch.arange(len(examples))[:, None], member).std(0, correction=0)
    return own.maximum(head.judged.spread / units[member])


def judged_texts(head: Head, representation: Representation, training: Feedback) -> JudgedTexts | None:
    """For a fitted head to keep."""
    if (judged := JudgedTexts.of(representation, training)) is None:
        return None
    member = torch.arange(0, head.count, head.count // _SOME_MEMBERS + 1)
    own = spreads(head.replaced(judged=judged), member)
    own = own * torch.tensor(head.scales)[member] if head.scales else own
    return replace(judged, spread=own.square().mean().sqrt())

"""The part of a head's interface that turns its rewards into ratings."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from hetrlhf.feedback.records import Feedback
from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.raters import Raters
from hetrlhf.models.representation import Representation
from hetrlhf.models.storable import Storable


class RatingHead(Storable):
    likelihood: Likelihood
    raters: Raters | None
    """How each member turns a reward into a rating, for a head that learns from ratings."""

    def __init__(self) -> None:
        super().__init__()
        self.register_module("raters", None)

    def raters_with(self, head: Self, representation: Representation, feedback: Feedback) -> Raters | None:
        """`raters` for a `head` that has `feedback.annotators` after these members."""
        if self.raters is None:
            return None
        axes = self.raters.strangers(len(feedback.annotators)).axes
        for axis, own in enumerate(axes[: len(feedback.axes)]):
            if len(records := own.records(feedback, axis)):
                member = len(self.raters.offsets) - 1 + records.member
                rewards = list(head.axis_rewards(representation, records.items[:, 0], member))[axis][0]
                shifts = pad(self.expected_offsets(feedback.annotators)[:, axis], (0, 1))
                own = own.fitted(rewards + own.unit * shifts[records.member], records, True, population=False)
                axes[axis] = own.replaced(offsets=own.offsets + shifts)
        return self.raters.joined(axes[0].beside(axes[1:]))

    def expected_offsets(self, names: list[str]) -> Tensor:
        """How far from the population's these newcomers' offsets are thought to be: [n, axes]."""
        return torch.zeros(len(names), len(self.raters.axes) if self.raters else 0)

    @torch.no_grad()
    def calibrate(self, representation: Representation, feedback: Feedback, member: Tensor) -> None:
        """After training: on an ordered scale, the noise that the rewards leave bears on the mean rating."""
        if self.raters and self.raters.ordered:
            lookup = torch.zeros(len(feedback.annotators) + 1, dtype=torch.long)
            lookup[feedback.annotator] = member % len(self.raters.offsets)
            records = self.raters.records(feedback)
            records = replace(records, member=lookup[records.member], viewer=lookup[records.member])
            self.raters = self.raters.with_noise_for(
                self(representation, records.items[:, 0], records.member), records
            )

    def keenness(self, member: Tensor) -> Tensor | float:
        """What each member's margins are multiplied by, if their ratings were more or less noisy: [n]."""
        return self.raters.keenness(member) if self.raters else 1.0

    def expected_ratings(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        """What each member would give each item, in the table's units: [n] twice -> [n, axes]."""
        assert self.raters is not None
        found = zip(self.raters.axes, self.axis_rewards(representation, item, member), strict=False)
        return torch.stack([own.expected(*rewards, member) for own, rewards in found], -1)

    def axis_rewards(
        self, representation: Representation, item: Tensor, member: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each rated axis, the rewards and the variance to average a rating over: [n] each, or []."""
        yield self(representation, item, member), representation.features.new_zeros(())

    def rating_losses(self, scores: Tensor, feedback: Feedback, member: Tensor) -> Tensor:
        """Of a table with ratings, on its first axis: [records, width], [records] -> [records]."""
        assert self.raters is not None
        values = torch.from_numpy(feedback.values).to(scores)
        given, win = values[:, 0], values[:, -1]
        losses = self.raters.loss(scores[:, 0], given.nan_to_num(), member).where(~given.isnan(), 0)
        if feedback.kind != "mixed":
            return losses
        compared = self.likelihood.comparison_loss(scores[:, 0] - scores[:, 1], win.nan_to_num())
        return losses.where(win.isnan(), compared)

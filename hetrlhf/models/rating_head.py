"""The part of a head's interface that turns its rewards into ratings."""

from typing import Self

from torch import Tensor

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
        added = self.raters.strangers(len(feedback.annotators))
        if feedback.kind == "ratings":
            records = added.records(feedback)
            rewards = head(representation, records.items[:, 0], len(self.raters.offsets) - 1 + records.member)
            added = added.fitted(rewards, records, self.likelihood, noise=True, population=False)
        return self.raters.joined(added)

    def keenness(self, member: Tensor) -> Tensor | float:
        """What each member's margins are multiplied by, if their ratings were more or less noisy: [n]."""
        return self.raters.keenness(member) if self.raters else 1.0

    def expected_ratings(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        """What each member would give each item, in the table's units: [n] twice -> [n, axes]."""
        assert self.raters is not None
        rewards = self(representation, item, member)
        variance = self.rating_variance(representation, item, member)
        return self.raters.expected(self.likelihood, rewards, variance, member)[:, None]

    def rating_variance(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        """Of the rewards, as far as `expected_ratings` should average over it: [n] twice -> [n] or []."""
        return representation.features.new_zeros(())

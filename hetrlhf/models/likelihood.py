"""The chance of a record, given the scores of its items."""

import torch
from torch import Tensor

from hetrlhf.convex.likelihood import score_derivatives
from hetrlhf.feedback.records import Kind
from hetrlhf.functional import likelihoods
from hetrlhf.functional.likelihoods import Link
from hetrlhf.models.storable import Storable


class Likelihood(Storable):
    """Bradley-Terry's model of comparisons, or Thurstone's with a probit `link`.

    For another, override `log_win_probability` or, to treat ties in a way of its own, `comparison_loss`.
    """

    kind = "link"

    def __init__(self, link: Link = "logistic") -> None:
        super().__init__()
        self.link, self.logistic = link, link == "logistic" and type(self) is Likelihood

    def log_win_probability(self, margin: Tensor) -> Tensor:
        """Of a response whose score is higher by `margin`: [...] -> [...]."""
        return likelihoods.log_win_probability(margin, self.link)

    def comparison_loss(self, margin: Tensor, win: Tensor) -> Tensor:
        """The negative log likelihood, where `win` is the first response's share of the win: [...] twice."""
        return likelihoods.comparison_loss(margin, win, self.log_win_probability)

    def log_odds(self, margin: Tensor) -> Tensor:
        """Of a win against a loss: [...] -> [...]."""
        if self.logistic:
            return margin
        won = torch.ones_like(margin)
        return self.comparison_loss(margin, 1 - won) - self.comparison_loss(margin, won)

    def derivatives(self, margin: Tensor, win: Tensor) -> tuple[Tensor, Tensor]:
        """The first and second of `comparison_loss` in the margin, the second at least 0: [...] each."""
        if self.logistic:
            return likelihoods.comparison_derivatives(margin, win)
        first, second = score_derivatives(
            lambda own: self.comparison_loss(own[..., 0], win.clone()), margin[..., None]
        )
        return first[..., 0], second[..., 0, 0].clamp(min=0)

    def forward(self, kind: Kind, scores: Tensor, values: Tensor) -> Tensor:
        """Each record's negative log likelihood: [records, width], [records, columns] -> [records]."""
        if kind == "opinions":
            return likelihoods.opinion_loss(scores, values)
        if kind != "rankings":
            return self.comparison_loss(scores[:, 0] - scores[:, 1], values[:, 0])
        if self.logistic:
            return likelihoods.ranking_loss(scores, values)
        # Only the logistic model has a closed form for rankings. Others take each neighbouring pair.
        ranks, order = values.sort()
        margins, wins = -scores.gather(1, order).diff(), (1 + ranks.diff().nan_to_num().sign()) / 2
        return self.comparison_loss(margins, wins).where(~ranks[:, 1:].isnan(), 0).sum(1)


class SquaredError(Likelihood):
    """Ratings with normal noise: a margin is the predicted rating, and a win the one given."""

    def comparison_loss(self, margin: Tensor, win: Tensor) -> Tensor:
        return (margin - win).square() / 2

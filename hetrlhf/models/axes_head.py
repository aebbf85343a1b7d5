"""A head for each rated axis (Experiment 2)."""

from functools import partial
from statistics import geometric_mean
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from hetrlhf.feedback.records import Feedback
from hetrlhf.functional.likelihoods import rating_loss
from hetrlhf.models.basis_head import BasisHead
from hetrlhf.models.head import with_population
from hetrlhf.models.laplace import Observations
from hetrlhf.models.likelihood import SquaredError
from hetrlhf.models.linear_head import scaled_features
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.representation import Representation
from hetrlhf.models.scorer import Scorer, linear_scores


class AxesHead(BasisHead):
    """Predicts each axis in its own units, and learns in standard deviations, so that axes count alike."""

    kind = "axes"
    centre: Tensor
    spread: Tensor

    def __init__(self, width: int, members: int, scales: list[float] | None = None) -> None:
        super().__init__()
        self.scales = scales
        self.own = nn.Parameter(torch.randn(members, width + 1) * 0.02)
        self.register_buffer("centre", torch.zeros(members))
        self.register_buffer("spread", torch.ones(members))

    def take_units(self, ratings: np.ndarray) -> None:
        """Set each axis's units from training `ratings` [records, axes]."""
        spread = np.nanstd(ratings, axis=0)
        self.centre.copy_(torch.from_numpy(np.nanmean(ratings, axis=0)))
        self.spread.copy_(torch.from_numpy(np.where(spread > 0, spread, 1)))

    def basis(self, representation: Representation) -> Tensor:
        return nn.functional.pad(scaled_features(representation), (0, 1), value=1.0)

    def weights(self) -> Tensor:
        intercept = nn.functional.pad(self.centre[:, None], (self.own.shape[1] - 1, 0))
        return with_population(self.own * self.spread[:, None] + intercept, self.member_shares())

    def member_shares(self) -> Tensor:
        """The population's reward is the mean of the axes, each on the common range."""
        return self.own.new_tensor(self.scales or [1.0] * len(self.own)) / len(self.own)

    def expected_ratings(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        return self.all_members(representation)[item]

    def penalty(self) -> Tensor:
        return torch.zeros(())

    def loss(self, representation: Representation, feedback: Feedback, member: Tensor) -> Tensor:
        predicted = self.all_members(representation)[torch.from_numpy(feedback.items[:, 0])]
        return rating_loss(
            predicted / self.spread, torch.from_numpy(feedback.values).to(predicted) / self.spread
        )

    @torch.no_grad()
    def fit(self, representation: Representation, feedback: Feedback, member: Tensor) -> Self:
        """Ridge regression for each axis."""
        features = scaled_features(representation).double()
        item = torch.from_numpy(feedback.items[:, 0])
        for axis, ratings in enumerate(((torch.from_numpy(feedback.values) - self.centre) / self.spread).T):
            rated = ~ratings.isnan()
            if rated.any():
                # One row a text, so that leaving a row out leaves out every rating of that text.
                texts, text = item[rated].unique(return_inverse=True)
                self.own[axis] = _ridge(features[texts], text.bincount(ratings[rated]) / text.bincount())
        return self

    def observations(
        self, representation: Representation, feedback: Feedback, member: Tensor
    ) -> Observations:
        """A rating compares a text with the mean training text.

        Its noise is taken to be the axis's whole variance, which a wide head's residuals would understate.
        """
        ratings = torch.from_numpy(feedback.values - np.nanmean(feedback.values, axis=0))
        record, axis = (~ratings.isnan()).nonzero().T
        variance, item = ratings.square().nanmean(0), torch.from_numpy(feedback.items)[record]
        precision, items = 1 / variance.where(variance > 0, 1), nn.functional.pad(item, (0, 1), value=-1)
        basis = nn.functional.pad(self.gradients(representation, axis[:1])[:, 0], (0, 0, 0, 1))
        scorer = Scorer(partial(linear_scores, basis), SquaredError(), basis)
        pairs = Pairs(items, ratings[record, axis], axis, precision[axis])
        return Observations(scorer, self.weights().detach()[:-1], pairs, precision)


def common_scales(ratings: np.ndarray) -> list[float]:
    """Factors that bring each axis's range in `ratings` [records, axes] to the ranges' geometric mean.

    Axes that were rated on one scale so keep their units. One that never varies is left as it is.
    """
    ranges = np.nanmax(ratings, axis=0) - np.nanmin(ratings, axis=0)
    common = geometric_mean(ranges[ranges > 0]) if ranges.any() else 1
    return [common / own if own else 1.0 for own in ranges.tolist()]


def _ridge(features: Tensor, targets: Tensor) -> Tensor:
    """Weights and intercept, at the penalty with least leave-one-out error: [n, d], [n] -> [d + 1]."""
    mean, level = features.mean(0), targets.mean()
    left, singular, right = torch.linalg.svd(features - mean, full_matrices=False)
    projected = left.T @ (targets - level)
    penalties = singular[0].square().clamp(min=1e-12) * torch.logspace(2, -6, 33).double()[:, None]
    kept = singular.square() / (singular.square() + penalties)
    leverage = kept @ left.T.square() + 1 / len(targets)
    errors = (targets - level - (kept * projected) @ left.T) / (1 - leverage).clamp(min=1e-9)
    penalty = penalties[errors.square().sum(-1).argmin()]
    weights = right.T @ (singular * projected / (singular.square() + penalty))
    return torch.cat([weights, (level - mean @ weights)[None]])

"""The paper's plain heads (Alg 1): a weight vector for each member on a common representation."""

import copy
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hetrlhf.feedback.records import Feedback
from hetrlhf.functional.likelihoods import Link
from hetrlhf.models.basis_head import BasisHead
from hetrlhf.models.columns import COLUMN_VARIANCE
from hetrlhf.models.descent import minimise
from hetrlhf.models.head import POPULATION, with_population
from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.representation import Representation
from hetrlhf.models.scorer import Prior

_INITIAL_SCALE = 0.02  # not zero, or the first step would send the backbone no gradient
_COLUMNS_RIDGE = 1.0
_LEAST_RIDGE = 1e-3


def scaled_features(representation: Representation) -> Tensor:
    """Features over the root of their width, so that one learning rate suits any backbone."""
    return representation.features / representation.features.shape[-1] ** 0.5


def within_ball(vectors: Tensor, bound: float | None) -> Tensor:
    """Map [..., k] smoothly onto the ball |theta| <= bound (Assumption 1), leaving small vectors alone.

    The length becomes bound * sin(length / bound), so an optimiser can reach the boundary and leave it.
    """
    if bound is None:
        return vectors
    return vectors * torch.sinc(torch.linalg.vector_norm(vectors, dim=-1, keepdim=True) / (bound * torch.pi))


class LinearHead(BasisHead):
    """theta_i . psi, where psi is the features or a learned projection of them.

    Args:
        width: of the features.
        members: the number of weight vectors.
        projection: project the features to this many dimensions first.
        bound: the largest norm of a member's weights.
        ridge: the penalty is ridge / 2 times the squared norm of the parameters.
        tied: write each member as common weights plus a deviation with a standard normal prior.
        started: every member begins as the reward `start` . features, and learns a departure from it, which
            is what is bounded and penalised.
    """

    kind = "linear"
    start: Tensor | None  # [width]

    def __init__(
        self,
        width: int,
        members: int,
        projection: int | None = None,
        bound: float | None = None,
        link: Link = "logistic",
        ridge: float = 0.0,
        tied: bool = False,
        started: bool = False,
    ) -> None:
        super().__init__()
        self.bound, self.likelihood, self.ridge = bound, Likelihood(link), ridge
        size = projection or width
        self.own = nn.Parameter(torch.randn(members, size) * (0.1 if projection else _INITIAL_SCALE))
        self.common = nn.Parameter(torch.eye(size)[0] if projection else torch.zeros(size)) if tied else None
        scale = _INITIAL_SCALE if tied else 1.0
        self.projection = nn.Parameter(torch.randn(width, size) * scale) if projection else None
        self.register_buffer("start", torch.zeros(width) if started else None)
        self._reach = bound
        if started:  # its score is one more column, whose weight departs from 1
            self.bound = bound and bound + 1
            self.own.data = pad(self.own.data, (0, 1))
            if self.common is not None:
                self.common.data = pad(self.common.data, (0, 1))
            nn.init.zeros_(self.own if self.projection is None else self.projection)

    def basis(self, representation: Representation) -> Tensor:
        features = scaled_features(representation)
        basis = features if self.projection is None else features @ self.projection
        if self.start is None:
            return basis
        return torch.cat([basis, representation.features @ self.start[:, None]], dim=-1)

    def weights(self) -> Tensor:
        weights = within_ball(self.own if self.common is None else self.own + self.common, self._reach)
        if self.start is not None:
            weights = weights + pad(weights.new_ones(1), (weights.shape[1] - 1, 0))
        return with_population(weights)

    def penalty(self) -> Tensor:
        return self.ridge * super().penalty() + (0 if self.common is None else self.own.square().sum() / 2)

    def fit(self, representation: Representation, feedback: Feedback, member: Tensor) -> Self:
        """Penalised maximum likelihood."""
        minimise(
            lambda: self.loss(representation, feedback, member).sum() + self.penalty(), self.parameters(), 300
        )
        return self

    def restart(self, representation: Representation, feedback: Feedback, member: Tensor) -> None:
        """Go back to the reward `start`, at the scale that fits these records."""
        table = torch.zeros_like(self.weights().detach())
        table[:, -1], log_scale = 1, torch.zeros((), requires_grad=True)

        def objective() -> Tensor:
            head = self.replaced(weights=lambda: log_scale.exp() * table)
            return head.loss(representation, feedback, member).sum() + log_scale.square() / 2

        minimise(objective, [log_scale], 30)
        departure = log_scale.detach().expm1()
        self.own.data = table[:-1] * (
            departure.clamp(-self._reach, self._reach) if self._reach else departure
        )

    def clustering_prior(self) -> Prior:
        """The paper's M step is this estimator, with its own ridge."""
        population = self.weights().detach()[POPULATION]
        return population, torch.eye(len(population)) / max(self.ridge, _LEAST_RIDGE)


def starting_weights(representation: Representation, feedback: Feedback, likelihood: Likelihood) -> Tensor:
    """The reward that gradient steps start from, as weights on the features: [width].

    It is the existing score or, without one, a regression on the table's columns. Only those are read.
    """
    parts, weights = representation.layout, torch.zeros(representation.features.shape[1])
    if parts.existing:
        weights[parts.hidden] = 1
        return weights
    columns = representation.features[:, parts.encoded :]
    # Each column's spread is then about 1, whatever the width of the rest.
    scale = (columns.shape[1] / (COLUMN_VARIANCE * parts.width)) ** 0.5
    head = LinearHead(columns.shape[1], 1, ridge=_COLUMNS_RIDGE).replaced(
        likelihood=copy.deepcopy(likelihood)
    )
    head.fit(
        replace(representation, features=columns * scale),
        feedback,
        torch.zeros(len(feedback), dtype=torch.long),
    )
    weights[parts.encoded :] = head.own.detach()[0] * scale / columns.shape[1] ** 0.5
    return weights

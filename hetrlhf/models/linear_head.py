"""The paper's plain heads (Alg 1): a weight vector for each member on a common representation."""

from typing import Any

import torch
from torch import Tensor, nn

from hetrlhf.feedback.records import Feedback
from hetrlhf.functional.likelihoods import Link
from hetrlhf.models.head import Head, Representation
from hetrlhf.models.objective import minimise, preference_loss

_INITIAL_SCALE = 0.02  # not zero, or the first step would send the backbone no gradient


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


def with_population(weights: Tensor, shares: Tensor) -> Tensor:
    """Append the members' mean, weighted by `shares` [members]: [members, k] -> [members + 1, k]."""
    return torch.cat([weights, (shares @ weights)[None]])


class LinearHead(Head):
    """theta_i . psi, where psi is the features or a learned projection of them.

    Args:
        width: of the features.
        members: the number of weight vectors.
        projection: project the features to this many dimensions first.
        bound: the largest norm of a member's weights.
        ridge: the penalty is ridge / 2 times the squared norm of the parameters.
        tied: write each member as common weights plus a deviation with a standard normal prior.
    """

    kind = "linear"

    def __init__(
        self,
        width: int,
        members: int,
        projection: int | None = None,
        bound: float | None = None,
        link: Link = "logistic",
        ridge: float = 0.0,
        tied: bool = False,
    ) -> None:
        super().__init__()
        self.width, self.members, self.bound, self.link, self.ridge = width, members, bound, link, ridge
        size = projection or width
        self.own = nn.Parameter(torch.randn(members, size) * (0.1 if projection else _INITIAL_SCALE))
        self.common = nn.Parameter(torch.eye(size)[0] if projection else torch.zeros(size)) if tied else None
        scale = _INITIAL_SCALE if tied else 1.0
        self.projection = nn.Parameter(torch.randn(width, size) * scale) if projection else None

    def settings(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in ("width", "members", "bound", "link", "ridge")}
        projection = None if self.projection is None else self.projection.shape[1]
        return plain | {"projection": projection, "tied": self.common is not None}

    def basis(self, representation: Representation) -> Tensor:
        features = scaled_features(representation)
        return features if self.projection is None else features @ self.projection

    def weights(self) -> Tensor:
        weights = within_ball(self.own if self.common is None else self.own + self.common, self.bound)
        return with_population(weights, weights.new_full((self.members,), 1 / self.members))

    def penalty(self) -> Tensor:
        squares = sum((parameter.square().sum() for parameter in self.parameters()), self.own.new_zeros(()))
        deviations = 0 if self.common is None else self.own.square().sum()
        return (self.ridge * squares + deviations) / 2

    def solve(self, representation: Representation, feedback: Feedback, member: Tensor) -> None:
        """Penalised maximum likelihood on fixed features; `member` [records] gave each record."""
        items, values = torch.from_numpy(feedback.items), torch.from_numpy(feedback.values).float()

        def objective() -> Tensor:
            scores = self(representation, items, member[:, None])
            return preference_loss(feedback.kind, scores, values, self.link).sum() + self.penalty()

        minimise(objective, self.parameters(), iterations=300)

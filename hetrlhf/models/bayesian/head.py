"""The fitted Bayesian head: posterior means as basis and weights, and how unsure both are."""

import copy
import math
from typing import Any, Self

import torch
from torch import Tensor

from hetrlhf.models.bayesian.features import FeatureMap
from hetrlhf.models.bayesian.known import KnownTexts
from hetrlhf.models.head import POPULATION, Head, Representation

# Weights are fitted on the basis as it is, so they make up for part of its error. Set by simulation.
_UNCOMPENSATED = 0.5
# The draws of a scale are skewed: even on coin flips their mean lies up to 2.2 standard deviations from zero.
_SCALE_MARGIN = 1.4
_SIMULATED_DRAWS = 64  # for a head of format 1, which kept variances and no draws


class BayesianHead(Head):
    """Column 0 of the basis is the population's reward. The others are directions of disagreement.

    They come largest first, each scaled so that a compared pair typically differs by 1 along it. A
    member's weights are 1 and then its deviation.

    Args:
        features: the settings of the `FeatureMap`.
        members: how many there are.
        columns: of the basis.
        texts: how many training texts have an effect of their own.
        responses: see `KnownTexts`.
        draws: how many posterior draws of the basis are kept.
    """

    kind = "bayesian"
    slopes: Tensor  # [features, columns]
    slope_errors: Tensor  # [draws, features, columns], posterior draws less their mean
    slope_variance: Tensor  # [features, columns], of a further, independent error
    population_errors: Tensor  # [draws, columns], each draw's error in column 0, regressed on the basis
    effects: Tensor  # [texts + 1, columns]; the last row, for any other text, is zero
    text_variance: Tensor  # [texts + 1, columns]: of a known text's basis; last, of any other's effect
    unexplained: Tensor  # [], the variance of the part of a member's reward that the columns miss
    means: Tensor  # [members + 1, columns]
    covariances: Tensor  # [members + 1, columns, columns]; the last is the prior of a new annotator

    def __init__(
        self,
        features: dict[str, int],
        members: int,
        columns: int,
        texts: int,
        responses: int | None,
        draws: int,
    ) -> None:
        super().__init__()
        self.features, self.known = FeatureMap(**features), KnownTexts(texts, responses)
        for name in ("slopes", "slope_variance"):
            self.register_buffer(name, torch.zeros(self.features.size, columns))
        for name in ("effects", "text_variance"):
            self.register_buffer(name, torch.zeros(texts + 1, columns))
        self.register_buffer("slope_errors", torch.zeros(draws, self.features.size, columns))
        self.register_buffer("population_errors", torch.zeros(draws, columns))
        self.register_buffer("unexplained", torch.zeros(()))
        self.register_buffer("means", torch.zeros(members + 1, columns))
        self.register_buffer("covariances", torch.zeros(members + 1, columns, columns))

    def settings(self) -> dict[str, Any]:
        sizes = {
            "members": len(self.means) - 1,
            "columns": self.means.shape[1],
            "texts": len(self.known.keys),
        }
        sizes["draws"] = len(self.slope_errors)
        return {"features": self.features.settings, "responses": self.known.responses} | sizes

    @property
    def rank(self) -> int:
        return self.means.shape[1] - 1

    def copy(self) -> Self:
        """A head that shares every tensor until one is replaced."""
        copied = copy.copy(self)
        copied._buffers = dict(self._buffers)
        return copied

    def shared_by(self, members: int) -> Self:
        """A head of rank 0, with so many members."""
        head, rows = self.copy(), [0] * members + [POPULATION]
        head.means, head.covariances = self.means[rows], self.covariances[rows]
        return head

    def basis(self, representation: Representation) -> Tensor:
        return self.features(representation) @ self.slopes + self.effects[self.known(representation)]

    def weights(self) -> Tensor:
        return self.means

    def weight_covariances(self) -> Tensor:
        """Given the basis: [members + 1, k, k]. The last is the spread of the population."""
        return self.covariances

    def basis_variance(self, representation: Representation) -> Tensor:
        """The posterior variance of each entry of the basis: [items, k]."""
        text = self.known(representation)
        features = self.features(representation)
        from_slopes = features.square() @ self.slope_variance
        for errors in self.slope_errors:
            from_slopes += (features @ errors).square() / len(self.slope_errors)
        return self.text_variance[text] + from_slopes * (text == len(self.known.keys))[:, None]

    def basis_errors(self, representation: Representation) -> Tensor:
        """Similar texts err together, as the slopes do, and each text by its own `basis_variance`."""
        generator, draws = torch.Generator().manual_seed(0), len(self.slope_errors) or _SIMULATED_DRAWS
        slopes = torch.randn(draws, *self.slopes.shape, generator=generator) * self.slope_variance.sqrt()
        errors = self.features(representation) @ (
            slopes + self.slope_errors if len(self.slope_errors) else slopes
        )
        texts, text = representation.key.unique(return_inverse=True)
        effects = torch.randn(draws, len(texts), self.rank + 1, generator=generator)[:, text]
        errors += effects * self.text_variance[-1].sqrt()
        variance = self.basis_variance(representation)
        variance[:, 1:] *= _UNCOMPENSATED
        return errors * (variance / errors.square().mean(0).clamp(min=1e-20)).sqrt()

    def scale_errors(self) -> Tensor | None:
        return _SCALE_MARGIN * self.population_errors if len(self.population_errors) else None

    def reward_variance(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        """The posterior variance of the scores of `forward`: [...] -> [...].

        It is measured from the reward of an average training text. For POPULATION it is the variance
        of the reward of an annotator of whom nothing is known.
        """
        item, member = torch.broadcast_tensors(item, member)
        basis, variance = self.basis(representation)[item], self.basis_variance(representation)[item]
        if not len(self.slope_errors):  # a head of format 1
            return self._variance(basis, variance, member)
        of_basis = _UNCOMPENSATED * (variance * self.means[member].square()).sum(-1)
        return self._variance(basis, basis.new_zeros(()), member) + of_basis + self.unexplained

    def win_probability(self, representation: Representation, pair: Tensor, member: Tensor) -> Tensor:
        """Averaged over the posterior, so it is nearer a half than the sigmoid of the mean margin."""
        basis = self.basis(representation)
        difference = basis[pair[:, 0]] - basis[pair[:, 1]]
        # The scale of the basis already allows for its usual error, but not for a new text's own effect.
        new_texts = (self.known(representation) == len(self.known.keys))[pair].sum(1, keepdim=True)
        variance = self._variance(difference, new_texts * self.text_variance[-1], member)
        return ((difference * self.means[member]).sum(-1) * flattening(variance)).sigmoid()

    def _variance(self, basis: Tensor, basis_variance: Tensor, member: Tensor) -> Tensor:
        """Of basis . weights, taking the two as independent: [..., k] twice, [...] -> [...]."""
        squares = self.means.square() + self.covariances.diagonal(dim1=1, dim2=2)
        # In chunks, since a covariance for each of a million rows would take gigabytes.
        chunks = zip(
            basis.reshape(-1, basis.shape[-1]).split(4096), member.flatten().split(4096), strict=True
        )
        of_weights = [
            ((rows[:, None] @ self.covariances[whose])[:, 0] * rows).sum(-1) for rows, whose in chunks
        ]
        return torch.cat(of_weights).view(member.shape) + (basis_variance * squares[member]).sum(-1)


def flattening(variance: Tensor) -> Tensor:
    """E sigmoid(x) is about sigmoid(mean * this) for a normal x (MacKay 1992): [...] -> [...]."""
    return (1 + variance * math.pi / 8).rsqrt()

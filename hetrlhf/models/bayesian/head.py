"""The fitted Bayesian head: posterior means as basis and weights, and how unsure both are."""

import math
from typing import Any

import torch
from torch import Tensor

from hetrlhf.models.bayesian.features import FeatureMap
from hetrlhf.models.head import Head, Representation


class BayesianHead(Head):
    """Column 0 of the basis is the population's reward. The others are directions of disagreement.

    They come largest first, each scaled so that a compared pair typically differs by 1 along it. A
    member's weights are 1 and then its deviation.

    Args:
        features: the settings of the `FeatureMap`.
        members: how many there are.
        columns: of the basis.
        texts: how many training texts have an effect of their own.
    """

    kind = "bayesian"
    slopes: Tensor  # [features, columns]
    slope_variance: Tensor  # [features, columns]
    keys: Tensor  # [texts], ascending
    effects: Tensor  # [texts + 1, columns]; the last row, for any other text, is zero
    text_variance: Tensor  # [texts + 1, columns]: of a known text's basis; last, of any other's effect
    means: Tensor  # [members + 1, columns]
    covariances: Tensor  # [members + 1, columns, columns]; the last is the prior of a new annotator

    def __init__(self, features: dict[str, int], members: int, columns: int, texts: int) -> None:
        super().__init__()
        self.features = FeatureMap(**features)
        for name in ("slopes", "slope_variance"):
            self.register_buffer(name, torch.zeros(self.features.size, columns))
        for name in ("effects", "text_variance"):
            self.register_buffer(name, torch.zeros(texts + 1, columns))
        self.register_buffer("keys", torch.zeros(texts, dtype=torch.int64))
        self.register_buffer("means", torch.zeros(members + 1, columns))
        self.register_buffer("covariances", torch.zeros(members + 1, columns, columns))

    def settings(self) -> dict[str, Any]:
        sizes = {"members": len(self.means) - 1, "columns": self.means.shape[1], "texts": len(self.keys)}
        return {"features": self.features.settings} | sizes

    @property
    def rank(self) -> int:
        return self.means.shape[1] - 1

    def basis(self, representation: Representation) -> Tensor:
        return self.features(representation) @ self.slopes + self.effects[self._text(representation)]

    def weights(self) -> Tensor:
        return self.means

    def weight_covariances(self) -> Tensor:
        """Given the basis: [members + 1, k, k]. The last is the spread of the population."""
        return self.covariances

    def basis_variance(self, representation: Representation) -> Tensor:
        """The posterior variance of each entry of the basis: [items, k]."""
        text = self._text(representation)
        from_slopes = self.features(representation).square() @ self.slope_variance
        return self.text_variance[text] + from_slopes * (text == len(self.keys))[:, None]

    def reward_variance(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        """The posterior variance of the scores of `forward`: [...] -> [...].

        It is measured from the reward of an average training text. For POPULATION it is the variance
        of the reward of an annotator of whom nothing is known.
        """
        item, member = torch.broadcast_tensors(item, member)
        basis, variance = self.basis(representation)[item], self.basis_variance(representation)[item]
        return self._variance(basis, variance, member)

    def win_probability(self, representation: Representation, pair: Tensor, member: Tensor) -> Tensor:
        """Averaged over the posterior, so it is nearer a half than the sigmoid of the mean margin."""
        basis = self.basis(representation)
        difference = basis[pair[:, 0]] - basis[pair[:, 1]]
        # The scale of the basis already allows for its usual error, but not for a new text's own effect.
        new_texts = (self._text(representation) == len(self.keys))[pair].sum(1, keepdim=True)
        variance = self._variance(difference, new_texts * self.text_variance[-1], member)
        return ((difference * self.means[member]).sum(-1) * flattening(variance)).sigmoid()

    def _text(self, representation: Representation) -> Tensor:
        """Each item's row of `effects`: [items]."""
        at = torch.searchsorted(self.keys, representation.key.contiguous())
        padded = torch.cat([self.keys, self.keys.new_zeros(1)])
        return at.where(padded[at] == representation.key, len(self.keys))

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

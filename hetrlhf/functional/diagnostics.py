"""The quantities that the paper's bounds depend on, for rewards linear in a frozen representation."""

import torch
from torch import Tensor

from hetrlhf.functional.numerics import narrow, widen

# An eigenvalue this far below the largest is rounding in float32 features, not a direction of the data.
_RANK_TOLERANCE = 1e-10


def diversity(weights: Tensor, covariance: Tensor | None = None) -> Tensor:
    """How evenly members' heads fill the representation (Assumption 2): [members, k] -> [].

    The smallest eigenvalue of Theta Theta', times k over its trace: 1 when the heads spread evenly,
    0 when they miss a direction. Given the `covariance` [k, k] of feature differences, the features are
    whitened first and k counts the directions in which they vary, so no change of basis alters it.
    """
    heads = widen(weights)
    if covariance is not None:
        variances, directions = _spectrum(covariance)
        heads = (heads @ directions * variances.sqrt())[:, variances > 0]
    if heads.shape[0] < heads.shape[1] or not heads.any():
        return weights.new_zeros(())
    energy = torch.linalg.svdvals(heads).square()
    return narrow(energy[-1] / energy.mean(), weights)


def concentrability(shift: Tensor, covariance: Tensor) -> Tensor:
    """How badly comparisons cover a target policy (Definition 3.1): [..., k], [..., k, k] -> [...].

    `shift` is the policy's mean features less the reference's, and `covariance` the mean outer product
    of the compared feature differences. It is infinite if the shift leaves the span of the comparisons.
    """
    variances, directions = _spectrum(covariance)
    energy = (widen(shift)[..., None, :] @ directions)[..., 0, :].square()
    seen = variances > 0
    norm = (energy / variances.where(seen, torch.inf)).sum(-1).sqrt()
    unseen = energy.where(~seen, 0).sum(-1) > _RANK_TOLERANCE * energy.sum(-1)
    return narrow(norm.masked_fill(unseen, torch.inf), shift)


def label_discrepancy(differences: Tensor, first: Tensor, second: Tensor, bound: float = 1.0) -> Tensor:
    """How far apart two members' labels are (Definition 3.3): [pairs, k], [..., pairs] twice -> [...].

    `first` and `second` are the members' win probabilities on the same pairs. The result is the largest
    gap between their expected logistic log likelihoods under any head of norm at most `bound`.
    """
    return bound * ((first - second) @ differences / len(differences)).norm(dim=-1)


def whitening(covariance: Tensor) -> Tensor:
    """The map to features of unit variance, in the directions that vary: [k, k] -> [k, rank]."""
    variances, directions = _spectrum(covariance)
    return (directions * variances.rsqrt())[:, variances > 0]


def _spectrum(covariance: Tensor) -> tuple[Tensor, Tensor]:
    variances, directions = torch.linalg.eigh(widen(covariance))
    return variances.where(variances > _RANK_TOLERANCE * variances[..., -1:], 0), directions

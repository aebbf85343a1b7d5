"""Confidence sets from one member's comparisons, on a frozen representation."""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from hetrlhf.convex.ellipsoid import Ellipsoid
from hetrlhf.convex.likelihood import HeadLoss, LikelihoodRatioSet
from hetrlhf.errors import InputError

ConfidenceSet = Ellipsoid | LikelihoodRatioSet


def checked_level(level: float) -> float:
    if not 0 < level < 1:
        raise InputError(f"a confidence level lies between 0 and 1, such as 0.95; {level} does not")
    return level


def calibrated_radius(dimension: int, level: float, labels: float = math.inf) -> float:
    """The radius, in the norm of the loss's Hessian, that holds the true head with probability `level`."""
    from scipy import special

    # A fitted head overstates its margins, which flattens the Hessian and would over-cover. The size of this
    # correction was set by simulation, and its cap keeps very sure annotators covered.
    correction = 1 - min(0.7 * dimension / max(labels, 1), 0.05)
    return math.sqrt(correction * special.chdtri(dimension, 1 - checked_level(level)))


def share_limits(share: Tensor, level: float) -> Tensor:
    """From an estimate of a share and its standard error [2] to its confidence interval [2]."""
    reach = -NormalDist().inv_cdf((1 - checked_level(level)) / 2) * share[1]
    return torch.stack([share[0] - reach, share[0] + reach]).clamp(0, 1)


def fit_ellipsoid(
    differences: Tensor,
    wins: Tensor,
    level: float = 0.95,
    bound: float | None = None,
    ridge: float | None = None,
) -> Ellipsoid:
    """Fit a head to comparisons, and put the calibrated ellipsoid around it (Alg 5).

    Args:
        differences: [n, d], the first response's features less the second's.
        wins: [n], the first response's share of the win.
        level: the chance of holding the true head. For N members at once, use 1 - (1 - level) / N.
        bound: the paper's B, a known limit on the true head's norm.
        ridge: the prior's precision; by default a weak one that adapts to the features' scale.
    """
    loss = HeadLoss.of_comparisons(differences, wins, ridge)
    centre = loss.fit()
    radius = calibrated_radius(len(centre), level, len(wins))
    return Ellipsoid.from_matrix(centre, loss.derivatives(centre)[1], radius, bound)


def fit_likelihood_ratio_set(
    loss: HeadLoss, level: float = 0.95, bound: float | None = None
) -> LikelihoodRatioSet:
    """Fit a head, and keep those whose loss is within Wilks's chi-squared budget of it (Alg 6)."""
    centre = loss.fit()
    return LikelihoodRatioSet(loss, centre, calibrated_radius(len(centre), level) ** 2 / 2, bound)


def paper_ellipsoid(
    differences: Tensor,
    centre: Tensor,
    max_reward: float,
    level: float = 0.95,
    bound: float | None = None,
    *,
    members: int = 1,
    log_covering: float = 0.0,
    ridge: float = 0.0,
    constant: float = 1.0,
) -> Ellipsoid:
    """Eq F.1 with the paper's own norm and radius, around a head `centre` [d] fitted to `differences` [n, d].

    `max_reward` is R_max, `members` N, `log_covering` the log bracketing number of the reward class, `ridge`
    lambda, and `constant` C_8, which the paper leaves open.
    """
    labels, dimension = differences.shape
    log_odds = -math.log1p(-checked_level(level))
    xi = 1 / (1 + math.exp(-2 * max_reward))
    kappa = 2 + 2 * math.cosh(2 * max_reward)  # 1 / eta
    representation = dimension * kappa**2 * (log_covering + log_odds) / members
    own_head = dimension + math.log(members) + log_odds
    zeta = constant * ((xi * kappa) ** 2 * (representation + own_head) / labels + ridge * (bound or 0) ** 2)
    differences = differences.double()
    return Ellipsoid.from_matrix(centre, differences.T @ differences / labels, math.sqrt(zeta), bound)

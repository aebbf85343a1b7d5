"""The alpha-divergence whose sum the opinion pool minimises (Remark 5, Theorem I.3)."""

import math

import torch
from torch import Tensor

from hetrlhf.errors import InputError
from hetrlhf.functional.numerics import checked_alpha, guarded_log, guarded_logsumexp, narrow, shares

NO_COSTS_AT_INFINITY = (
    "there is no divergence, and so no cost, at infinite alpha: pooling by minimum or maximum ignores a "
    "duplicated member, which no sum of divergences does"
)
_SERIES_BELOW = 1e-2
_SERIES_TERMS = 6


def divergence(p: Tensor, q: Tensor, alpha: float) -> Tensor:
    """(1 - sum p^alpha q^(1-alpha)) / (alpha (1-alpha)): [..., answers] twice -> [...].

    It is KL(q || p) at alpha = 0 and KL(p || q) at 1. Both arguments are first scaled to sum to 1.
    """
    return narrow(_log_divergence(p, q, alpha).exp(), p)


def log_divergence(p: Tensor, q: Tensor, alpha: float) -> Tensor:
    """The log of `divergence`, finite even where that overflows: [..., answers] twice -> [...]."""
    return narrow(_log_divergence(p, q, alpha), p)


def log_divergence_from_logs(
    log_p: Tensor, log_q: Tensor, alpha: float, log_ratio: Tensor | None = None
) -> Tensor:
    """`log_divergence` of normalised log probabilities: [..., answers] twice -> [...].

    A caller who knows log p - log q to more digits than the subtraction leaves passes it as `log_ratio`.

    With t = log(p/q), an answer adds q t^2 exp[0, alpha t, t], where exp[...] is the second divided
    difference of exp. Every term is then non-negative, and alpha = 0 and 1 are no special cases.
    """
    in_p, in_q = log_p > -torch.inf, log_q > -torch.inf
    ratio = (log_p - log_q if log_ratio is None else log_ratio).where(in_p & in_q, 0)
    size, rising = ratio.abs(), ratio > 0
    low, middle, high = sorted((0, alpha, 1))
    largest_node = torch.where(rising, log_p + (high - 1) * ratio, log_q + low * ratio)
    to_middle_node = torch.where(rising, (high - middle) * size, (middle - low) * size)
    difference = _second_divided_difference(to_middle_node, (high - low) * size)
    terms = largest_node + 2 * guarded_log(size) + difference.log()

    only_in_q = log_q - math.log(alpha) if alpha > 0 else torch.inf
    only_in_p = log_p - math.log1p(-alpha) if alpha < 1 else torch.inf
    return guarded_logsumexp(terms.where(in_p | ~in_q, only_in_q).where(in_q | ~in_p, only_in_p))


def finite_alpha(alpha: float) -> float:
    alpha = checked_alpha(alpha)
    if math.isinf(alpha):
        raise InputError(NO_COSTS_AT_INFINITY)
    return alpha


def _log_divergence(p: Tensor, q: Tensor, alpha: float) -> Tensor:
    if p.shape[-1:] != q.shape[-1:]:
        raise InputError(f"p and q must end in the same answers, not {list(p.shape)} and {list(q.shape)}")
    log_p, log_q = guarded_log(shares(p, "p")), guarded_log(shares(q, "q"))
    return log_divergence_from_logs(log_p, log_q, finite_alpha(alpha))


def _second_divided_difference(near: Tensor, far: Tensor) -> Tensor:
    """exp[0, -near, -far] for 0 <= near <= far."""
    close = far < _SERIES_BELOW
    a, b = -near.where(close, 0), -far.where(close, 0)
    power = symmetric = torch.ones_like(a)
    series = symmetric / 2
    for order in range(1, _SERIES_TERMS):
        power = power * a
        symmetric = symmetric * b + power
        series = series + symmetric / math.factorial(order + 2)
    quotient = (_mean_decay(near) - (-near).exp() * _mean_decay(far - near)) / far.where(~close, 1)
    return series.where(close, quotient)


def _mean_decay(span: Tensor) -> Tensor:
    """(1 - exp(-span)) / span, which is exp[0, -span]."""
    tiny = span < 1e-8
    return torch.where(tiny, 1 - span / 2, -(-span).expm1() / span.where(~tiny, 1))

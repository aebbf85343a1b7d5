"""Probabilistic opinion pooling (section 4.2)."""

import torch
from torch import Tensor

from hetrlhf.errors import InputError
from hetrlhf.functional.aggregation import aggregate_rewards, member_shares
from hetrlhf.functional.numerics import checked_alpha, guarded_log, narrow, shares, widen


def pool_opinions(opinions: Tensor, alpha: float, weights: Tensor | None = None) -> Tensor:
    """Agg-p (Eq 4.3), the normalised power mean of opinions: [..., members, answers] -> [..., answers].

    Each opinion is first scaled to sum to 1. `weights` is [..., members]. At alpha <= 0 one zero vetoes
    an answer, and it is an error if every answer is vetoed.
    """
    return narrow(log_pool(log_opinions(opinions), alpha, weights).exp(), opinions)


def pool_rewards(rewards: Tensor, alpha: float, weights: Tensor | None = None) -> Tensor:
    """The pool of members' Plackett-Luce choices (Theorem 4.2): [..., members, answers] -> [..., answers].

    It equals softmax(Agg(r - logsumexp r)), so a member's offset changes nothing.
    """
    return narrow(log_pool(widen(rewards).log_softmax(-1), alpha, weights).exp(), rewards)


def log_opinions(opinions: Tensor) -> Tensor:
    """Checked, normalised and widened log probabilities: [..., members, answers] -> the same."""
    if opinions.ndim < 2 or 0 in opinions.shape[-2:]:
        raise InputError(f"opinions must have shape [..., members, answers], not {list(opinions.shape)}")
    return guarded_log(shares(opinions, "opinions"))


def log_pool(log_probabilities: Tensor, alpha: float, weights: Tensor | None = None) -> Tensor:
    """Eq 4.3 in logs: [..., members, answers] -> [..., answers]."""
    alpha = checked_alpha(alpha)
    by_answer = log_probabilities.mT
    share = member_shares(weights, by_answer)[..., None, :]
    if 0 < alpha < 1:
        # Zeros put log(backing) / alpha into the log mean, which at small alpha would swamp the rest of
        # its digits. Taken apart, that term cancels exactly between answers with equal backing.
        backers = share * (by_answer > -torch.inf)
        backing = backers.sort(-1).values.sum(-1)
        among_backers = aggregate_rewards(by_answer, alpha, backers.where(backing[..., None] > 0, share))
        log_means = among_backers + guarded_log(backing / backing.amax(-1, keepdim=True)) / alpha
    else:
        log_means = aggregate_rewards(by_answer, alpha, share)
    vetoed = (log_means == -torch.inf).all(-1)
    if vetoed.any():
        where = f" at index {vetoed.nonzero()[0].tolist()}" if vetoed.ndim else ""
        raise InputError(
            f"every answer{where} is vetoed: at alpha = {alpha:g} one member's zero rules an answer out"
        )
    return log_means.log_softmax(-1)

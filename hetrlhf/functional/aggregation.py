"""Reward aggregation (section 4.1 and Appendix I.1), and the anchoring that has to come before it."""

import math

import torch
from torch import Tensor

from hetrlhf.errors import InputError
from hetrlhf.functional.numerics import checked_alpha, guarded_log, narrow, shares, widen


def aggregate_rewards(rewards: Tensor, alpha: float, weights: Tensor | None = None) -> Tensor:
    """Agg (Eq 4.1), log(mean exp(alpha r)) / alpha: [..., members] -> [...].

    It is the minimum at alpha = -inf, the mean at 0 and the maximum at inf. `weights` broadcasts
    against `rewards` and need not sum to 1; a member of weight 0 is absent, whatever its reward.
    """
    alpha = checked_alpha(alpha)
    if rewards.ndim == 0 or rewards.shape[-1] == 0:
        raise InputError(f"rewards need a last axis of one or more members, not shape {list(rewards.shape)}")
    share = member_shares(weights, rewards)
    values, present = widen(rewards), share > 0
    if alpha == 0:
        return narrow((values.where(present, 0) * share).sum(-1), rewards)
    sign = math.copysign(1, alpha)
    extreme = sign * (sign * values).where(present, -torch.inf).amax(-1, keepdim=True)
    if math.isinf(alpha):
        return narrow(extreme[..., 0], rewards)

    # Any pivot gives the same value, so none of the gradient goes through it.
    pivot = extreme.detach()
    half_gap = (values / 2 - pivot / 2).where(present, -sign * torch.inf).where(pivot.isfinite(), 0)
    exponent = alpha * half_gap * 2
    mean = (share * exponent.exp()).sum(-1)
    # Near 1, where small alphas put it, the mean's digits are all in its distance from 1.
    mean_less_one = (share * exponent.expm1()).sum(-1).clamp(min=-0.75)
    log_mean = torch.where(mean > 0.5, mean_less_one.log1p(), mean.log())
    return narrow(pivot[..., 0] + log_mean / alpha, rewards)


def aggregate_rewards_prime(rewards: Tensor, alpha: float, weights: Tensor | None = None) -> Tensor:
    """Agg' (Eq 4.2), mean (exp(alpha r) - 1) / alpha: [..., members] -> [...].

    It ranks single responses as Agg does, but its expectations differ. Alpha must be finite.
    """
    alpha = checked_alpha(alpha)
    if math.isinf(alpha):
        raise InputError(
            "at infinite alpha Agg' is 0 or infinite and ranks nothing; aggregate_rewards has the limit"
        )
    aggregate = aggregate_rewards(widen(rewards), alpha, weights)
    if alpha == 0:
        return narrow(aggregate, rewards)
    exponent = alpha * aggregate
    large = exponent > 50  # exp alone can overflow where its quotient by alpha fits
    quotient = math.copysign(1, alpha) * (exponent.where(large, -torch.inf) - math.log(abs(alpha))).exp()
    return narrow(quotient + exponent.where(~large, 0).expm1() / alpha, rewards)


def aggregate_rewards_scale_free(rewards: Tensor, alpha: float, weights: Tensor | None = None) -> Tensor:
    """The scale-independent rule (Appendix I.1) on non-negative rewards: [..., members] -> [...].

    This is the power mean, (mean r^alpha)^(1/alpha). It orders reward vectors as the printed sum and
    product do, and unlike them is continuous at alpha = 0 and has limits at infinity.
    """
    if ((rewards < 0) & (member_shares(weights, rewards) > 0)).any():
        raise InputError("the scale-independent rule needs non-negative rewards")
    return narrow(aggregate_rewards(guarded_log(widen(rewards)), alpha, weights).exp(), rewards)


def anchor_rewards(rewards: Tensor, reference: Tensor | None = None) -> Tensor:
    """Subtract each member's mean over a candidate set: [..., candidates, members] -> the same.

    Comparisons cannot see a member's offset, yet Agg weighs the member by exp(alpha offset).
    `reference` [..., candidates] is the distribution to average under, by default uniform.
    """
    weights = None if reference is None else reference[..., None, :]
    return rewards - aggregate_rewards(rewards.mT, 0, weights)[..., None, :]


def member_shares(weights: Tensor | None, rewards: Tensor) -> Tensor:
    """Weights that sum to 1 over the members of `rewards` [..., members], equal by default."""
    members = rewards.shape[-1]
    if weights is None:
        weights = torch.ones(members, device=rewards.device)
    if weights.shape[-1:] != (members,):
        raise InputError(f"weights of shape {list(weights.shape)} do not end in {members}, one for each")
    return shares(weights.to(rewards.device), "weights")

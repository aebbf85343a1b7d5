"""The costs that make honest opinions each member's best report (Eq I.3), in closed form."""

import math

import torch
from torch import Tensor

from hetrlhf.functional.aggregation import aggregate_rewards
from hetrlhf.functional.divergences import finite_alpha, log_divergence_from_logs
from hetrlhf.functional.numerics import narrow, widen
from hetrlhf.functional.pooling import log_opinions, log_pool

# Below this, p^alpha is too close to 1 to be summed as it is.
_SMALL_ALPHA = 1e-2
# A member whose share of every answer is under exp(this) moves the pool linearly, to the last digit.
_LINEAR_LOG_SHARE = -40.0


def vcg_costs(opinions: Tensor, alpha: float) -> Tensor:
    """What each member's report costs the others in divergence: [..., members, answers] -> [..., members].

    Time and memory are O(members x answers). Alpha must be finite.
    """
    return narrow(_log_costs(log_opinions(opinions), alpha).exp(), opinions)


def log_vcg_costs(opinions: Tensor, alpha: float) -> Tensor:
    """The log of `vcg_costs`, which at large |alpha| leave the range of floats."""
    return narrow(_log_costs(log_opinions(opinions), alpha), opinions)


def reward_vcg_costs(rewards: Tensor, alpha: float) -> Tensor:
    """The costs of reporting rewards (Remark 2): [..., members, answers] -> [..., members].

    Each member's rewards stand for its Plackett-Luce opinion, and the outcome is `pool_rewards`.
    """
    return narrow(_log_costs(widen(rewards).log_softmax(-1), alpha).exp(), rewards)


def _log_costs(log_p: Tensor, alpha: float) -> Tensor:
    """c_i = (N-1) Z^alpha d(q_-i, q), where q_-i is the others' pool and Z its normaliser."""
    alpha = finite_alpha(alpha)
    log_q = log_pool(log_p, alpha)[..., None, :]
    members = log_p.shape[-2]
    if members == 1:
        return 0 * log_p.amax(-1) - torch.inf  # a cost of 0 that autograd can still go through
    scaled_divergence = _near_geometric if abs(alpha) < _SMALL_ALPHA else _from_shares
    return math.log(members - 1) + scaled_divergence(log_p, log_q, alpha)


def _near_geometric(log_p: Tensor, log_q: Tensor, alpha: float) -> Tensor:
    """log(Z^alpha d(q_-i, q)) for small alpha, from sums of (p^alpha - 1) / alpha."""
    others = log_p.shape[-2] - 1
    backs = (log_p > -torch.inf).to(log_p.dtype)
    logs = log_p.where(backs > 0, 0)
    terms = (alpha * logs).expm1() / alpha if alpha else logs
    backers = backs.sum(-2, keepdim=True) - backs
    mean = (terms.sum(-2, keepdim=True) - terms) / backers.clamp(min=1)
    log_means = (alpha * mean).log1p() / alpha if alpha else mean
    most_backers = backers.amax(-1, keepdim=True)
    if alpha > 0:
        log_means = log_means + (backers / most_backers).log() / alpha
    else:
        log_means = log_means.where(backers == others, -torch.inf)
    log_scale = alpha * log_means.logsumexp(-1) + (most_backers[..., 0] / others).log()
    return log_scale + log_divergence_from_logs(log_means.log_softmax(-1), log_q, alpha)


def _from_shares(log_p: Tensor, log_q: Tensor, alpha: float) -> Tensor:
    """log(Z^alpha d(q_-i, q)) from each member's share of each answer's sum of p^alpha.

    Z^alpha can be 1e300 where q_-i and q agree to 200 digits, so their ratio comes from the share that
    was taken away, never from subtracting the two pools.
    """
    members = log_p.shape[-2]
    log_mean = aggregate_rewards(log_p.mT, alpha)[..., None, :]
    alive = log_mean > -torch.inf
    log_share = (alpha * (log_p - log_mean) - math.log(members)).where(alive, -torch.inf)
    rescale = math.log1p(-1 / members) / alpha

    # Only an answer's leading member can hold nearly all of the sum, so only its rest is summed afresh.
    leads = torch.zeros_like(log_p, dtype=torch.bool).scatter(-2, (alpha * log_p).argmax(-2, True), True)
    without_leader = aggregate_rewards(log_p.mT, alpha, ~leads.mT)[..., None, :]
    leader_move = (without_leader - log_mean + rescale).where(alive, 0)

    # A cost is quadratic in shares so small that they would underflow: lift them, and lower the result.
    # A sole veto is the whole of its answer's sum.
    whole = leads & ~alive & (without_leader > -torch.inf)
    largest_share = log_share.detach().masked_fill(whole, 0).amax(-1, keepdim=True)
    lift = (_LINEAR_LOG_SHARE - largest_share).clamp(min=0).nan_to_num(posinf=0)
    follower_move = (-(log_share + lift).masked_fill(leads, -torch.inf).exp()).log1p() / alpha
    log_means = torch.where(leads, without_leader, log_mean + follower_move - rescale)
    log_rest = log_means.log_softmax(-1)
    log_ratio = _log_ratio(log_rest, log_q, torch.where(leads, leader_move, follower_move))
    log_divergence = log_divergence_from_logs(log_rest, log_q, alpha, log_ratio)
    return alpha * log_means.logsumexp(-1) + log_divergence - 2 * lift[..., 0]


def _log_ratio(log_rest: Tensor, log_q: Tensor, move: Tensor) -> Tensor:
    """log(q_-i / q), given that q_-i is proportional to q exp(move), without losing small moves."""
    favourite = log_q.argmax(-1, keepdim=True).expand(*move.shape[:-1], 1)
    plain = log_rest - log_q
    steady = plain.gather(-1, favourite).abs() < 1
    move = move - move.gather(-1, favourite)
    small = steady & (move.abs() < 1) & (log_q > -torch.inf)
    move = move.where(small, 0)
    # Each answer's mass once the pool is rescaled to leave the favourite's unchanged, less its mass now.
    large_gain = (log_rest - plain.gather(-1, favourite).where(steady, 0)).exp() - log_q.exp()
    gain = torch.where(small, log_q.exp() * move.expm1(), large_gain).sum(-1, keepdim=True)
    return torch.where(small, move - gain.where(steady, 0).log1p(), plain)

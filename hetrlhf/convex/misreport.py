"""The search for a member's most profitable lie (section 5)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hetrlhf.convex.vcg import vcg_costs
from hetrlhf.errors import InputError
from hetrlhf.functional.divergences import divergence
from hetrlhf.functional.pooling import log_opinions, pool_opinions

_CANDIDATES = 256
_ROUNDS = 40
_NARROWING = 0.7


class Misreport(NamedTuple):
    report: Tensor  # [answers] the best report found: the truth, if nothing beats it
    pooled: Tensor  # [answers] the pool that this report brings about
    gain: float  # its utility less the truth's


def best_misreport(
    opinions: Tensor, member: int, alpha: float, cost_scale: float = 1.0, seed: int = 0
) -> Misreport:
    """Search the simplex for what `member` of a profile [members, answers] gains most by reporting.

    Utility is -divergence(true opinion, pool) - cost_scale * VCG cost, so `cost_scale=0` is pooling without
    costs. Infinite alpha has neither divergence nor costs: there the member minds KL(true opinion || pool),
    and `cost_scale` must be 0. The search is random and derivative-free, as min and max have flat regions.
    """
    if opinions.ndim != 2 or not 0 <= member < len(opinions):
        raise InputError(f"no member {member} in opinions of shape {list(opinions.shape)}")
    profile = log_opinions(opinions).exp().detach().cpu()
    truth = profile[member]

    def outcomes(reports: Tensor) -> tuple[Tensor, Tensor]:
        profiles = profile.repeat(len(reports), 1, 1)
        profiles[:, member] = reports
        pooled = pool_opinions(profiles, alpha)
        utility = -divergence(truth, pooled, alpha if math.isfinite(alpha) else 1)
        return pooled, utility - cost_scale * vcg_costs(profiles, alpha)[:, member] if cost_scale else utility

    generator = torch.Generator().manual_seed(seed)
    pooled, honest_utility = outcomes(truth[None])
    best = Misreport(truth, pooled[0], 0.0)
    for step in range(_ROUNDS):
        noise = torch.randn(_CANDIDATES, len(truth), generator=generator, dtype=truth.dtype)
        spread = 4 * _NARROWING**step * torch.rand(_CANDIDATES, 1, generator=generator)
        reports = (best.report.clamp(min=1e-9).log() + spread * noise).softmax(-1)
        pooled, utility = outcomes(reports)
        gain, index = (utility - honest_utility).max(0)
        if gain > best.gain:
            best = Misreport(reports[index], pooled[index], float(gain))
    return best

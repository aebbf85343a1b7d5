"""The policy that maximises a reward less beta times its KL from a reference (Rafailov et al. 2023, Eq 4)."""

import math

from torch import Tensor


def tilted(rewards: Tensor, prompt: Tensor, beta: float) -> Tensor:
    """Each response's chance among its prompt's, under a uniform reference: [n], [n] from 0 -> [n]."""
    totals = rewards.new_zeros(int(prompt.max()) + 1)
    highest = totals.scatter_reduce(0, prompt, rewards.detach(), "amax", include_self=False)
    weights = ((rewards - highest[prompt]) / beta).exp()
    return weights / totals.index_add(0, prompt, weights)[prompt]


def lost_mass(policy: Tensor, reference: Tensor, real: Tensor) -> Tensor:
    """By how many nats some responses' total probability has fallen, from their log probabilities.

    DPO's loss sees only their ratios, and so lets all of them fall (Pal et al. 2024). This sees only their
    total. [..., responses] three times -> [...]; `real` is false at padding.
    """
    now, before = (own.where(real, -math.inf).logsumexp(-1) for own in (policy, reference))
    return (before - now).relu()

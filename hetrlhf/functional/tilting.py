"""The policy that maximises a reward less beta times its KL from a reference (Rafailov et al. 2023, Eq 4)."""

from torch import Tensor


def tilted(rewards: Tensor, prompt: Tensor, beta: float) -> Tensor:
    """Each response's chance among its prompt's, under a uniform reference: [n], [n] from 0 -> [n]."""
    totals = rewards.new_zeros(int(prompt.max()) + 1)
    highest = totals.scatter_reduce(0, prompt, rewards.detach(), "amax", include_self=False)
    weights = ((rewards - highest[prompt]) / beta).exp()
    return weights / totals.index_add(0, prompt, weights)[prompt]

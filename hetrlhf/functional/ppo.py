"""The terms of PPO (Schulman et al. 2017) with a KL penalty (Ziegler et al. 2019).

Every tensor with a token axis is padded on the right, and `mask` is true at a response's own tokens.
"""

import torch
from torch import Tensor


def token_rewards(scores: Tensor, log_ratios: Tensor, mask: Tensor, beta: float) -> Tensor:
    """-beta log(policy / reference) at each token, plus the score at the last (Ziegler et al., Eq 2).

    [episodes], [episodes, tokens] twice -> [episodes, tokens].
    """
    last = mask.sum(-1, keepdim=True) - 1
    return (-beta * log_ratios).where(mask, 0).scatter_add(-1, last, scores[:, None].to(log_ratios))


def generalised_advantages(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """GAE (Schulman et al. 2016, Eq 16), with nothing after the last token: all [episodes, tokens]."""
    values = values.where(mask, 0)
    errors = rewards.where(mask, 0) + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values
    advantages = errors.clone()
    for token in reversed(range(errors.shape[1] - 1)):
        advantages[:, token] += gamma * lam * advantages[:, token + 1]
    return advantages


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and variance 1 over the unmasked values, and 0 elsewhere: [...] twice -> [...]."""
    spread, mean = torch.std_mean(values[mask], correction=0)
    return ((values - mean) / (spread + 1e-8)).where(mask, 0)


def clipped_policy_loss(log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The negative surrogate (Schulman et al. 2017, Eq 7), given log(new / old): [...] twice -> [...]."""
    ratios = log_ratios.exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the squared error, with no gain from moving over `clip` from the old value: all [...]."""
    near = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (near - returns).square()) / 2


def adapted_beta(beta: float, kl: float, target: float, rate: float) -> float:
    """The next KL coefficient (Ziegler et al., section 2.2)."""
    return beta * (1 + rate * min(max(kl / target - 1, -0.2), 0.2))


def against_other_samples(scores: Tensor) -> Tensor:
    """Each score less the mean of its prompt's others, an unbiased baseline: [..., samples] -> the same."""
    samples = scores.shape[-1]
    return (scores - scores.mean(-1, keepdim=True)) * samples / (samples - 1) if samples > 1 else scores

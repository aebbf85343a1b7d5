"""Seeded random problems."""

import torch


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def comparisons(labels, dimension, seed=0):
    """A true head of norm 1.5, feature differences, and the simulated wins."""
    generator = torch.Generator().manual_seed(seed)
    draws = torch.randn(labels + 1, dimension, generator=generator, dtype=torch.float64)
    truth, differences = 1.5 * draws[0] / draws[0].norm(), draws[1:]
    return truth, differences, (differences @ truth).sigmoid().bernoulli(generator=generator)

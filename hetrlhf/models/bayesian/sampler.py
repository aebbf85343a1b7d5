"""Draws from the posterior, by Langevin dynamics with momentum (BAOAB; Leimkuhler and Matthews 2013)."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor
from tqdm.auto import trange

_STEP = 0.4  # in posterior standard deviations
_MOMENTUM = 0.85
_BURN_IN = 0.25
_WARM_UP_STEPS = 30
_STEPS_PER_CURVATURE = 10
_WINDOWS = 2**20
_TOP_SPEED = 4.0  # hardly reached at equilibrium; it keeps the fall from a poor start stable


class Target(Protocol):
    def gradient(self, state: Tensor) -> Tensor: ...

    def curvature(self, state: Tensor) -> Tensor: ...


def sample(
    target: Target, start: Tensor, steps: int, draws: int, generator: torch.Generator
) -> Iterator[Tensor]:
    """Yield about `draws` evenly spaced states [unknowns], after a burn-in.

    No step is rejected and step sizes follow the curvature, so the draws are approximate.
    """
    state, velocity = start.clone(), torch.zeros_like(start)
    # Fresh noise would be a fifth of a step, so each step takes another window of one long draw.
    noise = torch.randn(len(start) + _WINDOWS, generator=generator) * (1 - _MOMENTUM**2) ** 0.5
    windows = torch.randint(_WINDOWS, (steps,), generator=generator).tolist()
    spacing = max(1, round(steps * (1 - _BURN_IN) / draws))
    for step in trange(steps, desc="Sampling", delay=2, leave=False, disable=None):
        if step < _STEPS_PER_CURVATURE or step % _STEPS_PER_CURVATURE == 0:
            size = target.curvature(state).rsqrt_().mul_(_STEP * min(1, (step + 5) / _WARM_UP_STEPS))
        velocity.addcmul_(size, target.gradient(state)).clamp_(-_TOP_SPEED, _TOP_SPEED)
        state.addcmul_(size, velocity, value=0.5)
        velocity.mul_(_MOMENTUM).add_(noise.narrow(0, windows[step], len(start)))
        state.addcmul_(size, velocity, value=0.5)
        if step >= steps * _BURN_IN and (steps - 1 - step) % spacing == 0:
            yield state.clone()

"""Checks and guarded operations that the aggregation formulas share."""

import math
from typing import Literal

import torch
from torch import Tensor

from hetrlhf.errors import InputError

Alpha = float | Literal["inf", "+inf", "-inf"]
"""As a config gives it: YAML takes inf for a word, and only .inf for a number."""

# Below this, dividing by alpha overflows, and no float can tell the result from that of alpha = 0.
_NEGLIGIBLE_ALPHA = 1e-290


def checked_alpha(alpha: Alpha) -> float:
    alpha = float(alpha)
    if math.isnan(alpha):
        raise InputError("alpha is NaN; it must be a real number, inf or -inf")
    return 0.0 if abs(alpha) < _NEGLIGIBLE_ALPHA else alpha


def widen(values: Tensor) -> Tensor:
    """Cast to the device's widest float, since alpha multiplies every rounding error in an exponent."""
    return values.to(torch.float32 if values.device.type == "mps" else torch.float64)


def narrow(result: Tensor, like: Tensor) -> Tensor:
    """Undo `widen`. Integer input gives the default float."""
    return result.to(like.dtype if like.is_floating_point() else torch.get_default_dtype())


def guarded_log(values: Tensor) -> Tensor:
    """log, whose gradient at 0 is 0 in place of NaN."""
    zero = values == 0
    return values.masked_fill(zero, 1).log().masked_fill(zero, -torch.inf)


def guarded_logsumexp(values: Tensor) -> Tensor:
    """logsumexp over the last axis, whose gradient at an infinite result is 0 in place of NaN."""
    largest = values.detach().amax(-1)
    infinite = largest.isinf()
    return values.masked_fill(infinite[..., None], 0).logsumexp(-1).where(~infinite, largest)


def shares(weights: Tensor, name: str) -> Tensor:
    """Non-negative `weights` [..., n], widened and scaled to sum to 1 over the last axis."""
    weights = widen(weights)
    total = weights.sum(-1, keepdim=True)
    if not ((weights >= 0).all() and (total > 0).all() and total.isfinite().all()):
        raise InputError(f"{name} must be finite and non-negative, with a positive sum over the last axis")
    return weights / total

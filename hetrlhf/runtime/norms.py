"""RMS norms in one GPU kernel, where transformers writes six."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm


@torch.no_grad()
def fuse_norms(model: nn.Module) -> None:
    """Those norms of `model` that give the plain formula's answer. Some add one to their weight, or gate."""
    for norm in model.modules():
        if type(norm).__name__.endswith("RMSNorm") and hasattr(norm, "variance_epsilon") and _is_plain(norm):
            norm.forward = partial(_forward, norm)


def _is_plain(norm: Any) -> bool:
    if [(name, weight.ndim) for name, weight in norm.named_parameters()] != [("weight", 1)]:
        return False
    if len(inspect.signature(norm.forward).parameters) > 1:
        return False
    states = torch.linspace(-1, 2, len(norm.weight))[None, None].to(norm.weight)
    return torch.allclose(norm(states), _fused(norm, states), rtol=1e-4, atol=1e-6)


def _forward(norm: Any, states: Tensor) -> Tensor:
    if states.is_cuda and states.dtype == norm.weight.dtype:
        return _fused(norm, states)
    return type(norm).forward(norm, states)


def _fused(norm: Any, states: Tensor) -> Tensor:
    return rms_norm(states, norm.weight.shape, norm.weight, norm.variance_epsilon)

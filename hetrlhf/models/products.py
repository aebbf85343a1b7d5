"""Float32 products with weights by oneDNN, which on an AMD processor is twice as fast as torch's default."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FEWEST_WEIGHTS = 2**16  # under this, converting the input costs what the product saves


def fast_products(device: torch.device, dtype: torch.dtype) -> AbstractContextManager:
    """For one gradient-free pass, in the thread that runs it. Elsewhere it does nothing."""
    suits = device.type == "cpu" and dtype == torch.float32 and not torch.is_grad_enabled()
    return _ByOneDNN() if suits and torch.backends.mkldnn.is_available() else nullcontext()


class _ByOneDNN(TorchFunctionMode):
    def __torch_function__(self, func: Callable, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and not kwargs and _suitable(*args[:2]):
            return func(args[0].contiguous().to_mkldnn(), *args[1:]).to_dense()
        return func(*args, **kwargs or {})


def _suitable(states: Tensor, weight: Tensor) -> bool:
    plain = states.dtype == weight.dtype == torch.float32 and weight.is_contiguous()
    return plain and states.ndim > 1 and states.numel() > 0 and weight.numel() >= _FEWEST_WEIGHTS

"""Float32 products with weights by oneDNN: twice as fast as torch's default on AMD with AVX-512."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, linear
from torch.overrides import TorchFunctionMode

_FEWEST_OPERATIONS = 2**22  # under this, the call costs what the product saves
_LANES = 16  # a product takes as long as one with this many columns


def fast_linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, on a CPU: [..., inputs], [outputs, inputs], [outputs] -> [..., outputs]."""
    plain = states.dtype == weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if not plain or not len(weight) or states.numel() * max(len(weight), _LANES) < _FEWEST_OPERATIONS:
        return linear(states, weight, bias)
    # A 1 x 1 convolution is the public way to oneDNN that copies nothing. Its dilation changes no number,
    # but without one a single thread takes torch's own kernel.
    image = states.reshape(1, -1, 1, states.shape[-1]).permute(0, 3, 1, 2)
    product = conv2d(image, weight[:, :, None, None], bias, dilation=2)
    return product.permute(0, 2, 3, 1).reshape(*states.shape[:-1], -1)


def fast_products(device: torch.device, dtype: torch.dtype) -> AbstractContextManager:
    """For one gradient-free pass, in the thread that runs it. Elsewhere it does nothing."""
    suits = device.type == "cpu" and dtype == torch.float32 and not torch.is_grad_enabled()
    return _ByOneDNN() if suits else nullcontext()


class _ByOneDNN(TorchFunctionMode):
    def __torch_function__(self, func: Callable, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return fast_linear(*args) if func is linear and not kwargs else func(*args, **kwargs or {})

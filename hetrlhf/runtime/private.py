"""Every private name of another library that the package leans on. No public call does these jobs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

CAST = torch.ops.aten._to_copy.default
"""The operation behind `Tensor.to`."""
empty_subclass = Tensor._make_wrapper_subclass
"""Makes a tensor of a subclass, with a shape, a dtype and a device, and no memory."""


@contextmanager
def replaced(holder: Any, name: str, value: Any) -> Iterator[None]:
    """Stand in for an attribute that `holder` or its class has."""
    own = vars(holder)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def writes_in_place(operation: Any) -> bool:
    return operation._schema.is_mutable


def cpu_multiplies_in_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    window: int | None,
    scale: float,
) -> Tensor:
    """Causal attention in sequences laid end to end; `starts` and `longest` are the queries', then the keys'.

    The public `varlen_attn` changes its arguments and its kernel from one release of torch to the next.
    """
    limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    kernel = torch.ops.aten._flash_attention_forward.default
    return kernel(query, key, value, *starts, *longest, 0.0, True, False, scale=scale, **limits)[0]


def skipped(layer: nn.Module, output: Any) -> AbstractContextManager:
    """Calling `layer` gives `output`. Not even its hooks run, which would gather a sharded layer."""
    return replaced(layer, "_call_impl", lambda *_, **__: output)


def use_own_kernels(config: Any, attention: str | None) -> None:
    """Forget the kernels that a transformers config names, which may be code to download."""
    config._attn_implementation, config._experts_implementation = attention, None


def attending_by(config: Any, backend: str | None) -> AbstractContextManager:
    """For one pass. transformers' `set_attn_implementation` walks all of the model's modules."""
    return replaced(config, "_attn_implementation_internal", backend or config._attn_implementation)


def architecture(config: Any) -> dict[str, Any]:
    """A transformers config, without the place that it was loaded from."""
    return {name: value for name, value in config.to_dict().items() if name != "_name_or_path"}


def reading_weights_by(read: Callable[..., Tensor]) -> AbstractContextManager:
    """`from_pretrained` gets each weight as `read(stored, device, dtype)`, where it would make a copy."""
    from transformers import core_model_loading

    return replaced(core_model_loading, "_materialize_copy", read)


def activate_adapters(layer: Any, names: list[str]) -> None:
    """peft's `set_adapter` would also freeze the layer's other adapters."""
    layer._active_adapter = names


def spawns_ranks(strategy: Any) -> bool:
    """Whether a Lightning strategy starts its ranks by multiprocessing."""
    from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

    return isinstance(strategy.launcher, _MultiProcessingLauncher)

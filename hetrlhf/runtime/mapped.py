"""Weights that stay in their memory-mapped file until they are sharded.

The operating system shares a file's pages among a machine's ranks and can drop them, so no rank holds a
copy of the model. Such a model still runs, slowly, which is enough for the start-up checks.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from hetrlhf.runtime import private

_ATEN = torch.ops.aten


class MappedWeight(Tensor):
    """Looks like `stored().to(dtype)`, and makes that copy for one operation at a time."""

    stored: Callable[[], Tensor]

    def __new__(cls, stored: Callable[[], Tensor], like: Tensor, dtype: torch.dtype) -> Self:
        weight = private.empty_subclass(cls, like.shape, dtype=dtype, device=torch.device("cpu"))
        weight.stored = stored
        return weight

    def __deepcopy__(self, memo: dict) -> Tensor:
        return nn.Parameter(MappedWeight(self.stored, self, self.dtype), self.requires_grad)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight, kwargs = args[0], kwargs or {}
        if operation is _ATEN.detach.default:
            return cls(weight.stored, weight, weight.dtype)
        if operation is private.CAST and kwargs.get("device") in (None, weight.device):
            return cls(weight.stored, weight, kwargs.get("dtype") or weight.dtype)
        if operation is _ATEN.embedding.default:
            return operation(weight.stored(), *args[1:], **kwargs).to(weight.dtype)
        # Loading joins a mixture's experts into one weight.
        if operation in (_ATEN.stack.default, _ATEN.cat.default) and all(isinstance(w, cls) for w in weight):
            like = operation([torch.empty(part.shape, device="meta") for part in weight], *args[1:], **kwargs)
            return cls(
                lambda: operation([w.stored() for w in weight], *args[1:], **kwargs), like, weight[0].dtype
            )
        if private.writes_in_place(operation) and isinstance(weight, cls):
            raise RuntimeError(f"{operation} would change a weight that is still in its file")
        args, kwargs = apply_to_collection((args, kwargs), cls, lambda each: each.stored().to(each.dtype))
        return operation(*args, **kwargs)


def mapped_weights() -> AbstractContextManager:
    """Models loaded inside this block leave their matrices in the file, whatever dtype is asked for."""

    def in_place(tensor: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        stored = tensor[...]
        if stored.ndim < 2 or not stored.is_floating_point():
            return stored.to(device=device, dtype=dtype, copy=True)
        return MappedWeight(lambda: stored, stored, dtype or stored.dtype)

    return private.reading_weights_by(in_place)


def unmapped_weights() -> AbstractContextManager:
    """Models loaded inside this block are read into memory, inside `mapped_weights` too."""
    return private.reading_weights_by(
        lambda tensor, device=None, dtype=None: tensor[...].to(device=device, dtype=dtype, copy=True)
    )


def read_onto(weight: Tensor, device: torch.device) -> Tensor:
    """A weight, mapped or not, as a plain tensor on `device`."""
    if isinstance(weight, MappedWeight):
        return weight.stored().to(device, weight.dtype, copy=True)
    return weight.detach().to(device)

"""What a head reads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Representation:
    """All that a head may know about some items."""

    features: Tensor  # [items, width] float32, from the backbone
    length: Tensor  # [items] float32, the response's characters
    key: Tensor  # [items] int64, a hash of the canonical prompt and response
    overlap: Tensor | None = None  # [items, 4] float32, words shared with the prompt
    prompt: Tensor | None = None  # [items, width] float32, where the backbone embeds the prompt apart
    response_key: Tensor | None = None  # [items] int64, a hash of the canonical response alone
    verbatim_key: Tensor | None = None  # [items] int64, by which heads of format 1 know their texts

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, items: Any) -> Self:
        return self._mapped(lambda column: column[items])

    def to(self, device: torch.device) -> Self:
        return self._mapped(lambda column: column.to(device))

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(
            self, **{name: change(value) for name, value in vars(self).items() if value is not None}
        )

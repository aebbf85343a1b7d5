"""What a head reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor

EXISTING = "existing"
"""The name of a reward checkpoint's own score."""


@dataclass(frozen=True)
class Parts:
    """What the features are, in order: pooled states, an existing reward's score, and the table's columns."""

    hidden: int
    existing: bool = False
    columns: dict[str, int] = field(default_factory=dict)
    """Each one's size."""

    @property
    def encoded(self) -> int:
        """How many come from the backbone's model."""
        return self.hidden + self.existing

    @property
    def width(self) -> int:
        return self.encoded + sum(self.columns.values())

    @property
    def existing_column(self) -> int | None:
        return self.hidden if self.existing else None

    @property
    def named(self) -> dict[str, slice]:
        """Where all but the pooled states lie."""
        sizes = ({EXISTING: 1} if self.existing else {}) | self.columns
        starts = accumulate(sizes.values(), initial=self.hidden)
        return {name: slice(at, at + size) for (name, size), at in zip(sizes.items(), starts, strict=False)}

    @property
    def embedding(self) -> slice:
        """What says most about the text: the pooled states, or else the widest vector. It may be empty."""
        vectors = [span for span in self.named.values() if span.stop - span.start > 1]
        if self.hidden or not vectors:
            return slice(0, self.hidden)
        return max(vectors, key=lambda span: span.stop - span.start)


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
    parts: Parts | None = None  # for a head to read while it is fitted; a run does not store them
    lower: Tensor | None = None  # [items, layers, hidden] float32, mean states of layers under the top
    others: Tensor | None = None  # [items, layers, widest] float32, each other backbone's top and lower ones

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """One's items after another's."""
        names = [name for name, own in vars(parts[-1]).items() if torch.is_tensor(own)]
        columns: dict[str, Any] = {name: torch.cat([getattr(own, name) for own in parts]) for name in names}
        return replace(parts[-1], **columns)

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, items: Any) -> Self:
        return self._mapped(lambda column: column[items])

    @property
    def layout(self) -> Parts:
        """`parts`; without any, all of the features count as pooled states."""
        return self.parts or Parts(self.features.shape[-1])

    def to(self, device: torch.device) -> Self:
        return self._mapped(lambda column: column.to(device))

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {
            name: change(own) for name, own in vars(self).items() if torch.is_tensor(own)
        }
        return replace(self, **changed)


def side_by_side(layers: Sequence[Tensor]) -> Tensor:
    """[items, n, width] each -> [items, their sum, widest], filled up with zeros."""
    widest = max(own.shape[-1] for own in layers)
    return torch.cat([torch.nn.functional.pad(own, (0, widest - own.shape[-1])) for own in layers], dim=1)

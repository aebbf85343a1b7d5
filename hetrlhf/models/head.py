"""What every reward head is: a basis for each response, and a weight vector for each member."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from hetrlhf.functional.likelihoods import Link, log_win_probability

POPULATION = -1
"""The member that stands for anyone the head was not fitted to: the last row of `Head.weights`."""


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


class Head(nn.Module):
    """score(item, member) = basis(item) . weights[member].

    A subclass is saved as its `kind`, its `settings()` and its `state_dict()`, and rebuilt as
    `cls(**settings)`. Kinds are listed in `hetrlhf.runs.heads`.
    """

    kind: ClassVar[str]
    link: Link = "logistic"

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON values."""
        raise NotImplementedError

    def basis(self, representation: Representation) -> Tensor:
        """[items, k]."""
        raise NotImplementedError

    def weights(self) -> Tensor:
        """[members + 1, k]; the last row is the population's."""
        raise NotImplementedError

    def basis_errors(self, representation: Representation) -> Tensor | None:
        """Posterior draws of the basis, less their mean: [draws, items, k]. None takes the basis as known."""
        return None

    def scale_errors(self) -> Tensor | None:
        """The errors of the basis's first column, as far as other weights can mimic them: [draws, k]."""
        return None

    def penalty(self) -> Tensor:
        """The negative log prior, to be set against the loss summed over all training records: []."""
        return torch.zeros(())

    def forward(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        """Scores of (item, member) pairs; the two index tensors broadcast: [...] -> [...]."""
        return (self.basis(representation)[item] * self.weights()[member]).sum(-1)

    def all_members(self, representation: Representation) -> Tensor:
        """[items, members], without the population."""
        return self.basis(representation) @ self.weights()[:POPULATION].T

    def win_probability(self, representation: Representation, pair: Tensor, member: Tensor) -> Tensor:
        """The chance that each member prefers the first item of its pair: [n, 2], [n] -> [n]."""
        scores = self(representation, pair, member[:, None])
        return log_win_probability(scores[:, 0] - scores[:, 1], self.link).exp()

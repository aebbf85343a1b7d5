"""Heads whose scores are linear in a member's weights."""

from torch import Tensor

from hetrlhf.models.head import Head
from hetrlhf.models.representation import Representation
from hetrlhf.models.scorer import linear_scores


class BasisHead(Head):
    """score(item, member) = basis(item) . weights[member], as in the paper. A subclass writes the two."""

    def basis(self, representation: Representation) -> Tensor:
        """[items, k]."""
        raise NotImplementedError

    def forward(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        return linear_scores(self.basis(representation), self.weights(), item, member)

    @property
    def linear(self) -> bool:
        """False if a subclass has a `forward` of its own."""
        return type(self).forward is BasisHead.forward

    def exact_basis(self, representation: Representation) -> Tensor | None:
        return self.basis(representation) if self.linear else None

"""A reward checkpoint's own score, as a head."""

from typing import NoReturn

import torch
from torch import Tensor

from hetrlhf.errors import InputError
from hetrlhf.models.basis_head import BasisHead
from hetrlhf.models.representation import Representation


class ExistingHead(BasisHead):
    """One member, whose reward is the feature in the place `column`. It has nothing to learn."""

    kind = "existing"

    def __init__(self, column: int) -> None:
        super().__init__()
        self.column = column

    def basis(self, representation: Representation) -> Tensor:
        return representation.features[:, self.column, None]

    def weights(self) -> Tensor:
        return torch.ones(2, 1)

    def posterior(self, member: int) -> NoReturn:
        raise InputError(
            "a reward checkpoint does not say how sure it is; for intervals and pessimism, make it the "
            "backbone of `compare` or `fit`"
        )

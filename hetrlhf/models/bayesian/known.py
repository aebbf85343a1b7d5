"""Recognising the training texts that have an effect of their own."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hetrlhf.models.representation import Representation


class KnownTexts(nn.Module):
    """An item is known by its canonical text or, if its response had only one prompt, by that alone.

    So what was learned survives a rewording of the prompt. A head of format 1 knows its texts only
    `verbatim`.
    """

    keys: Tensor  # [texts], ascending
    response_keys: Tensor  # [responses], ascending
    response_texts: Tensor  # [responses]

    def __init__(self, verbatim: bool = False) -> None:
        super().__init__()
        self.verbatim = verbatim
        for name in KnownTexts.__annotations__:
            self.register_buffer(name, torch.zeros(0, dtype=torch.int64))

    @classmethod
    def of(cls, training: Representation, texts: int) -> Self:
        """The first `texts` items, which are in order of key."""
        keys = _response_keys(training)
        _, index, prompts = keys.unique(return_inverse=True, return_counts=True)
        single = (prompts[index[:texts]] == 1).nonzero()[:, 0]
        known = cls()
        known.keys, known.response_texts = training.key[:texts].clone(), single[keys[single].argsort()]
        known.response_keys = keys[known.response_texts]
        return known

    def forward(self, representation: Representation) -> Tensor:
        """Each item's place among the known texts, or their count if it is new: [items]."""
        new = len(self.keys)
        if self.verbatim:
            assert representation.verbatim_key is not None
            return _place(self.keys, representation.verbatim_key)
        text = _place(self.keys, representation.key)
        by_response = _place(self.response_keys, _response_keys(representation))
        return text.where(text < new, pad(self.response_texts, (0, 1), value=new)[by_response])


def _response_keys(representation: Representation) -> Tensor:
    return representation.key if representation.response_key is None else representation.response_key


def _place(ascending: Tensor, keys: Tensor) -> Tensor:
    at = torch.searchsorted(ascending, keys.contiguous())
    return at.where(pad(ascending, (0, 1))[at] == keys, len(ascending))

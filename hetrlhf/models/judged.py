"""What a run keeps of the texts that were judged, to tell how far another text is from them."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from hetrlhf.feedback.records import Feedback
from hetrlhf.models.representation import Representation

_LANDMARKS = 1024
_EXAMPLES = 64
_CHUNK = 4096
_USUAL = 0.9  # the share of held-out texts whose novelty is at most 1
_MANY_PROMPTS = 8
_LENGTH_STEP = math.log(1.5)  # beyond the judged lengths, each such factor adds 1
_PREFIX = "examples."


@dataclass(frozen=True)
class JudgedTexts:
    """It holds no text and no label."""

    keys: Tensor  # [items], of all of them, ascending
    responses: Tensor  # [], how many distinct ones there are
    span: Tensor  # [2], where the embedding lies in the features
    landmarks: Tensor  # [landmarks, embedding], of unit length
    unit: Tensor  # [], the squared distance at which novelty is 1
    lengths: Tensor  # [2], the least and the greatest log length
    examples: Representation
    spread: Tensor  # [], a typical member's standard deviation over the `examples`

    @classmethod
    def of(cls, representation: Representation, training: Feedback) -> Self | None:
        """With a `spread` of 0. None if there is no embedding, or only one response."""
        items, span = torch.from_numpy(training.mentioned_items()), representation.layout.embedding
        known, order = representation.key[items].sort(stable=True)
        items = items[order[torch.randperm(len(items), generator=torch.Generator().manual_seed(0))]]
        keys = representation.key if representation.response_key is None else representation.response_key
        firsts = torch.from_numpy(np.unique(keys[items].numpy(), return_index=True)[1])
        if len(firsts) < 2 or span.start == span.stop:
            return None
        # Every response comes once before any comes again. A backbone may read each with its prompt.
        again = torch.ones(len(items), dtype=torch.bool).index_fill_(0, firsts, False)
        kept = items[again.argsort(stable=True)[:_LANDMARKS]]
        landmarks = normalize(representation.features[kept, span], dim=-1)
        related = keys[kept, None] == keys[kept]
        prompt = torch.from_numpy(training.item_prompt)[kept]
        if len(prompt.unique()) >= _MANY_PROMPTS:  # then a text to be scored is likely to have a new one
            related |= prompt[:, None] == prompt
        nearest = _distances(landmarks, landmarks).masked_fill(related, torch.inf).amin(1)
        return cls(
            known,
            torch.tensor(len(firsts)),
            torch.tensor([span.start, span.stop]),
            landmarks.unique(dim=0),
            nearest[nearest.isfinite()].quantile(_USUAL).clamp(min=1e-6),
            torch.stack(representation.length[items].log1p().aminmax()),
            representation[kept[:_EXAMPLES]],
            torch.zeros(()),
        )

    def novelty(self, representation: Representation) -> Tensor:
        """0 for a judged text, and about 1 for one as far from them as they are from each other: [items]."""
        embedded = representation.features[:, slice(*self.span.tolist())].split(_CHUNK)
        nearest = torch.cat([_distances(normalize(own, dim=-1), self.landmarks).amin(1) for own in embedded])
        length = representation.length.log1p()
        distance = (nearest / self.unit).sqrt()
        # A reward's error begins in proportion to the distance, and beyond the usual one grows faster.
        novelty = (
            distance * distance.clamp(min=1) + (length - length.clamp(*self.lengths)).abs() / _LENGTH_STEP
        )
        place = torch.searchsorted(self.keys, representation.key.contiguous()).clamp(max=len(self.keys) - 1)
        return novelty.where(self.keys[place] != representation.key, 0)

    def tensors(self) -> dict[str, Tensor]:
        named = vars(self) | {_PREFIX + name: own for name, own in vars(self.examples).items()}
        return {name: own for name, own in named.items() if torch.is_tensor(own)}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        examples: dict = {name.removeprefix(_PREFIX): own for name, own in tensors.items() if "." in name}
        own = {name: tensor for name, tensor in tensors.items() if "." not in name}
        return cls(examples=Representation(**examples), **own)


def _distances(rows: Tensor, landmarks: Tensor) -> Tensor:
    """Squared: [n, width] -> [n, landmarks]. Centred first, since a decoder's states all point one way."""
    centre = landmarks.mean(0)
    return torch.cdist(rows - centre, landmarks - centre).square()

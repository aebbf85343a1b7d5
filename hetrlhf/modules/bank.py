"""Each item's tokens, and the features last computed for it, so that no pass is run twice."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor

from hetrlhf.feedback.records import Feedback
from hetrlhf.models.backbone import Backbone, describe
from hetrlhf.models.head import Representation
from hetrlhf.models.packed_model import PackedModel
from hetrlhf.models.packing import encoded_length
from hetrlhf.models.tokens import Tokens

NEVER = -1


class TokenBank:
    """The tokens of each item of `feedback`."""

    def __init__(self, backbone: PackedModel, feedback: Feedback) -> None:
        self.backbone = backbone
        self.tokens = backbone.text.encode(feedback)

    def tokens_of(self, records: Feedback) -> list[Tokens]:
        return [self.tokens[item] for item in records.mentioned_items()]

    def encoded_length(self, records: Feedback) -> int:
        return encoded_length(self.tokens_of(records), self.backbone.shortcuts.packed)

    def look_ahead(self, parts: Iterable[Feedback]) -> None:
        """Do now, side by side, the gradient-free work of these coming passes."""
        self.backbone.look_ahead(map(self.tokens_of, parts))


class FeatureBank(TokenBank):
    """A row for each item of `feedback`, on the CPU, stamped with the step whose weights gave it."""

    backbone: Backbone

    def __init__(self, backbone: Backbone, feedback: Feedback) -> None:
        super().__init__(backbone, feedback)
        self.stored = describe(feedback, torch.zeros(len(self.tokens), backbone.width))
        self.stamp = torch.full((len(self.tokens),), NEVER)

    def encode(self, items: np.ndarray, step: int, progress: bool = False) -> Representation:
        """Run the backbone on `items` [n], with gradients if they are on; the result is on its device."""
        features = self.backbone([self.tokens[item] for item in items], progress)
        self.stored.features[items], self.stamp[items] = features.detach().cpu(), step
        return replace(self.stored[items].to(features.device), features=features)

    def forget(self) -> None:
        self.stamp.fill_(NEVER)

    @torch.no_grad()
    def fetch(self, items: np.ndarray, step: int, oldest: int) -> Representation:
        """Stored features for `items` [n], on the CPU; those stamped before `oldest` are made again."""
        self.encode(items[(self.stamp[items] < oldest).numpy()], step, progress=True)
        return self.stored[items]

    def fetch_together(self, items: np.ndarray, step: int, oldest: int, strategy: Strategy) -> Representation:
        """`fetch`, called by every rank: each encodes a part, and all get the same whole."""
        if strategy.world_size == 1:  # type: ignore[attr-defined]
            return self.fetch(items, step, oldest)

        def reduce(tensor: Tensor, operation: str) -> Tensor:
            return strategy.reduce(tensor.to(strategy.root_device), reduce_op=operation).cpu()

        stale = items[(reduce(self.stamp[items], "max") < oldest).numpy()]
        self.fetch(np.array_split(stale, strategy.world_size)[strategy.global_rank], step, oldest)  # type: ignore[attr-defined]
        newest = (self.stamp[items] == reduce(self.stamp[items], "max")).float()[:, None]
        features = reduce(self.stored.features[items] * newest, "sum") / reduce(newest, "sum")
        return replace(self.stored[items], features=features)

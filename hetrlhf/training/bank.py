"""Each item's tokens, and what was last computed from them, so that no pass is run twice."""

from dataclasses import replace

import numpy as np
import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor

from hetrlhf.feedback.records import Feedback
from hetrlhf.models.backbone import Backbone
from hetrlhf.models.policy.model import REFERENCE, Policy
from hetrlhf.models.representation import Representation
from hetrlhf.runtime.packed_model import PackedModel
from hetrlhf.runtime.packing import encoded_length
from hetrlhf.runtime.tokens import Tokens, to_bytes
from hetrlhf.training.ranks import over_ranks

NEVER = -1
_SHARED_ROWS = 8192  # at a time, since they pass through the device


class TokenBank:
    """The tokens of each item of `feedback`."""

    def __init__(self, backbone: PackedModel, feedback: Feedback) -> None:
        self.backbone = backbone
        self.tokens = backbone.text.encode(feedback)

    def tokens_of(self, records: Feedback) -> list[Tokens]:
        return [self.tokens[item] for item in records.mentioned_items()]

    def encoded_length(self, records: Feedback) -> int:
        return encoded_length(self.tokens_of(records), self.backbone.shortcuts.packed)


class FeatureBank(TokenBank):
    """A row for each item of `feedback`, on the CPU, stamped with the step whose weights gave it."""

    backbone: Backbone

    def __init__(self, backbone: Backbone, feedback: Feedback) -> None:
        super().__init__(backbone, feedback)
        items, apart = len(self.tokens), backbone.config.read_prompt == "apart"
        prompt = torch.zeros(items, backbone.width) if apart else None
        self.stored = backbone.described(feedback, torch.zeros(items, backbone.parts.encoded), prompt)
        if backbone.lower:
            lower = torch.zeros(items, len(backbone.lower), backbone.model.config.hidden_size)
            self.stored = replace(self.stored, lower=lower)
        self.stamp = torch.full((len(self.tokens),), NEVER)

    def encode(self, items: np.ndarray, step: int, progress: bool = False) -> Representation:
        """Run the backbone on `items` [n], with gradients if they are on; the result is on its device."""
        tokens = [self.tokens[item] for item in items]
        features, lower = self.backbone.encoded(tokens, progress)
        if self.stored.lower is not None and lower is not None:
            self.stored.lower[items] = lower.cpu()
        if self.stored.prompt is not None:
            self.stored.prompt[items] = self.backbone.prompt_features(tokens, progress)  # type: ignore[assignment]
        encoded = features.shape[1]
        self.stored.features[items, :encoded], self.stamp[items] = features.detach().cpu(), step
        stored = self.stored[items].to(features.device)
        return replace(stored, features=torch.cat([features, stored.features[:, encoded:]], dim=1))

    def forget(self) -> None:
        self.stamp.fill_(NEVER)

    @torch.no_grad()
    def fetch(self, items: np.ndarray, step: int, oldest: int) -> Representation:
        """Stored features for `items` [n], on the CPU; those stamped before `oldest` are made again."""
        self.encode(items[(self.stamp[items] < oldest).numpy()], step, progress=True)
        return self.stored[items]

    def fetch_together(self, items: np.ndarray, step: int, oldest: int, strategy: Strategy) -> Representation:
        """`fetch`, called by every rank: each encodes a part, and all get the same whole."""
        rank, ranks = strategy.global_rank, strategy.world_size  # type: ignore[attr-defined]
        stale = items[(over_ranks(self.stamp[items], "max", strategy) < oldest).numpy()]
        self.fetch(np.array_split(stale, ranks)[rank], step, oldest)
        self.share(items, strategy)
        return self.stored[items]

    def share(self, items: np.ndarray, strategy: Strategy) -> None:
        """Give every rank the newest features that any has for `items` [n]."""
        rank, ranks = strategy.global_rank, strategy.world_size  # type: ignore[attr-defined]
        for some in np.split(items, range(_SHARED_ROWS, len(items), _SHARED_ROWS)) if ranks > 1 else ():
            claim = self.stamp[some] * ranks + rank
            best = over_ranks(claim, "max", strategy)
            for table in (self.stored.features, self.stored.prompt, self.stored.lower):
                if table is not None:
                    newest = torch.where((claim == best).view(-1, *[1] * (table.ndim - 1)), table[some], 0)
                    table[some] = over_ranks(newest, "sum", strategy)
            self.stamp[some] = best // ranks


class ReferenceBank(TokenBank):
    """The reference policy's log probability of each item, kept in memory and on disk for later runs.

    Its passes fill the trunk's cache on the way.
    """

    backbone: Policy

    def __init__(self, backbone: Policy, feedback: Feedback) -> None:
        super().__init__(backbone, feedback)
        self._known = torch.full((len(self.tokens),), torch.nan)

    @torch.no_grad()
    def reference(self, items: np.ndarray) -> Tensor:
        """[items], on the CPU. Packed as in training, so that rounding cancels in the first ratios."""
        cache = self.backbone.reference_cache
        unknown = {
            item: _key(self.tokens[item]) for item in items[self._known[items].isnan().numpy()].tolist()
        }
        stored = cache.get(unknown.values()) if cache and unknown else {}
        for item in [item for item, key in unknown.items() if key in stored]:
            self._known[item] = stored[unknown.pop(item)][0]
        if unknown:
            tokens = self.backbone([self.tokens[item] for item in unknown], REFERENCE)
            self._known[list(unknown)] = tokens.sum((1, 2)).cpu()
            if cache:
                cache.put({key: self._known[item, None] for item, key in unknown.items()})
        return self._known[items]


def _key(item: Tokens) -> tuple[bytes, bytes]:
    """All that a log probability depends on. No token's id is negative."""
    return item.prompt, item.response + b"".join(to_bytes([-1, *own]) for own in item.others)

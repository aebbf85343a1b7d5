"""Each item's tokens, and what was last computed from them, so that no pass is run twice."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor

from hetrlhf.feedback.records import Feedback
from hetrlhf.models.backbone import Backbone, describe
from hetrlhf.models.policy.model import REFERENCE, Policy, Request
from hetrlhf.models.representation import Representation
from hetrlhf.runtime.packed_model import PackedModel
from hetrlhf.runtime.packing import encoded_length
from hetrlhf.runtime.tokens import Tokens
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

    def look_ahead(self, parts: Iterable[Feedback]) -> None:
        """Do now, side by side, the gradient-free work of these coming passes."""
        self.backbone.look_ahead(map(self.tokens_of, parts))


class FeatureBank(TokenBank):
    """A row for each item of `feedback`, on the CPU, stamped with the step whose weights gave it."""

    backbone: Backbone

    def __init__(self, backbone: Backbone, feedback: Feedback) -> None:
        super().__init__(backbone, feedback)
        features = torch.zeros(len(self.tokens), backbone.width)
        apart = backbone.config.read_prompt == "apart"
        self.stored = describe(feedback, features, features.clone() if apart else None)
        self.stamp = torch.full((len(self.tokens),), NEVER)

    def encode(self, items: np.ndarray, step: int, progress: bool = False) -> Representation:
        """Run the backbone on `items` [n], with gradients if they are on; the result is on its device."""
        tokens = [self.tokens[item] for item in items]
        features = self.backbone(tokens, progress)
        if self.stored.prompt is not None:
            self.stored.prompt[items] = self.backbone.prompt_features(tokens, progress)  # type: ignore[assignment]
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
            for table in (self.stored.features, self.stored.prompt):
                if table is not None:
                    newest = torch.where((claim == best)[:, None], table[some], 0)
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

    def reference(self, items: np.ndarray) -> Tensor:
        """[items], on the CPU."""
        self._fill([items])
        return self._known[items]

    def look_ahead(self, parts: Iterable[Feedback]) -> None:
        parts = list(parts)
        self._fill([part.mentioned_items() for part in parts])
        super().look_ahead(parts)

    @torch.no_grad()
    def _fill(self, batches: list[np.ndarray]) -> None:
        """A batch is packed as training will pack it, so that rounding cancels in the first ratios."""
        cache = self.backbone.reference_cache
        unknown = {int(item) for items in batches for item in items[self._known[items].isnan().numpy()]}
        stored = cache.get({self.tokens[item][:2] for item in unknown}) if cache and unknown else {}
        for item in [item for item in unknown if self.tokens[item][:2] in stored]:
            self._known[item] = stored[self.tokens[item][:2]][0]
            unknown.remove(item)
        wanted = []
        for items in batches:
            if own := [item for item in items.tolist() if item in unknown]:
                wanted.append(own)
                unknown.difference_update(own)
        requests = [Request([self.tokens[item] for item in own], REFERENCE) for own in wanted]
        for own, tokens in zip(wanted, self.backbone.read(requests), strict=True):
            self._known[own] = tokens.sum((1, 2)).cpu()
        if cache and wanted:
            cache.put({self.tokens[item][:2]: self._known[item, None] for own in wanted for item in own})

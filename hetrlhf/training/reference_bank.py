"""The reference policy's log probability of each response, computed once."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from hetrlhf.feedback.records import Feedback
from hetrlhf.models.policy.model import REFERENCE, Policy, Request
from hetrlhf.training.bank import TokenBank


class ReferenceBank(TokenBank):
    """Keeps them in memory, and on disk for later runs. Their passes fill the trunk's cache on the way."""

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

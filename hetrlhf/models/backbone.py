"""From items to feature vectors, doing each piece of work once."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import orjson
import torch
import xxhash
from torch import Tensor
from tqdm.auto import tqdm

from hetrlhf.feedback.records import Feedback
from hetrlhf.models import pretrained, verify
from hetrlhf.models.cache import StateCache
from hetrlhf.models.config import BackboneConfig
from hetrlhf.models.head import Representation
from hetrlhf.models.overlap import word_overlap
from hetrlhf.models.packed_model import Job, PackedModel, fastest_dtype
from hetrlhf.models.packing import Pack
from hetrlhf.models.passes import Passes
from hetrlhf.models.tokens import TextEncoder, Tokens, truncated_records

__all__ = ["Backbone", "BackboneConfig", "describe", "fastest_dtype"]

logger = logging.getLogger(__name__)


def describe(feedback: Feedback, features: Tensor) -> Representation:
    """Put what the text itself says beside each item's `features` [items, width]."""
    prompts = [xxhash.xxh3_64_intdigest(orjson.dumps(prompt)) for prompt in feedback.prompts]
    texts = [response.strip().encode() for response in feedback.responses]
    keys = [xxhash.xxh3_64_intdigest(t, prompts[p]) for t, p in zip(texts, feedback.item_prompt, strict=True)]
    return Representation(
        features,
        torch.tensor([len(response.strip()) for response in feedback.responses]).to(features),
        torch.from_numpy(np.array(keys, np.uint64).view(np.int64)).to(features.device),
        word_overlap(feedback).to(features),
    )


class Backbone(PackedModel):
    """The pretrained model under a reward's head."""

    def __init__(self, config: BackboneConfig) -> None:
        model, tokenizer = pretrained.load_pretrained(config.name, trusted=config.trust_remote_code)
        super().__init__(model)
        causal = verify.is_causal(self.passes)
        longest = pretrained.longest_input(self.model, tokenizer)
        reads_prompt = (causal or config.frozen < 1) if config.read_prompt is None else config.read_prompt
        self.config = config = replace(
            config,
            max_length=min(config.max_length, longest),
            pooling=config.pooling or ("last" if causal and config.frozen < 1 else "mean"),
            read_prompt=reads_prompt,
        )
        self.text = TextEncoder(
            tokenizer, config.max_length, causal=causal, read_prompt=reads_prompt, cache_gb=config.cache_gb
        )
        self._arrange(causal, thinned=config.pooling == "last")

    def freeze(self) -> Self:
        """Make the whole backbone a fixed representation from here on."""
        self.config.frozen, self.depth = 1, len(self.passes.layers)
        self.shortcuts = replace(self.shortcuts, resumed=False)
        return self.requires_grad_(False).compute_in(self.passes.dtype)

    @cached_property
    def cache(self) -> StateCache | None:
        """A fully frozen backbone stores each item's features."""
        if self.fully_frozen:
            return self._cache_of(self.config.pooling, self.model.parameters(), torch.float32)
        return super().cache

    def forward(self, items: Sequence[Tokens], progress: bool = False) -> Tensor:
        """Each item's features: [items, width] float32."""
        device = self.model.device
        vectors = self.cache if self.fully_frozen else None
        found: dict[Any, Tensor] = vectors.get({item[:2] for item in items}) if vectors else {}
        jobs = [Job(pack, self._pooled) for pack in self._packs(i for i in items if i[:2] not in found)]
        shown = tqdm(jobs, desc="Encoding", unit="pass", delay=1, leave=False, disable=not progress or None)
        for job, features in zip(shown, self._run(jobs, self.workers), strict=True):
            computed = {item[:2]: row for item, row in zip(job.pack.items, features, strict=True)}
            found.update(computed)
            if vectors:
                vectors.put(computed)
        rows = [found[item[:2]].to(device) for item in items]
        return torch.stack(rows) if rows else torch.zeros(0, self.width, device=device)

    @torch.no_grad()
    def represent(self, feedback: Feedback, report: Callable[[str], None] = logger.warning) -> Representation:
        """A row for each item of `feedback`, on the CPU. `report` is told if texts were cut to length."""
        tokens = self.text.encode(feedback)
        if cut := truncated_records(feedback, tokens):
            report(f"{cut:,} records have a text cut to {self.config.max_length:,} tokens.")
        return describe(feedback, self(tokens, progress=True).cpu())

    def _pooled(self, passes: Passes, pack: Pack, trunk: Tensor | None) -> Tensor:
        spans = pack.response_spans
        if self.config.pooling == "last":
            spans = [slice(span.stop - 1, span.stop) for span in spans]
        read = torch.cat([torch.arange(span.start, span.stop) for span in spans]).to(self.model.device)
        states = passes.top(pack, self.shortcuts, read, trunk, self.depth)
        return torch.stack([part.mean(0) for part in states.split([s.stop - s.start for s in spans])])

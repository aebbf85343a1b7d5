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

from hetrlhf.feedback.identity import Keys
from hetrlhf.feedback.records import Feedback
from hetrlhf.models.config import BackboneConfig
from hetrlhf.models.overlap import word_overlap
from hetrlhf.models.representation import Representation
from hetrlhf.runtime import pretrained, verify
from hetrlhf.runtime.cache import StateCache
from hetrlhf.runtime.config import TEMPLATE_SETTINGS
from hetrlhf.runtime.packed_model import Job, PackedModel, fastest_dtype
from hetrlhf.runtime.packing import Pack
from hetrlhf.runtime.passes import Passes
from hetrlhf.runtime.sentence_model import SentenceModel, sentence_model
from hetrlhf.runtime.tokens import ApartEncoder, TextEncoder, Tokens, truncated_records

__all__ = ["Backbone", "BackboneConfig", "describe", "fastest_dtype"]

logger = logging.getLogger(__name__)


def describe(feedback: Feedback, features: Tensor, prompt: Tensor | None = None) -> Representation:
    """Put what the text itself says beside each item's `features` and its `prompt`'s, both [items, width]."""
    keys = Keys.of(feedback)
    prompts = [xxhash.xxh3_64_intdigest(orjson.dumps(prompt)) for prompt in feedback.prompts]
    texts = [response.strip().encode() for response in feedback.responses]
    exact = [
        xxhash.xxh3_64_intdigest(t, prompts[p]) for t, p in zip(texts, feedback.item_prompt, strict=True)
    ]
    return Representation(
        features,
        torch.tensor([len(response.strip()) for response in feedback.responses]).to(features),
        torch.from_numpy(keys.item),
        word_overlap(feedback).to(features),
        prompt,
        torch.from_numpy(keys.response),
        torch.from_numpy(np.array(exact, np.uint64).view(np.int64)),
    ).to(features.device)


class Backbone(PackedModel):
    """The pretrained model under a reward's head."""

    config: BackboneConfig

    def __init__(self, config: BackboneConfig) -> None:
        model, tokenizer = pretrained.load_pretrained(
            config.name, False, config.trust_remote_code, config.revision, config.tokenizer
        )
        super().__init__(model)
        causal = verify.is_causal(self.passes)
        classifies = any(
            name.endswith("ForSequenceClassification") for name in model.config.architectures or ()
        )
        own = (
            None
            if config.as_format_1
            else sentence_model(model.name_or_path, config.revision, config.pooling)
        )
        self.config = config = _settled(
            config, own, causal, classifies, pretrained.longest_input(self.model, tokenizer)
        )
        shared: dict[str, Any] = {"cache_gb": config.cache_gb, "prefix": config.prefix}
        if config.read_prompt == "apart":
            self.text = ApartEncoder(tokenizer, config.max_length, **shared)
        else:
            shared |= {"read_prompt": config.read_prompt, "paired": not config.as_format_1}
            shared |= {name: getattr(config, name) for name in TEMPLATE_SETTINGS}
            self.text = TextEncoder(tokenizer, config.max_length, causal=causal, **shared)
        if getattr(model.config, "type_vocab_size", 0) > self.text.response_segment:
            self.passes.response_segment = self.text.response_segment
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
        if not isinstance(self.text, ApartEncoder):
            return self._features(items, progress)
        pieces = [self.text.pieces(item.response) for item in items]
        features = self._features([Tokens(b"", piece) for own in pieces for piece in own], progress)
        if len(features) == len(items):
            return features
        shares = features.new_tensor([len(piece) / sum(map(len, own)) for own in pieces for piece in own])
        lengths = torch.tensor(list(map(len, pieces)), device=features.device)
        return torch.segment_reduce(features * shares[:, None], "sum", lengths=lengths)

    def prompt_features(self, items: Sequence[Tokens], progress: bool = False) -> Tensor | None:
        """Of each item's prompt, if it is read apart: [items, width] float32, on the CPU."""
        if not isinstance(self.text, ApartEncoder):
            return None
        return self._features([Tokens(b"", item.prompt) for item in items], progress).cpu()

    def _features(self, items: Sequence[Tokens], progress: bool) -> Tensor:
        device = self.model.device
        vectors = self.cache if self.fully_frozen else None
        found: dict[Any, Tensor] = vectors.get({item[:2] for item in items}) if vectors else {}
        jobs = [Job(pack, self._pooled) for pack in self._packs(i for i in items if i[:2] not in found)]
        shown = tqdm(jobs, desc="Encoding", unit="pass", delay=1, leave=False, disable=not progress or None)
        for job, features in zip(shown, self._run(jobs, self.passes), strict=True):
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
            report(f"{cut:,} records have a text cut to {self.text.longest:,} tokens.")
        return describe(
            feedback, self(tokens, progress=True).cpu(), self.prompt_features(tokens, progress=True)
        )

    def _pooled(self, passes: Passes, pack: Pack, trunk: Tensor | None) -> Tensor:
        spans = pack.response_spans
        if self.config.pooling == "last":
            spans = [slice(span.stop - 1, span.stop) for span in spans]
        elif self.config.pooling == "first":  # of the input, where an encoder has its [CLS]
            starts = [span.start for span in (spans if pack.packed else pack.spans)]
            spans = [slice(start, start + 1) for start in starts]
        read = torch.cat([torch.arange(span.start, span.stop) for span in spans]).to(self.model.device)
        states = passes.top(pack, self.shortcuts, read, trunk, self.depth)
        pool = torch.amax if self.config.pooling == "max" else torch.mean
        return torch.stack([pool(part, 0) for part in states.split([s.stop - s.start for s in spans])])


def _settled(
    config: BackboneConfig, own: SentenceModel | None, causal: bool, classifies: bool, longest: int
) -> BackboneConfig:
    """`config`, with all that it leaves to the model filled in."""
    frozen = config.frozen == 1
    reading: Any = config.read_prompt
    if reading is None:
        # A cross-encoder was trained to read the two together.
        embeds = frozen and (own is not None or not (causal or (classifies and not config.as_format_1)))
        reading = True if not embeds else False if config.as_format_1 else "apart"
    # A model that trains can learn to read more than its makers gave it.
    limit = own.max_length if own and frozen else None
    return replace(
        config,
        max_length=min(config.max_length, longest, limit or longest),
        pooling=own.pooling if own else config.pooling or ("last" if causal and not frozen else "mean"),
        read_prompt=reading,
        prefix=(own.prefix if own else "") if config.prefix is None else config.prefix,
    )

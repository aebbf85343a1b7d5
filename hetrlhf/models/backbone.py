"""From items to feature vectors, doing each piece of work once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson
import torch
import transformers
import xxhash
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from tqdm.auto import tqdm

from hetrlhf.feedback.records import Feedback
from hetrlhf.models import pretrained, verify
from hetrlhf.models.cache import StateCache, raw_bytes
from hetrlhf.models.config import BackboneConfig, Precision
from hetrlhf.models.head import Representation
from hetrlhf.models.overlap import word_overlap
from hetrlhf.models.packing import Pack, make_packs
from hetrlhf.models.passes import Passes, Shortcuts
from hetrlhf.models.tokens import TextEncoder, Tokens
from hetrlhf.models.workers import Workers

__all__ = ["Backbone", "BackboneConfig", "describe", "fastest_dtype"]


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies in it; elsewhere it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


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


class Backbone(nn.Module):
    """A pretrained model whose frozen layers run once for each text, and its prompts once for each group."""

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.model, tokenizer = pretrained.load_pretrained(config.name)
        self.passes = Passes(self.model)
        causal = verify.is_causal(self.passes)
        longest = pretrained.longest_input(self.model, tokenizer)
        reads_prompt = (causal or config.frozen < 1) if config.read_prompt is None else config.read_prompt
        self.config = config = replace(
            config,
            max_length=min(config.max_length, longest),
            pooling=config.pooling or ("last" if causal and config.frozen < 1 else "mean"),
            read_prompt=reads_prompt,
        )
        self.text = TextEncoder(tokenizer, config.max_length, causal=causal, read_prompt=reads_prompt)
        self.width: int = self.model.config.hidden_size
        self.depth = pretrained.freeze(self.model, self.passes.layers, config.frozen, config.lora_rank)
        wanted = Shortcuts(
            packed=config.pack,
            tiled=config.pack,
            resumed=self.depth > 0 and not self.fully_frozen,
            thinned=config.pooling == "last",
        )
        self.shortcuts = verify.safe_shortcuts(self.passes, wanted, self.depth, causal)
        self.workers = Workers(self.passes)
        self.train()

    @property
    def fully_frozen(self) -> bool:
        return self.config.frozen == 1

    @property
    def pass_tokens(self) -> int:
        """A CPU is fastest while a pass fits its caches; a GPU needs a large one to be busy."""
        return self.config.pass_tokens or (1024 if self.model.device.type == "cpu" else 4096)

    def train(self, mode: bool = True) -> Self:
        """Frozen layers stay in evaluation mode."""
        super().train(mode and not self.fully_frozen)
        for layer in self.passes.layers[: self.depth]:
            layer.eval()
        return self

    def freeze(self) -> Self:
        """Make the whole backbone a fixed representation from here on."""
        self.config.frozen, self.depth = 1, len(self.passes.layers)
        self.shortcuts = replace(self.shortcuts, resumed=False)
        return self.requires_grad_(False).compute_in(self.passes.dtype)

    def compute_in(self, dtype: torch.dtype) -> Self:
        """Multiply in `dtype`. Frozen matrices are rounded to it for good; trained ones stay float32."""
        self.passes.dtype = dtype
        for module in self.model.modules():
            if pretrained.is_matmul(module) and not pretrained.is_trained(module):
                module.to(dtype)
        self.workers = Workers(self.passes)
        self.__dict__.pop("cache", None)
        return self

    def place(self, precision: Precision, device: str | None = None) -> Self:
        """Get ready to run outside a Trainer: on `device`, or on a GPU if there is one."""
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
        return self.compute_in(dtype).to(device or ("cuda" if torch.cuda.is_available() else "cpu"))

    @cached_property
    def cache(self) -> StateCache | None:
        """Named by all that the stored states depend on. Token ids, in each key, stand for the text."""
        if not self.config.cache_gb or not (self.fully_frozen or self.shortcuts.resumed):
            return None
        stored = self.config.pooling if self.fully_frozen else self.depth
        architecture = {k: v for k, v in self.model.config.to_dict().items() if k != "_name_or_path"}
        versions = (transformers.__version__, torch.__version__)
        digest = xxhash.xxh3_128(repr((stored, self.passes.dtype, architecture, versions)).encode())
        above = [] if self.fully_frozen else self.passes.layers[self.depth :]
        unused = set(chain.from_iterable(layer.parameters() for layer in above))
        for parameter in self.model.parameters():
            if not parameter.requires_grad and parameter not in unused:
                digest.update(raw_bytes(parameter))
        dtype = torch.float32 if self.fully_frozen else self.passes.dtype
        return StateCache(digest.hexdigest(), dtype, self.config.cache_gb * 1e9)

    def forward(self, items: Sequence[Tokens], progress: bool = False) -> Tensor:
        """Each item's features: [items, width] float32."""
        device = self.model.device
        cache = self.cache  # named here, before any worker asks for it
        vectors = cache if self.fully_frozen else None
        found: dict[Any, Tensor] = vectors.get({item[:2] for item in items}) if vectors else {}
        missing = [item for item in items if item[:2] not in found]
        packs = self._packs(missing)
        shown = tqdm(packs, desc="Encoding", unit="pass", delay=1, leave=False, disable=not progress or None)
        for pack, features in zip(shown, self._features(packs), strict=True):
            computed = {item[:2]: row for item, row in zip(pack.items, features, strict=True)}
            found.update(computed)
            if vectors:
                vectors.put(computed)
        rows = [found[item[:2]].to(device) for item in items]
        return torch.stack(rows) if rows else torch.zeros(0, self.width, device=device)

    @torch.no_grad()
    def represent(self, feedback: Feedback) -> Representation:
        """A row for each item of `feedback`, on the CPU."""
        return describe(feedback, self(self.text.encode(feedback), progress=True).cpu())

    def look_ahead(self, batches: Iterable[Sequence[Tokens]]) -> None:
        """Cache the trunk for coming calls of `forward`, if that is faster than doing it in each."""
        if self.shortcuts.resumed and self.workers.available and self.cache and not self.cache.refused:
            packs = [
                pack
                for items in batches
                for pack in self._packs(items)
                if not self.cache.holds(pack.segments)
            ]
            packs.sort(key=lambda pack: -pack.shape[0] * pack.shape[1])
            for _ in self.workers.map(self._trunk, packs):
                pass

    def save(self, folder: Path) -> None:
        pretrained.save_pretrained(self.model, self.text.tokenizer, folder)

    def _packs(self, items: Iterable[Tokens]) -> list[Pack]:
        return make_packs(items, self.pass_tokens, self.shortcuts.packed)

    def _features(self, packs: list[Pack]) -> Iterator[Tensor]:
        if not torch.is_grad_enabled() and len(packs) > 1 and self.workers.available:
            yield from self.workers.map(
                lambda twin, pack: self._pooled(twin, pack, self._trunk(twin, pack)), packs
            )
            return
        held = 0
        for pack in packs:
            trunk = self._trunk(self.passes, pack)
            held += pack.shape[0] * pack.shape[1]
            if torch.is_grad_enabled() and held > self.config.held_tokens:
                yield checkpoint(self._pooled, self.passes, pack, trunk, use_reentrant=False)
            else:
                yield self._pooled(self.passes, pack, trunk)

    def _pooled(self, passes: Passes, pack: Pack, trunk: Tensor | None) -> Tensor:
        spans = pack.response_spans
        if self.config.pooling == "last":
            spans = [slice(span.stop - 1, span.stop) for span in spans]
        read = torch.cat([torch.arange(span.start, span.stop) for span in spans]).to(self.model.device)
        states = passes.top(pack, self.shortcuts, read, trunk, self.depth)
        return torch.stack([part.mean(0) for part in states.split([s.stop - s.start for s in spans])])

    def _trunk(self, passes: Passes, pack: Pack) -> Tensor | None:
        """The frozen layers' output: [positions, width]. Stored states win, so every reader gets the same."""
        if not self.shortcuts.resumed:
            return None
        found = self.cache.get(pack.segments) if self.cache else {}
        span_of = dict(zip(pack.segments, pack.spans, strict=True))
        if missing := [segment for segment in span_of if segment not in found]:
            states = passes.trunk(pack, self.depth, self.shortcuts)
            if self.cache:
                self.cache.put({segment: states[span_of[segment]] for segment in missing})
        else:
            size = (pack.shape[0] * pack.shape[1], self.width)
            states = torch.zeros(size, dtype=self.passes.dtype, device=self.model.device)
        for segment, span in zip(pack.segments, pack.spans, strict=True):
            if segment in found:
                states[span] = found[segment].view(-1, self.width)
        return states

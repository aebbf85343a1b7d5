"""What reward backbones and policies share: passes in packs, from the cached output of the frozen layers."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import transformers
import xxhash
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hetrlhf.runtime import pretrained, private, verify, workers
from hetrlhf.runtime.cache import StateCache, fingerprint
from hetrlhf.runtime.config import Precision, RuntimeConfig
from hetrlhf.runtime.devices import chosen_device
from hetrlhf.runtime.packing import Pack, make_packs
from hetrlhf.runtime.passes import Passes, Shortcuts
from hetrlhf.runtime.tokens import TOKEN_BYTES, TextEncoder, Tokens, count

logger = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[1]
_PIECE_TOKENS = 128
_WEIGHTS_WORTH_REMEMBERING = 3e8


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies in it; elsewhere it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and private.cpu_multiplies_in_bfloat16()
    return torch.bfloat16 if native else torch.float32


class Job(NamedTuple):
    """One pass: `read` takes the model, the pack and its trunk, and runs the layers above."""

    pack: Pack
    read: Callable[[Passes, Pack, Tensor | None], Tensor]


class PackedModel(nn.Module):
    """A pretrained model whose frozen layers run once for each text, and a shared prefix once in a pass."""

    config: RuntimeConfig
    text: TextEncoder
    revision: str | None
    """The hub commit that the weights came from."""
    stores_trunks = True

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.passes = Passes(model.base_model)
        self.width: int = getattr(model.config, "word_embed_proj_dim", model.config.hidden_size)
        """Of the final states, which OPT projects."""
        self._latest_trunk: tuple[Pack, Tensor] | None = None  # a reference's pass follows its policy's
        self._faithful: dict[torch.dtype, torch.dtype] = {torch.float32: torch.float32}

    def _arrange(self, causal: bool, thinned: bool, adapters: int = 1) -> None:
        """Freeze as `config` says, and find the shortcuts that are exact."""
        config = self.config
        self.revision = pretrained.hub_commit(self.model.name_or_path, config.revision)
        self._checks = self._cache_of_checks()
        self.depth = pretrained.freeze(
            self.model, self.passes.layers, config.frozen, config.lora_rank, adapters
        )
        resumed = self.depth > 0 and not self.fully_frozen
        wanted = Shortcuts(packed=config.pack, tiled=config.pack, resumed=resumed, thinned=thinned)
        question = (wanted, self.depth, causal)
        exact = self._remembered(
            question, lambda: astuple(verify.safe_shortcuts(self.passes, wanted, self.depth, causal))
        )
        self.shortcuts = Shortcuts(*exact)
        if causal and wanted.packed and self.passes.layers and not self.shortcuts.packed:
            kind = self.model.config.model_type
            logger.warning(f"Packing is not exact on {kind} models, so this one runs unpacked.")
        self.train()

    def _cache_of_checks(self) -> StateCache | None:
        """Not for a small model, which is checked as quickly, nor for one whose code may change unseen."""
        if self.config.trust_remote_code or self.model.num_parameters() < _WEIGHTS_WORTH_REMEMBERING:
            return None
        code = xxhash.xxh3_128_hexdigest(b"".join(map(Path.read_bytes, sorted(_PACKAGE.rglob("*.py")))))
        return self._cache_of(("checks", code, self.model.device.type), self.model.parameters(), torch.bool)

    def _remembered(self, question: tuple, check: Callable[[], Sequence[bool]]) -> list[bool]:
        """A start-up check's answers. It runs once for these weights, versions and kind of device."""
        key = (b"", repr((question, self.config.lora_rank)).encode())
        if self._checks and (stored := self._checks.get([key])):
            return stored[key].tolist()
        answers = list(check())
        if self._checks:
            self._checks.put({key: torch.tensor(answers)})
        return answers

    @property
    def fully_frozen(self) -> bool:
        return self.config.frozen == 1

    @property
    def sides(self) -> list[Passes]:
        """What runs each of the transformers models in here."""
        return [self.passes]

    @property
    def sharded(self) -> bool:
        return any(passes.gate is not None for passes in self.sides)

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

    def compute_in(self, dtype: torch.dtype) -> Self:
        """Multiply in `dtype`, unless that would change this model's answers: then it stays in float32."""
        if dtype not in self._faithful and self.passes.dtype == torch.float32:
            (faithful,) = self._remembered((dtype,), lambda: [self._is_faithful_in(dtype)])
            self._faithful[dtype] = dtype if faithful else torch.float32
            if not faithful:
                name = str(dtype).removeprefix("torch.")
                logger.warning(f"In {name} this model's output is too far off, so it runs in float32.")
        self._round_to(self._faithful.get(dtype, dtype))
        return self

    def _is_faithful_in(self, wanted: torch.dtype) -> bool:
        return verify.is_faithful(self.passes, wanted, self.config.max_length)

    def _round_to(self, dtype: torch.dtype) -> None:
        """Frozen matrices are rounded for good; trained ones stay float32."""
        for passes in self.sides:
            passes.dtype, passes.replicas = dtype, {}
        for module in self.modules():
            if (pretrained.is_matmul(module) or pretrained.is_experts(module)) and not pretrained.is_trained(
                module
            ):
                module.to(dtype)
        self.__dict__.pop("cache", None)
        self._latest_trunk = None

    def place(self, precision: Precision | None, device: str | None = None) -> Self:
        """Get ready to run outside a Trainer: by default on a GPU if there is one, in the fastest dtype."""
        place = chosen_device(device)
        dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16, None: fastest_dtype(place)}
        dtypes["auto"] = dtypes["fp32" if place.type == "cpu" else None]
        return self.compute_in(dtypes[precision]).to(place)

    @cached_property
    def cache(self) -> StateCache | None:
        """The frozen layers' output, by token ids."""
        if not self.shortcuts.resumed:
            return None
        above = set(chain.from_iterable(layer.parameters() for layer in self.passes.layers[self.depth :]))
        weights = (p for p in self.passes.model.parameters() if not p.requires_grad and p not in above)
        return self._cache_of(self.depth, weights, self.passes.dtype)

    def skip_caches(self) -> None:
        """For a model just loaded that will only see samples, which never come again."""
        self.config.cache_gb = self.text.cache_gb = 0

    def name_caches(self) -> None:
        """A cache is named by whole weights, and on first use. This is for when that would be too late."""
        _ = self.cache

    def save(self, folder: Path) -> None:
        pretrained.save_pretrained(self.model, self.text.tokenizer, folder)

    def _cache_of(self, stored: object, weights: Iterable[Tensor], dtype: torch.dtype) -> StateCache | None:
        """Named by all that the `stored` values depend on. Token ids, in each key, stand for the text."""
        if not self.config.cache_gb:
            return None
        versions = (transformers.__version__, torch.__version__)
        how = (stored, self.passes.dtype, self.passes.response_segment)
        digest = xxhash.xxh3_128(repr((how, private.architecture(self.model.config), versions)).encode())
        for weight in weights:
            digest.update(fingerprint(weight))
        return StateCache(digest.hexdigest(), dtype, self.config.cache_gb * 1e9)

    def _packs(self, items: Iterable[Tokens]) -> list[Pack]:
        return make_packs(items, self.pass_tokens, self.shortcuts.packed)

    def _run(self, jobs: list[Job], passes: Passes) -> Iterator[Tensor]:
        """Each job's result, from the model of `passes`, with gradients if they are on."""
        _ = self.cache  # named here, before any worker asks for it
        if not torch.is_grad_enabled() and len(jobs) > 1 and workers.available(passes):
            yield from workers.side_by_side(
                passes, lambda replica, job: job.read(replica, job.pack, self._trunk(replica, job.pack)), jobs
            )
            return
        held = 0
        for pack, read in jobs:
            trunk = self._trunk(passes, pack)
            held += pack.shape[0] * pack.shape[1]
            beyond = torch.is_grad_enabled() and held > self.config.held_tokens
            # A sharded pass cannot run again whole inside a backward, where the other ranks do not follow.
            passes.recomputes = self.config.activation_checkpointing or (beyond and self.sharded)
            if beyond and not self.sharded:
                yield checkpoint(read, passes, pack, trunk, use_reentrant=False)
            else:
                yield read(passes, pack, trunk)

    def _trunk(self, passes: Passes, pack: Pack) -> Tensor | None:
        """The frozen layers' output: [positions, width]. Stored states win, so every reader gets the same."""
        if not self.shortcuts.resumed:
            return None
        if (latest := self._latest_trunk) and latest[0] == pack and latest[1].device == self.model.device:
            return latest[1]
        placed = _pieces(pack) if self.cache else []
        pieces = dict(placed)
        found = self.cache.get(pieces) if self.cache else {}
        missing = {key: path for key, path in pieces.items() if key not in found}
        if missing or not found:
            states = passes.trunk(pack, self.depth, self.shortcuts)
        else:
            size = (pack.shape[0] * pack.shape[1], self.model.config.hidden_size)
            states = torch.zeros(size, dtype=self.passes.dtype, device=self.model.device)
        if found:
            # Pieces overlap where texts part inside one, and a device writes repeated rows in any order.
            paths, rows = zip(*((path, found[key]) for key, path in placed if key in found), strict=True)
            distinct = np.unique(np.concatenate(paths), return_index=True)
            places, first = map(torch.from_numpy, distinct)
            states[places] = torch.cat(rows).view(-1, states.shape[1])[first].to(states)
        if self.cache and missing and self.stores_trunks:
            computed = states[np.concatenate(list(missing.values()))].cpu()
            self.cache.put(dict(zip(missing, computed.split(list(map(len, missing.values()))), strict=True)))
        self._latest_trunk = None if states.is_inference() else (pack, states)
        return states


def _pieces(pack: Pack) -> list[tuple[tuple[bytes, bytes], np.ndarray]]:
    """Flat positions, by the tokens before them and their own, which is all that their states depend on.

    Prompts are cut at fixed places, so that a shared prefix is stored once, whichever pack it is met in.
    Rows that are not packed may hold one piece at several places.
    """
    pieces = {}
    for item, path in zip(pack.items, pack.paths, strict=True):
        text, opening = item.prompt + item.response, count(item.prompt) if pack.packed else 0
        for start, stop in pairwise([*range(0, opening, _PIECE_TOKENS), opening, len(path)]):
            key = text[: start * TOKEN_BYTES], text[start * TOKEN_BYTES : stop * TOKEN_BYTES]
            pieces[key, path[start:stop][:1].tobytes()] = key, path[start:stop]
    return list(pieces.values())

"""From items to feature vectors, doing each piece of work once."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson
import torch
import xxhash
from torch import Tensor, nn
from tqdm.auto import tqdm

from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import Keys
from hetrlhf.feedback.records import Feedback
from hetrlhf.models.columns import Columns
from hetrlhf.models.config import DEPTHS, NO_BACKBONE, BackboneConfig
from hetrlhf.models.overlap import word_overlap
from hetrlhf.models.reading import settled, text_encoder
from hetrlhf.models.representation import EXISTING, Parts, Representation, side_by_side
from hetrlhf.runtime import pretrained, verify
from hetrlhf.runtime.cache import StateCache
from hetrlhf.runtime.classifier import Classifier
from hetrlhf.runtime.config import Precision
from hetrlhf.runtime.packed_model import Job, PackedModel, fastest_dtype
from hetrlhf.runtime.packing import Pack
from hetrlhf.runtime.passes import Passes, Shortcuts
from hetrlhf.runtime.tokens import ApartEncoder, NoEncoder, Tokens, truncated_records

__all__ = ["Backbone", "BackboneConfig", "describe", "fastest_dtype", "open_backbone"]

logger = logging.getLogger(__name__)

OTHER_FOLDER = "also-{}"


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


def open_backbone(config: BackboneConfig) -> "Backbone":
    """The model that `config` names, or none."""
    return NoBackbone(config) if config.name == NO_BACKBONE else Backbone(config)


class Backbone(PackedModel):
    """The pretrained model under a reward's head.

    An item's features are its pooled states, then a reward checkpoint's own score, then the table's columns.
    """

    config: BackboneConfig
    parts: Parts
    classifier: Classifier | None = None
    columns: Columns | None = None
    lower: tuple[int, ...] = ()
    """The layers under the top that are read too."""
    others: list["Backbone"]
    """Further backbones. They are no submodules, so they are never trained, sharded or checkpointed."""

    def __init__(self, config: BackboneConfig) -> None:
        whole, tokenizer = pretrained.load_pretrained(
            config.name, False, config.trust_remote_code, config.revision, config.tokenizer, config.keep_head
        )
        super().__init__(model := whole.base_model)
        if whole is not model:
            try:
                self.classifier = Classifier(whole)
            except ValueError as error:
                logger.warning(f"The trained head of {config.name} is not used: {error}.")
        kept, causal = self.classifier is not None, verify.is_causal(self.passes)
        self.config = settled(replace(config, keep_head=kept), model, tokenizer, causal)
        self.text = text_encoder(self.config, model, tokenizer, causal)
        if getattr(model.config, "type_vocab_size", 0) > self.text.response_segment:
            self.passes.response_segment = self.text.response_segment
        self._poolings = [self.config.pooling]
        if self.classifier and self.classifier.reads != self.config.pooling:
            self._poolings.append(self.classifier.reads)  # type: ignore[arg-type]
        self.parts = Parts(self.width, kept)
        self.width = self.parts.width
        self._arrange(causal, thinned=self._poolings == ["last"])
        self.lower = _readable_layers(self.passes, config.depths or 1)
        shared = {name: getattr(config, name) for name in ("max_length", "cache_gb", "trust_remote_code")}
        frozen = BackboneConfig(frozen=1, keep_head=False, depths=config.depths or DEPTHS, **shared)
        self.others = [Backbone(replace(frozen, name=name)).place("fp32") for name in config.also]

    def place(self, precision: Precision | None, device: str | None = None) -> Self:
        for other in self.others:
            other.place(precision, device)
        return super().place(precision, device)

    def skip_caches(self) -> None:
        super().skip_caches()
        for other in self.others:
            other.skip_caches()

    def fit_columns(self, training: Feedback) -> Self:
        """Read the features that `training` has, from here on. Its items set their scales."""
        if self.columns is None and training.features:
            self.use_columns(Columns.fit(training, self.width))
        return self

    def use_columns(self, columns: Columns) -> None:
        if self.classifier and EXISTING in columns.sizes:
            raise InputError(f"'{EXISTING}' is the name of the backbone's own score; rename that feature")
        self.columns, self.parts = columns, replace(self.parts, columns=columns.sizes)
        self.width = self.parts.width

    def freeze(self) -> Self:
        """Make the whole backbone a fixed representation from here on."""
        self.config.frozen, self.depth = 1, len(self.passes.layers)
        self.shortcuts = replace(self.shortcuts, resumed=False)
        return self.requires_grad_(False).compute_in(self.passes.dtype)

    @cached_property
    def cache(self) -> StateCache | None:
        """A fully frozen backbone stores each item's pooled states."""
        if self.fully_frozen:
            stored = " ".join(map(str, (*self._poolings, *self.lower)))
            return self._cache_of(stored, self.model.parameters(), torch.float32)
        return super().cache

    def save(self, folder: Path) -> None:
        with self.classifier.on(self.model) if self.classifier else nullcontext(self.model) as model:
            pretrained.save_pretrained(model, self.text.tokenizer, folder)
        for at, other in enumerate(self.others):
            other.save(folder / OTHER_FOLDER.format(at))

    def forward(self, items: Sequence[Tokens], progress: bool = False) -> Tensor:
        """Each item's features, up to the table's columns: [items, encoded] float32."""
        return self.encoded(items, progress)[0]

    def encoded(self, items: Sequence[Tokens], progress: bool = False) -> tuple[Tensor, Tensor | None]:
        """`forward`, and from the same pass any `lower` layers' states [items, layers, hidden]."""
        states = self._whole_states(items, progress)
        if not self.lower:
            return self.scored(states), None
        top = len(self._poolings) * self.parts.hidden
        lower = states[:, top:].reshape(len(items), len(self.lower), self.model.config.hidden_size)
        return self.scored(states[:, :top].contiguous()), lower.contiguous()

    def _whole_states(self, items: Sequence[Tokens], progress: bool) -> Tensor:
        if not isinstance(self.text, ApartEncoder):
            return self._states(items, progress)
        pieces = [self.text.pieces(item.response) for item in items]
        states = self._states([Tokens(b"", piece) for own in pieces for piece in own], progress)
        if len(states) == len(items):
            return states
        shares = states.new_tensor([len(piece) / sum(map(len, own)) for own in pieces for piece in own])
        lengths = torch.tensor(list(map(len, pieces)), device=states.device)
        return torch.segment_reduce(states * shares[:, None], "sum", lengths=lengths)

    def scored(self, states: Tensor) -> Tensor:
        """Pooled states, and any existing score: [items, poolings * hidden] -> [items, encoded]."""
        if self.classifier is None:
            return states
        hidden = self.parts.hidden
        return torch.cat([states[:, :hidden], self.classifier(states[:, -hidden:])], dim=1)

    def prompt_features(self, items: Sequence[Tokens], progress: bool = False) -> Tensor | None:
        """Of each item's prompt, if it is read apart: [items, width] float32, on the CPU."""
        if not isinstance(self.text, ApartEncoder):
            return None
        states = self._states([Tokens(b"", item.prompt) for item in items], progress)
        return nn.functional.pad(states[:, : self.parts.hidden].cpu(), (0, self.width - self.parts.hidden))

    def described(self, feedback: Feedback, encoded: Tensor, prompt: Tensor | None = None) -> Representation:
        """`describe`, with the table's columns after what `forward` gave for the items [items, encoded]."""
        features = torch.cat([encoded, self.columns(feedback)], dim=1) if self.columns else encoded
        with torch.no_grad():
            read = [own.encoded(own.text.encode(feedback), progress=True) for own in self.others]
        layers = [own.cpu() for top, lower in read for own in (top[:, None], lower) if own is not None]
        others = side_by_side(layers) if layers else None
        return replace(describe(feedback, features, prompt), parts=self.parts, others=others)

    @torch.no_grad()
    def represent(self, feedback: Feedback, report: Callable[[str], None] = logger.warning) -> Representation:
        """A row for each item of `feedback`, on the CPU. `report` is told if texts were cut to length."""
        tokens = self.text.encode(feedback)
        if cut := truncated_records(feedback, tokens):
            report(f"{cut:,} records have a text cut to {self.text.longest:,} tokens.")
        encoded, lower = self.encoded(tokens, progress=True)
        described = self.described(feedback, encoded.cpu(), self.prompt_features(tokens, progress=True))
        return replace(described, lower=lower if lower is None else lower.cpu())

    def _states(self, items: Sequence[Tokens], progress: bool) -> Tensor:
        device = self.model.device
        vectors = self.cache if self.fully_frozen else None
        found: dict[Any, Tensor] = vectors.get({item[:2] for item in items}) if vectors else {}
        jobs = [Job(pack, self._pooled) for pack in self._packs(i for i in items if i[:2] not in found)]
        shown = tqdm(jobs, desc="Encoding", unit="pass", delay=1, leave=False, disable=not progress or None)
        for job, states in zip(shown, self._run(jobs, self.passes), strict=True):
            computed = {item[:2]: row for item, row in zip(job.pack.items, states, strict=True)}
            found.update(computed)
            if vectors:
                vectors.put(computed)
        rows = [found[item[:2]].to(device) for item in items]
        return torch.stack(rows) if rows else torch.zeros(0, self.parts.hidden, device=device)

    def _pooled(self, passes: Passes, pack: Pack, trunk: Tensor | None) -> Tensor:
        """Each of the poolings and then each lower layer, side by side: [items, their count * hidden]."""
        paths = [_pooled_over(pack, pooling) for pooling in self._poolings]
        # Responses that begin alike share positions, and a thinned layer takes each once.
        distinct = np.unique(np.concatenate(list(chain(*paths))), return_inverse=True)
        read, which = (torch.from_numpy(own).to(self.model.device) for own in distinct)
        lower: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in self.lower:
                keep = partial(_keep_means, lower, pack.response_paths)
                hooks.enter_context(passes.layers[layer].register_forward_hook(keep))
            states = passes.top(pack, self.shortcuts, read, trunk, self.depth)[which]
        parts = states.split([sum(map(len, own)) for own in paths])
        pooled = map(_pool, parts, paths, ("max" if own == "max" else "mean" for own in self._poolings))
        return torch.cat([*pooled, *lower], dim=1)


class NoBackbone(Backbone):
    """The table's columns are all of the features."""

    _nothing: Tensor

    def __init__(self, config: BackboneConfig) -> None:
        nn.Module.__init__(self)
        self.config = replace(config, read_prompt=False, keep_head=False)
        self.text, self.shortcuts, self.revision = NoEncoder(), Shortcuts(), None
        self.parts, self.width, self.others = Parts(0), 0, []
        self.register_buffer("_nothing", torch.zeros(1, 0), persistent=False)  # it follows the head's device

    @property
    def sides(self) -> list[Passes]:
        return []

    def encoded(self, items: Sequence[Tokens], progress: bool = False) -> tuple[Tensor, None]:
        return self._nothing.expand(len(items), 0), None

    def train(self, mode: bool = True) -> Self:
        return self

    def freeze(self) -> Self:
        return self

    def place(self, precision: Precision | None, device: str | None = None) -> Self:
        return self

    def save(self, folder: Path) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)


@torch.no_grad()
def _readable_layers(passes: Passes, depths: int) -> tuple[int, ...]:
    """Evenly spaced ones under the top; none unless each runs once, and gives a state for each token."""
    count = len(passes.layers)
    layers = sorted({round(count * part / depths) - 1 for part in range(1, depths)} - {-1, count - 1})
    shapes = []
    with ExitStack() as hooks:
        for layer in layers:
            hook = passes.layers[layer].register_forward_hook(
                lambda *seen: shapes.append(_first(seen[2]).shape)
            )
            hooks.enter_context(hook)
        if layers:
            passes.run(input_ids=torch.tensor([[5, 6, 7]], device=passes.model.device))
    return tuple(layers) if shapes == [(1, 3, passes.model.config.hidden_size)] * len(layers) else ()


def _keep_means(
    kept: list[Tensor], paths: list[np.ndarray], _layer: nn.Module, _inputs: Any, output: Any
) -> None:
    """Each token is normalised first, since a causal model gives a few of them huge states."""
    states = _first(output).flatten(0, 1)[np.concatenate(paths)].float()
    kept.append(_pool(nn.functional.layer_norm(states, states.shape[1:]), paths, "mean"))


def _pool(states: Tensor, paths: list[np.ndarray], how: str) -> Tensor:
    """The mean or max over each path's rows, which lie end to end: [positions, width] -> [paths, width]."""
    if len(states) == len(paths):
        return states
    pool = torch.amax if how == "max" else torch.mean
    return torch.stack([pool(part, 0) for part in states.split(list(map(len, paths)))])


def _first(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def _pooled_over(pack: Pack, pooling: str | None) -> list[np.ndarray]:
    """Each item's flat positions."""
    inputs = pack.response_paths if pack.packed else pack.paths
    if pooling == "last":
        return [path[-1:] for path in pack.paths]
    if pooling == "first":  # of the input, where an encoder has its [CLS]
        return [path[:1] for path in inputs]
    return inputs if pooling == "all" else pack.response_paths

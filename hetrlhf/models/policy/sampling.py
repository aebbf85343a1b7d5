"""Drawing responses from a policy's full softmax. A checkpoint's own generation settings play no part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from hetrlhf.errors import InputError
from hetrlhf.feedback.records import Prompt
from hetrlhf.functional.tokens import most_likely, sample_tokens
from hetrlhf.models.policy.decoders import SharedPromptDecoder
from hetrlhf.models.policy.model import Policy
from hetrlhf.models.policy.vocabulary import logits_of
from hetrlhf.runtime import workers
from hetrlhf.runtime.devices import free_bytes
from hetrlhf.runtime.passes import Passes
from hetrlhf.runtime.tokens import Tokens, count, to_bytes

_ENOUGH_ROWS, _MOST_ROWS = 64, 256
_MOST_CACHED_TOKENS = 32_768
_MOST_ROWS_ON_GPU = 2048
_STEPS_A_LOOK = 8  # on a GPU, where looking for finished rows makes the host wait
_ROWS = 8  # finished rows leave in eights, since CPU kernels are compiled for each shape


@dataclass(frozen=True)
class Samples:
    """`samples` responses for each of `prompts`, a prompt's side by side."""

    prompts: list[Prompt]
    items: list[Tokens]
    texts: list[str]
    finished: Tensor  # [prompts, samples] bool: whether it reached a stop token

    @property
    def lengths(self) -> Tensor:
        """[prompts, samples], in tokens, a stop token included."""
        return torch.tensor([count(item.response) for item in self.items]).view_as(self.finished)


@torch.no_grad()
def sample(
    policy: Policy,
    prompts: Sequence[Prompt],
    samples: int,
    new_tokens: int,
    seeds: Sequence[Sequence[int]],
    member: int | Sequence[int] = 0,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Samples:
    """Each prompt's random numbers come from its own seed, so its batch or rank does not change them.

    If the policy `mixes_members`, each prompt may have its own `member`.
    """
    openings = policy.text.openings(prompts, new_tokens)
    members = torch.tensor(member).expand(len(prompts))
    temperature = policy.temperature if temperature is None else temperature
    drawing = _Drawing(policy, members, temperature, new_tokens, top_k, top_p)
    passes, starts = drawing.side[1], [opening.prompt for opening in openings]
    batches = list(_batches(starts, seeds, samples, new_tokens, *drawing.room(passes, starts, samples)))
    if workers.available(passes) and len(batches) > 1:
        drawn = workers.side_by_side(passes, drawing.draw, batches)
    else:
        drawn = map(partial(drawing.draw, passes), batches)
    responses: list[list[bytes]] = [[] for _ in prompts]
    shown = tqdm(batches, desc="Sampling", unit="batch", delay=2, leave=False, disable=None)
    for batch, own in zip(shown, drawn, strict=True):
        for index, response in zip(np.repeat(batch.indices, len(batch.samples)), own, strict=True):
            responses[index].append(response)
    items = [
        opening._replace(response=one)
        for opening, own in zip(openings, responses, strict=True)
        for one in own
    ]
    flat = [item.response for item in items]
    finished = torch.tensor([policy.text.finished(response) for response in flat], dtype=torch.bool)
    texts = policy.text.decode(flat, [prompt for prompt in prompts for _ in range(samples)])
    return Samples(list(prompts), items, texts, finished.view(len(prompts), samples))


@dataclass(frozen=True)
class _Batch:
    indices: np.ndarray
    prompts: list[bytes]
    seeds: list[Sequence[int]]
    samples: range


def _batches(
    prompts: list[bytes],
    seeds: Sequence[Sequence[int]],
    samples: int,
    new_tokens: int,
    rows: int,
    tokens: int,
) -> Iterator[_Batch]:
    """Prompts of like length together, within a bound on rows and on cached tokens."""
    order = np.argsort([-count(prompt) for prompt in prompts], kind="stable")
    each = max(min(samples, rows, tokens // new_tokens), 1)
    while len(order):
        fit = min(rows // each, tokens // (count(prompts[int(order[0])]) + each * new_tokens))
        indices, order = np.split(order, [max(fit, 1)])
        places = indices.tolist()
        for first in range(0, samples, each):
            own = range(first, min(first + each, samples))
            yield _Batch(indices, [prompts[at] for at in places], [seeds[at] for at in places], own)


@dataclass(frozen=True)
class _Drawing:
    policy: Policy
    members: Tensor  # [prompts]
    temperature: float
    new_tokens: int
    top_k: int | None
    top_p: float | None

    @cached_property
    def member(self) -> int | None:
        """The one member of all the prompts, if there is only one."""
        return int(self.members[:1].sum()) if len(self.members.unique()) <= 1 else None

    @property
    def side(self) -> tuple[Any, Passes]:
        return self.policy.side(self.member or 0)

    def room(self, passes: Passes, prompts: list[bytes], samples: int) -> tuple[int, int]:
        """The most rows in a batch, and the most tokens whose keys it stores."""
        # Two batches on cores of their own beat one on all, once each has rows enough to pay for the weights.
        if workers.available(passes):
            return min(max(-(-len(prompts) // 2) * samples, _ENOUGH_ROWS), _MOST_ROWS), _MOST_CACHED_TOKENS
        device, config = passes.model.device, passes.model.config
        if device.type == "cpu" or self._decoder_kind(prompts) is not SharedPromptDecoder:
            return _MOST_ROWS, _MOST_CACHED_TOKENS
        heads = config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        numbers = 2 * len(passes.layers) * (getattr(config, "num_key_value_heads", None) or heads) * width
        # A quarter of the memory, since logits and the keys' growth need room too.
        return _MOST_ROWS_ON_GPU, max(free_bytes(device) // (4 * numbers * passes.dtype.itemsize), 1)

    def draw(self, passes: Passes, batch: _Batch) -> list[bytes]:
        policy, samples, device = self.policy, len(batch.samples), passes.model.device
        members = self.members[batch.indices]
        policy.select(passes, members if self.member is None else self.member)
        decoder = self._decoder_kind(batch.prompts)(passes, batch.prompts, samples)
        shape = (batch.samples.stop, self.new_tokens)
        drawn = [np.random.default_rng(seed).random(shape)[batch.samples.start :] for seed in batch.seeds]
        uniforms = torch.from_numpy(np.concatenate(drawn)).to(device)
        stops = torch.tensor(policy.text.stops, dtype=torch.long, device=device)
        tokens = torch.zeros(uniforms.shape, dtype=torch.long, device=device)
        lengths = torch.zeros(len(tokens), dtype=torch.long, device=device)
        rows, going = torch.arange(len(tokens), device=device), torch.ones_like(lengths, dtype=torch.bool)
        states = decoder.start(policy.shortcuts, policy.pass_tokens).repeat_interleave(samples, 0)
        if self.member is None:
            policy.select(passes, members.repeat_interleave(samples))
        finite, between_looks = states.isfinite().all(), 1 if device.type == "cpu" else _STEPS_A_LOOK
        for step in range(self.new_tokens):
            finite &= states.isfinite().all()
            logits = most_likely(
                logits_of(self.side[0], passes, states), self.temperature, self.top_k, self.top_p
            )
            # Until it is noticed, output that is not finite gives token 0, since any other might not exist.
            tokens[rows, step] = sample_tokens(logits, uniforms[rows, step], self.temperature) * finite
            lengths += going
            going &= (tokens[:, step, None] != stops).all(1)
            if (last := step + 1 == self.new_tokens) or (step + 1) % between_looks == 0:
                sound, unfinished = torch.stack([finite, going.sum()]).tolist()
                if not sound:
                    raise InputError("the policy's output is not finite; train it with a lower learning rate")
                if last or not unfinished:
                    break
                kept = -(-unfinished // _ROWS) * _ROWS
                rows = rows[(~going[rows]).argsort(stable=True)[:kept].sort().values]
                if self.member is None:
                    policy.select(passes, members[rows.cpu() // samples])
            states = decoder.advance(rows, tokens[rows, step])
        return [to_bytes(own[:length]) for own, length in zip(tokens.tolist(), lengths.tolist(), strict=True)]

    def _decoder_kind(self, prompts: list[bytes]) -> type:
        window = getattr(self.policy.model.config, "sliding_window", None)
        slides = window and max(map(count, prompts), default=0) + self.new_tokens > window
        shares = not slides and self.member is not None  # a prompt's keys depend on its member
        return next(kind for kind in self.policy.decoders if shares or kind is not SharedPromptDecoder)

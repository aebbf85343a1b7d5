"""Laying items out for a forward pass: each prompt once, followed by all of its responses."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hetrlhf.runtime.tokens import Tokens, count, to_ids

ALIGNMENT = 64
"""Packed rows are a multiple of this long: CPU matmul kernels are compiled for each new shape."""


class Segment(NamedTuple):
    """A run of tokens, and the tokens before it that it attends to. Its states depend on nothing else."""

    context: bytes
    tokens: bytes


@dataclass(frozen=True)
class Pack:
    """The input of one forward pass: one row of prompt groups, or a padded row for each item."""

    items: list[Tokens]
    packed: bool

    @cached_property
    def segments(self) -> list[Segment]:
        if not self.packed:
            return [Segment(b"", item.prompt + item.response) for item in self.items]
        both = ((Segment(b"", item.prompt), Segment(item.prompt, item.response)) for item in self.items)
        segments = []
        for previous, (prompt, response) in zip([None, *self.items], both, strict=False):
            if prompt.tokens and (previous is None or previous.prompt != prompt.tokens):
                segments.append(prompt)
            segments.append(response)
        return segments

    @cached_property
    def shape(self) -> tuple[int, int]:
        lengths = [count(segment.tokens) for segment in self.segments]
        return (1, -(-sum(lengths) // ALIGNMENT) * ALIGNMENT) if self.packed else (len(lengths), max(lengths))

    @cached_property
    def spans(self) -> list[slice]:
        """Where each segment lies among the flattened positions."""
        lengths = [count(segment.tokens) for segment in self.segments]
        strides = lengths if self.packed else [self.shape[1]] * len(lengths)
        return [slice(at, at + n) for at, n in zip(accumulate(strides, initial=0), lengths, strict=False)]

    @cached_property
    def context_spans(self) -> list[slice]:
        """Where the prompt that each segment attends to lies; empty for a segment that has none."""
        spans, prompt = [], slice(0, 0)
        for segment, span in zip(self.segments, self.spans, strict=True):
            spans.append(prompt if segment.context else slice(0, 0))
            prompt = prompt if segment.context else span
        return spans

    @cached_property
    def response_spans(self) -> list[slice]:
        """Where each item's response lies among the flattened positions."""
        span_of = dict(zip(self.segments, self.spans, strict=True))
        spans = [span_of[Segment(*item[:2])] for item in self.items] if self.packed else self.spans
        ends = [span.stop for span in spans]
        return [slice(end - count(item.response), end) for item, end in zip(self.items, ends, strict=True)]

    def input_ids(self) -> Tensor:
        """[rows, length]."""
        return self._filled([to_ids(segment.tokens) for segment in self.segments])

    def position_ids(self) -> Tensor:
        """[rows, length]; each response restarts where its prompt ends."""
        return self._filled([count(context) + np.arange(count(tokens)) for context, tokens in self.segments])

    def segment_ids(self, of_response: int) -> Tensor:
        """[rows, length], for rows that are not packed: 0 on a prompt, and `of_response` on its response."""
        sizes = [(count(item.prompt), count(item.response)) for item in self.items]
        return self._filled([np.repeat([0, of_response], size) for size in sizes])

    def padding_mask(self) -> Tensor:
        """[rows, length]: 1 at tokens and 0 at padding."""
        return self._filled([1] * len(self.segments))

    def visibility(self, window: int | None = None) -> Tensor:
        """[length, length] bool, for a packed row: a token sees its own segment's past, and its prompt.

        With a sliding `window`, it sees only that many tokens, itself included.
        """
        visible = np.eye(self.shape[1], dtype=bool)
        for context, span in zip(self.context_spans, self.spans, strict=True):
            visible[span, span] = np.tri(span.stop - span.start, dtype=bool)
            visible[span, context] = True
        if window:
            positions = self.position_ids().numpy()
            visible &= positions.T - positions < window
        return torch.from_numpy(visible)

    def _filled(self, values: list) -> Tensor:
        flat = np.zeros(self.shape[0] * self.shape[1], np.int64)
        for span, value in zip(self.spans, values, strict=True):
            flat[span] = value
        return torch.from_numpy(flat).view(self.shape)


def make_packs(items: Iterable[Tokens], budget: int, packed: bool) -> list[Pack]:
    """Spread the distinct items over passes of at most `budget` tokens.

    A pass is longer only for one long item, or for a long prompt, which gets as much again for responses.
    """
    distinct = list(dict.fromkeys(items))
    return [Pack(members, packed) for members in (_by_group if packed else _by_length)(distinct, budget)]


def encoded_length(items: Iterable[Tokens], packed: bool) -> int:
    """The tokens that these items come to, with each prompt once if `packed`."""
    distinct = set(items)
    prompts = [item.prompt for item in distinct]
    return sum(map(count, [*(set(prompts) if packed else prompts), *(item.response for item in distinct)]))


def _by_group(items: list[Tokens], budget: int) -> list[list[Tokens]]:
    groups: dict[bytes, list[Tokens]] = defaultdict(list)
    for item in items:
        groups[item.prompt].append(item)
    packs: list[list[Tokens]] = []
    used = budget
    for prompt, group in groups.items():
        whole = encoded_length(group, packed=True)
        # A group starts a new pass rather than be cut, which would encode its prompt twice.
        fresh = used + whole > budget
        used += count(prompt)
        for item in group:
            if fresh or used + count(item.response) > max(budget, 2 * count(prompt)):
                packs.append([])
                fresh, used = False, count(prompt)
            packs[-1].append(item)
            used += count(item.response)
    return packs


def _by_length(items: list[Tokens], budget: int) -> list[list[Tokens]]:
    packs: list[list[Tokens]] = []
    width = budget
    for item in sorted(items, key=lambda item: -len(item.prompt + item.response)):
        length = count(item.prompt + item.response)
        if not packs or (len(packs[-1]) + 1) * width > budget or 4 * length < 3 * width:
            packs.append([])
            width = length
        packs[-1].append(item)
    return packs

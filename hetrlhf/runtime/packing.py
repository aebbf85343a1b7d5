"""Laying items out for a forward pass, as a tree in which every shared prefix stands once.

In sorted order a text shares most with its neighbour, so each adds only what the one before it lacks. That
covers a prompt's responses, a system prompt and a conversation's earlier turns alike.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from hetrlhf.runtime.tokens import TOKEN_BYTES, Tokens, count, shared_bytes, to_ids

ALIGNMENT = 64
"""Packed rows are a multiple of this long: CPU matmul kernels are compiled for each new shape."""
_PASS_COST = 48  # what one more pass costs, in tokens: its padding and its calls


@dataclass(frozen=True)
class Pack:
    """The input of one forward pass: one row that holds a tree of prefixes, or a padded row for each item."""

    items: list[Tokens]
    packed: bool

    @cached_property
    def shared(self) -> list[int]:
        """How many tokens each item takes over from the one before."""
        return shared_lengths(list(map(_text, self.items))) if self.packed else [0] * len(self.items)

    @cached_property
    def shape(self) -> tuple[int, int]:
        added = self._added
        return (1, -(-sum(added) // ALIGNMENT) * ALIGNMENT) if self.packed else (len(added), max(added))

    @cached_property
    def spans(self) -> list[slice]:
        """Where the tokens that each item adds lie among the flattened positions."""
        strides = self._added if self.packed else [self.shape[1]] * len(self.items)
        return [slice(at, at + n) for at, n in zip(accumulate(strides, initial=0), self._added, strict=False)]

    @cached_property
    def paths(self) -> list[np.ndarray]:
        """The flat positions of each item's tokens, its prompt's and then its response's."""
        paths = [np.arange(0)]
        for shared, span in zip(self.shared, self.spans, strict=True):
            paths.append(np.concatenate([paths[-1][:shared], np.arange(span.start, span.stop)]))
        return paths[1:]

    @cached_property
    def response_paths(self) -> list[np.ndarray]:
        return [path[count(item.prompt) :] for item, path in zip(self.items, self.paths, strict=True)]

    def last_positions(self) -> Tensor:
        """[items], flat."""
        return torch.tensor([path[-1] for path in self.paths])

    def input_ids(self) -> Tensor:
        """[rows, length]."""
        return self._filled(
            [to_ids(_text(item))[n:] for item, n in zip(self.items, self.shared, strict=True)]
        )

    def position_ids(self) -> Tensor:
        """[rows, length]; a branch goes on from where it leaves the tree."""
        return self._filled([np.arange(n, n + own) for n, own in zip(self.shared, self._added, strict=True)])

    def segment_ids(self, of_response: int) -> Tensor:
        """[rows, length], for rows that are not packed: 0 on a prompt, and `of_response` on its response."""
        sizes = [(count(item.prompt), count(item.response)) for item in self.items]
        return self._filled([np.repeat([0, of_response], size) for size in sizes])

    def padding_mask(self) -> Tensor:
        """[rows, length]: 1 at tokens and 0 at padding."""
        return self._filled([1] * len(self.items))

    def visibility(self, window: int | None = None) -> Tensor:
        """[length, length] bool, for a packed row: a token sees itself and its path from the root.

        With a sliding `window`, it sees only that many tokens, itself included.
        """
        visible = np.eye(self.shape[1], dtype=bool)
        for shared, path, span in zip(self.shared, self.paths, self.spans, strict=True):
            if shared:
                visible[span] = visible[path[shared - 1]]
            visible[span, span] = np.tri(span.stop - span.start, dtype=bool)
        if window:
            positions = self.position_ids().numpy()
            visible &= positions.T - positions < window
        return torch.from_numpy(visible)

    @cached_property
    def _added(self) -> list[int]:
        return [count(_text(item)) - n for item, n in zip(self.items, self.shared, strict=True)]

    def _filled(self, values: list) -> Tensor:
        flat = np.zeros(self.shape[0] * self.shape[1], np.int64)
        for span, value in zip(self.spans, values, strict=True):
            flat[span] = value
        return torch.from_numpy(flat).view(self.shape)


def make_packs(items: Iterable[Tokens], budget: int, packed: bool) -> list[Pack]:
    """Spread the distinct items over passes of at most `budget` tokens, beside what all in a pass share.

    A pass is longer only for one long item, or for a long shared prefix, which gets twice as much again.
    """
    if not packed:
        return [Pack(members, packed) for members in _by_length(list(dict.fromkeys(items)), budget)]
    ordered = sorted(set(items), key=lambda item: (_text(item), item))
    texts = list(map(_text, ordered))
    return [
        Pack(ordered[run], packed) for run in runs(list(map(count, texts)), shared_lengths(texts), budget)
    ]


def encoded_length(items: Iterable[Tokens], packed: bool) -> int:
    """The tokens that these items come to, with each prefix once if `packed`."""
    texts = sorted(map(_text, set(items)))
    return sum(map(count, texts)) - (sum(shared_lengths(texts)) if packed else 0)


def shared_lengths(texts: Sequence[bytes]) -> list[int]:
    """How many tokens each text begins with in common with the one before it."""
    return [shared_bytes(*neighbours) // TOKEN_BYTES for neighbours in pairwise([b"", *texts])]


def runs(sizes: Sequence[int], shared: Sequence[int], budget: int) -> list[slice]:
    """Cut a sequence into runs of about `budget` tokens, where cutting repeats the fewest.

    An element has `sizes` tokens, of which it has `shared` in common with the one before.
    """
    cuts = [0]
    while (start := cuts[-1]) < len(sizes):
        used, root, deepest, best = sizes[start], sizes[start], 0, (np.inf, start + 1)
        for at in range(start + 1, len(sizes)):
            best = min(best, ((shared[at] + _PASS_COST) / max(used - shared[start], 1), at))
            used, root, deepest = (
                used + sizes[at] - shared[at],
                min(root, shared[at]),
                max(deepest, shared[at]),
            )
            if used > max(root + budget, 3 * deepest):
                cuts.append(best[1])
                break
        else:
            cuts.append(len(sizes))
    return [slice(*ends) for ends in pairwise(cuts)]


def _text(item: Tokens) -> bytes:
    return item.prompt + item.response


def _by_length(items: list[Tokens], budget: int) -> list[list[Tokens]]:
    packs: list[list[Tokens]] = []
    width = budget
    for item in sorted(items, key=lambda item: -len(_text(item))):
        length = count(_text(item))
        if not packs or (len(packs[-1]) + 1) * width > budget or 4 * length < 3 * width:
            packs.append([])
            width = length
        packs[-1].append(item)
    return packs

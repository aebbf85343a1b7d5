"""Who was shown what, whatever they answered. It decides what the labels can tell."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from hetrlhf.feedback.identity import Keys, components, first_alike
from hetrlhf.feedback.records import ANONYMOUS, Feedback
from hetrlhf.models.overlap import word_counts
from hetrlhf.models.pairs import shown_sides
from hetrlhf.models.representation import Representation

_CANDIDATES = 1024
_FEWEST_PEERS = 6
_SAME_TOPICS = 0.05  # a squared distance between mean unit embeddings; unrelated topics are 0.2 to 0.6 apart
_FEWEST_PROMPTS_TO_LINK = 5
_SAMPLED_PAIRS = 4096


class Design:
    """A person's peers on a prompt are the others who answered it, or else those who had similar prompts."""

    def __init__(self, representation: Representation, pairs: Feedback) -> None:
        self.prompt = first_alike(Keys.of(pairs).prompt)
        named = pairs.select(pairs.annotator != ANONYMOUS)
        _, first = np.unique(self._sitting(named), return_index=True)
        self.who = torch.from_numpy(named.annotator[first])
        self.what = torch.from_numpy(self.prompt[named.prompt][first])
        vectors = representation.features if representation.prompt is None else representation.prompt
        vectors = vectors[:, representation.layout.embedding]
        item = np.zeros(len(self.prompt), int)
        item[self.prompt[pairs.item_prompt]] = np.arange(len(pairs.responses))
        topics = normalize(
            vectors[torch.from_numpy(item)] if vectors.shape[1] else word_counts(pairs.prompts)
        )
        self.peers, self.comparable, others = _similar(topics, self.who, self.what, len(pairs.annotators))
        self.largest_group = self._largest_group(named, others)
        """The share of the named comparisons by the largest set of annotators that peers link."""

    def peer_weights(self, weights: Tensor, held: Feedback, trained: Feedback) -> Tensor:
        """The mean of its peers' `weights` [annotators, k] for each held-out pair, or NaN: [pairs, k]."""
        who, what = torch.from_numpy(held.annotator), torch.from_numpy(self.prompt[held.prompt])
        sums = weights.new_zeros(len(self.prompt), weights.shape[1])
        sums.index_add_(0, self.what, weights[self.who])
        others = self.what.bincount(minlength=len(self.prompt))[what, None] - 1
        shares = self.comparable / self.comparable.sum(1, keepdim=True)
        similar = embedding_bag(self.peers, weights, per_sample_weights=shares, mode="sum")[who]
        # What a person's model learned on this very prompt may be about the prompt, and not about them.
        similar[torch.from_numpy(np.isin(self._sitting(held), self._sitting(trained)))] = torch.nan
        found = similar.where(others < 1, (sums[what] - weights[who]) / others)
        return found.where(who[:, None] != ANONYMOUS, torch.nan)

    def _sitting(self, pairs: Feedback) -> np.ndarray:
        return pairs.annotator * len(self.prompt) + self.prompt[pairs.prompt]

    def _largest_group(self, named: Feedback, others: Tensor) -> float:
        """`others` [people, n] are some of those to whom each is comparable, wherever `comparable` holds."""
        people = len(others)
        # Someone with few prompts is comparable to everyone, so where most have more they link no two others.
        placed = self.who.bincount(minlength=people) >= _FEWEST_PROMPTS_TO_LINK
        placed |= placed[self.who].float().mean() < 0.5
        linking = torch.where(placed[:, None], placed[others], torch.arange(others.shape[1]) == 0)
        person, slot = (self.comparable & linking).nonzero().T
        starts, ends = np.append(self.who, person), np.append(people + self.what, others[person, slot])
        group = components(starts, ends, people + len(self.prompt))
        return float(np.bincount(group[named.annotator]).max() / len(named))


def sides_follow_text(representation: Representation, pairs: Feedback) -> float:
    """How often the texts give away which one was on the left; a half where sides were drawn by lot."""
    shown = np.unique(pairs.items[shown_sides(pairs)], axis=0)
    shown = shown[:: len(shown) // _SAMPLED_PAIRS + 1]
    left, right = (representation[side] for side in shown.T)
    longer = float((left.length - right.length).sign().mean().abs())
    differences = normalize(left.features - right.features)
    # Each pair is judged by the direction of the pairs that have neither of its texts.
    apart = torch.from_numpy(~(shown[:, None, :, None] == shown[None, :, None, :]).any(axis=(2, 3)))
    directions = apart.float() @ differences
    return 0.5 + max(longer, float((directions * differences).sum(1).sign().mean())) / 2


def read_alike(representation: Representation, pairs: Feedback) -> float:
    """The share of comparisons whose two responses the backbone cannot tell apart."""
    if not representation.layout.hidden or not len(pairs):  # scores on a short scale are often equal
        return 0.0
    first, second = representation.features[pairs.items[:: len(pairs) // _SAMPLED_PAIRS + 1].T]
    return float(((first - second).norm(dim=1) <= 1e-4 * first.norm(dim=1)).float().mean())


def _similar(prompts: Tensor, who: Tensor, what: Tensor, people: int) -> tuple[Tensor, Tensor, Tensor]:
    """Others whose mean prompt is as near to a person's as chance allows: [people, n] three times.

    They are the nearest such people, whether each place is filled, and as many drawn at random. `who`, in
    ascending order, answered `what` of the unit vectors `prompts`.
    """
    counts = who.bincount(minlength=people)
    means = embedding_bag(what, prompts, counts.cumsum(0) - counts, mode="mean")
    scatter = (len(who) - counts.float() @ means.square().sum(1)).clamp(min=0)
    chance = scatter / max(len(who) - people, 1) / counts.clamp(min=1)
    generator = torch.Generator().manual_seed(0)
    candidates = torch.randperm(people, generator=generator)[:_CANDIDATES]
    count = min(max(_FEWEST_PEERS, math.isqrt(len(candidates))), len(candidates))
    peers, comparable, others = [], [], []
    for some in torch.arange(people).split(_CANDIDATES):
        expected = chance[some, None] + chance[candidates]
        excess = torch.cdist(means[some], means[candidates]).square() - expected
        allowed = (excess <= expected + _SAME_TOPICS) & (some[:, None] != candidates)
        # Gaps too small to matter are settled by lot.
        lots = torch.rand(excess.shape, generator=generator)
        order = excess + _SAME_TOPICS * lots
        nearest = order.where(allowed, torch.inf).topk(count, largest=False).indices
        peers.append(candidates[nearest])
        comparable.append(allowed.gather(1, nearest))
        others.append(candidates[lots.where(allowed, torch.inf).topk(count, largest=False).indices])
    return torch.cat(peers), torch.cat(comparable), torch.cat(others)

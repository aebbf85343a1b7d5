"""The responses that a personal policy chooses among, each scored once for all members."""

import numpy as np
import torch
from torch import Tensor

from hetrlhf.data.datamodule import run_seed
from hetrlhf.feedback.records import PADDING, Feedback
from hetrlhf.models.policy import REFERENCE
from hetrlhf.models.policy.sampling import sample
from hetrlhf.models.policy.steerable import SteerablePolicy
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward import RewardModel
from hetrlhf.runtime.tokens import Tokens
from hetrlhf.training.bank import TokenBank

_SOME_ITEMS = 512
_ENOUGH_CHOICE = 32

Key = tuple[int, int]
"""A split and a prompt."""
Offer = tuple[list[Tokens], list[str]]


class Candidates(TokenBank):
    """A prompt's responses within a split of the table or, if it has none, the reference's samples."""

    backbone: SteerablePolicy

    def __init__(
        self,
        policy: SteerablePolicy,
        feedback: Feedback,
        reward: RewardModel,
        samples: int,
        new_tokens: int,
        pessimism: float | None,
    ) -> None:
        super().__init__(policy, feedback)
        self.feedback, self.reward, self.samples, self.new_tokens = feedback, reward, samples, new_tokens
        self._items: dict[Key, list[int]] = {}
        splits = np.broadcast_to(feedback.split[:, None], feedback.items.shape)
        for split, item in np.unique(np.stack([splits, feedback.items], -1).reshape(-1, 2), axis=0).tolist():
            if item != PADDING:
                self._items.setdefault((split, int(feedback.item_prompt[item])), []).append(item)
        self.pessimism = pessimism
        self._keys: dict[int, list[Key]] = {}
        for key in self._items:
            self._keys.setdefault(key[0], []).append(key)
        self._scored: dict[Key, tuple[list[Tokens], Tensor]] = {}

    def of(self, keys: list[Key], epoch: int) -> list[tuple[list[Tokens], Tensor]]:
        """For each prompt: its responses, and their steering's basis [responses, 1 + directions]."""
        scored = self._scored if self._items else {}
        missing = [key for key in dict.fromkeys(keys) if key not in scored]
        for key, (tokens, texts) in zip(missing, self._offers(missing, epoch), strict=True):
            represented = self._represented(key, texts)
            scored[key] = tokens, self.backbone.steering.basis(self.reward, represented, self.pessimism)
        return [scored[key] for key in keys]

    def with_others(self, key: Key, random: np.random.Generator) -> list[Key]:
        """A table's prompt, and as many others of its split as give a wide choice of responses."""
        keys, others = [key], self._keys.get(key[0], [])
        for at in random.choice(len(others), min(len(others), _ENOUGH_CHOICE), replace=False):
            if sum(len(self._items[own]) for own in keys) >= _ENOUGH_CHOICE:
                break
            keys += [others[at]] * (others[at] != key)
        return keys

    def some(self, records: Feedback) -> tuple[Representation, Tensor]:
        """The responses to a seeded sample of the records' prompts, and each one's prompt [items]."""
        every = np.unique(np.column_stack([records.split, records.prompt]), axis=0)
        keys = [(split, prompt) for split, prompt in np.random.default_rng(0).permutation(every).tolist()]
        sizes = np.array([len(self._items[key]) if self._items else self.samples for key in keys])
        keys = keys[: int(np.searchsorted(sizes.cumsum(), _SOME_ITEMS)) + 1]
        offers = zip(keys, self._offers(keys, 0), strict=True)
        texts = [self._represented(key, own[:_SOME_ITEMS]) for key, (_, own) in offers]
        return Representation.joined(texts), torch.repeat_interleave(torch.tensor(list(map(len, texts))))

    def _offers(self, keys: list[Key], epoch: int) -> list[Offer]:
        if self._items:
            return [
                ([self.tokens[item] for item in own], [self.feedback.responses[item] for item in own])
                for own in map(self._items.__getitem__, keys)
            ]
        prompts, seeds = (
            [self.feedback.prompts[key[1]] for key in keys],
            [[run_seed(), epoch, key[1]] for key in keys],
        )
        drawn = sample(self.backbone, prompts, self.samples, self.new_tokens, seeds, REFERENCE)
        starts = range(0, len(drawn.items), self.samples)
        return [(drawn.items[at : at + self.samples], drawn.texts[at : at + self.samples]) for at in starts]

    def _represented(self, key: Key, texts: list[str]) -> Representation:
        return self.reward.represent_samples([self.feedback.prompts[key[1]]], texts)

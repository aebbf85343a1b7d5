"""From judged episodes to advantages, and from those to PPO's loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from lightning import Trainer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hetrlhf.functional import ppo
from hetrlhf.models.policy.model import REFERENCE, Policy, Request
from hetrlhf.modules.policy.ppo_config import UpdateConfig
from hetrlhf.runtime.packing import make_packs
from hetrlhf.runtime.tokens import Tokens, count, to_bytes, to_ids
from hetrlhf.training.ranks import from_all_ranks


class Critic(nn.Module):
    """The value head, on the policy's own final states: [tokens, width] -> [tokens]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(1))

    def forward(self, states: Tensor) -> Tensor:
        # Of unit length, so that one learning rate suits any backbone.
        return nn.functional.normalize(states, dim=-1) @ self.weight + self.bias


@dataclass(frozen=True)
class Minibatch:
    """Episodes ready to learn from. The tensors are [episodes, tokens], on the CPU."""

    items: list[Tokens]
    log_probabilities: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor

    def state_dict(self) -> dict[str, Any]:
        items = [[to_ids(tokens).tolist() for tokens in item[:2]] for item in self.items]
        return vars(self) | {"items": items}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        items = [Tokens(to_bytes(prompt), to_bytes(response)) for prompt, response in state["items"]]
        return cls(items, **{name: value.cpu() for name, value in state.items() if name != "items"})


class Experience:
    """Every episode's tokens under the policy and the reference, on every rank.

    They are read in the very passes that will train on them, so the first ratio is exactly 1 and the frozen
    layers run once for all updates. A minibatch therefore keeps its episodes from one epoch to the next.
    """

    @torch.no_grad()
    def __init__(
        self,
        trainer: Trainer,
        policy: Policy,
        member: int,
        critic: nn.Module,
        items: list[Tokens],
        update: UpdateConfig,
    ) -> None:
        self.items, self.update = [item._replace(truncated=False) for item in items], update
        self.spans = _even_spans(len(items), min(update.minibatches, len(items)))
        shares = [_rank_share(span, trainer) for span in self.spans]
        asked = [(member, critic), (REFERENCE, None)]
        outputs = policy.read([Request(self.items[share], *side) for share in shares for side in asked])
        own = [
            (share.start + at, episode)
            for share, trained, reference in zip(shares, outputs[::2], outputs[1::2], strict=True)
            for at, episode in enumerate(torch.cat([trained, reference], -1).cpu())
        ]
        episodes = [episode for _, episode in sorted(from_all_ranks(trainer, own), key=lambda pair: pair[0])]
        self.log_probabilities, self.values, reference = pad_sequence(episodes, batch_first=True).unbind(-1)
        self.log_ratios = self.log_probabilities - reference

    def minibatches(self, scores: Tensor, beta: float) -> list[Minibatch]:
        """`scores` is [episodes]."""
        mask, values = _mask(self.items), self.values
        rewards = ppo.token_rewards(scores, self.log_ratios, mask, beta)
        advantages = ppo.generalised_advantages(rewards, values, mask, self.update.gamma, self.update.lam)
        columns = (self.log_probabilities, values, ppo.whiten(advantages, mask), advantages + values)
        return [Minibatch(self.items[span], *(own[span].clone() for own in columns)) for span in self.spans]


def minibatch_losses(
    trainer: Trainer,
    policy: Policy,
    member: int,
    critic: nn.Module,
    minibatches: list[Minibatch],
    step: int,
    update: UpdateConfig,
) -> list[Callable[[], Tensor]]:
    """This rank's part of a step's loss, a pass at a time. Every token of the rollout weighs the same."""
    minibatch = minibatches[step % len(minibatches)]
    tokens = sum(count(item.response) for each in minibatches for item in each.items)
    weight = trainer.world_size * len(minibatches) / tokens  # gradients are averaged over ranks

    def loss(items: list[Tokens], episodes: list[int], weight: float) -> Tensor:
        asked = [minibatch.items[episode] for episode in episodes]
        place = {item: at for at, item in enumerate(items)}
        new, values = policy(items, member, critic)[[place[item] for item in asked]].unbind(-1)
        columns = (minibatch.log_probabilities, minibatch.values, minibatch.advantages, minibatch.returns)
        old, old_values, advantages, returns = (own[episodes, : new.shape[1]].to(new) for own in columns)
        policy_losses = ppo.clipped_policy_loss(new - old, advantages, update.clip)
        value_losses = ppo.clipped_value_loss(values, old_values, returns, update.value_clip)
        return (policy_losses + update.value_weight * value_losses)[_mask(asked)].sum() * weight

    share = _rank_share(slice(0, len(minibatch.items)), trainer)
    own = range(share.start, share.stop)
    if not own:  # every rank has to take part in every step
        return [partial(loss, minibatch.items[:1], [0], 0.0)]
    packs = make_packs(minibatch.items[share], policy.pass_tokens, policy.shortcuts.packed)
    pack_of = {item: at for at, pack in enumerate(packs) for item in pack.items}
    return [
        partial(loss, pack.items, [each for each in own if pack_of[minibatch.items[each]] == at], weight)
        for at, pack in enumerate(packs)
    ]


def _mask(items: list[Tokens]) -> Tensor:
    lengths = torch.tensor([count(item.response) for item in items])
    return torch.arange(int(lengths.max())) < lengths[:, None]


def _even_spans(length: int, parts: int, start: int = 0) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise((start + np.arange(parts + 1) * length // parts).tolist())]


def _rank_share(span: slice, trainer: Trainer) -> slice:
    return _even_spans(span.stop - span.start, trainer.world_size, span.start)[trainer.global_rank]

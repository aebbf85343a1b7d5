"""One model that holds every member's policy: a LoRA whose blocks are scaled by that member's gates."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from hetrlhf.models.config import BackboneConfig
from hetrlhf.models.members import EVERYONE
from hetrlhf.models.policy.model import REFERENCE, Policy, Request
from hetrlhf.models.policy.steering import Steering
from hetrlhf.models.reward import RewardModel
from hetrlhf.models.reward.objective import Rule, as_rule
from hetrlhf.runtime import pretrained
from hetrlhf.runtime.packed_model import Job
from hetrlhf.runtime.packing import Pack, make_packs
from hetrlhf.runtime.passes import Passes
from hetrlhf.runtime.tokens import Tokens, count


class SteerablePolicy(Policy):
    """Its members are the reward run's, then that run's clusters, and last `everyone`."""

    mixes_members = True
    steering: Steering
    from_reference = False
    """Whether it learned from the reference's samples, and not from a table's responses."""

    def __init__(self, config: BackboneConfig, temperature: float = 1.0) -> None:
        super().__init__(config, temperature=temperature)
        self._reward: list[Path | RewardModel] = []  # in a list, or it would be a part of this module
        for layer in self.model.modules():
            for down in getattr(layer, "lora_A", {}).values():
                down.register_forward_hook(self.passes.gated)

    @property
    def reward(self) -> Path | RewardModel:
        """The run that it follows, which newcomers are added to."""
        return self._reward[0]

    def follow(self, reward: RewardModel, steering: Steering, source: Path | None = None) -> Self:
        """Serve the members of `reward`, whose folder is `source` if it has one."""
        self.steering = steering.following(reward)
        clusters = len(self.steering.gates) - len(reward.members) - 1
        self.members = [*reward.members, *(f"cluster:{at}" for at in range(clusters)), EVERYONE]
        self.annotators = {name: member for name, member in reward.annotators.items() if member >= 0}
        return self.stored_with(source or reward)

    def stored_with(self, reward: Path | RewardModel) -> Self:
        self._reward = [reward]
        return self

    def following(self, reward: RewardModel) -> Self:
        """The same weights, for the people of an adapted `reward`."""
        return copy.copy(self).follow(reward, self.steering)

    def compromise(self, alpha: float | Rule) -> Self:
        """The same weights, as the one policy that is best for all under `alpha` or a rule."""
        mixed, gates = copy.copy(self), self.steering.compromise(as_rule(alpha), self.beta)
        mixed.members, mixed.annotators = [EVERYONE], {}
        mixed.steering = replace(self.steering, gates=gates[None])
        return mixed

    def select(self, passes: Passes, member: int | Tensor) -> None:
        """`member` [rows] gives each row of a pass its own."""
        reference = isinstance(member, int) and member == REFERENCE
        pretrained.select_adapter(passes.model, None if reference else 0)
        passes.gates = self._by_rank(self.steering.gates[member]) if not reference else None

    def log_likelihoods(self, items: Sequence[Tokens], gates: Tensor) -> Tensor:
        """Of each response under its own `gates` [items, 1 + directions]: [items]."""
        numbered = [item._replace(variant=at) for at, item in enumerate(items)]
        packs = make_packs(numbered, self.pass_tokens, packed=False)
        results = self._run([Job(pack, partial(self._summed, gates)) for pack in packs], self.passes)
        order = torch.tensor([item.variant for pack in packs for item in pack.items]).argsort()
        return torch.cat(list(results))[order]

    def implicit_rewards(self, items: Sequence[Tokens], members: Tensor) -> Tensor:
        """A table's responses all start level, so a policy learned from those has a uniform reference."""
        if self.from_reference:
            return super().implicit_rewards(items, members)
        return self.beta * self.log_likelihoods(items, self.steering.gates[members]).cpu()

    @torch.no_grad()
    def fixed_adapter(self, member: int) -> int:
        gates = self._by_rank(self.steering.gates[member])
        for layer in self.model.modules():
            for up in getattr(layer, "lora_B", {}).values():
                up.weight.mul_(gates)
        return 0

    def _by_rank(self, gates: Tensor) -> Tensor:
        """[..., 1 + directions] -> [rows, rank], on the device."""
        block = self.config.lora_rank // gates.shape[-1]
        return torch.atleast_2d(gates).repeat_interleave(block, -1).to(self.model.device)

    def _summed(self, gates: Tensor, passes: Passes, pack: Pack, trunk: Tensor | None) -> Tensor:
        pretrained.select_adapter(passes.model, 0)
        passes.gates = self._by_rank(gates[[item.variant for item in pack.items]])
        tokens = self._tokens(Request(pack.items), passes, pack, trunk)[:, 0]
        return torch.stack([own.sum() for own in tokens.split([count(item.response) for item in pack.items])])

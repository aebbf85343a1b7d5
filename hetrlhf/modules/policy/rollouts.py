"""Drawing and judging PPO's episodes. Every rank draws some, and ends up with all."""

import torch
from lightning import Trainer
from torch import Tensor

from hetrlhf.data.loader import Batch
from hetrlhf.feedback.records import Prompt
from hetrlhf.models.policy import REFERENCE, Policy
from hetrlhf.models.policy.goal import Goal, sample_basis
from hetrlhf.models.policy.sampling import Samples, sample
from hetrlhf.models.tokens import Tokens
from hetrlhf.modules.policy.ppo_config import RewardConfig, RolloutConfig
from hetrlhf.modules.ranks import from_all_ranks


class Episodes:
    """Samples a batch's prompts, and measures the samples in the reward's basis.

    `anchors` holds, by prompt, the mean basis [k] of the reference's samples: a member's offset, or liking
    for a prompt, would otherwise decide how much it counts in an aggregate.
    """

    def __init__(
        self, policy: Policy, goals: list[Goal], reward: RewardConfig, rollout: RolloutConfig
    ) -> None:
        self.policy, self.goals, self.reward, self.rollout = policy, goals, reward, rollout
        self.anchored = len(goals[0].members) > 1 or reward.pessimism is not None
        self.anchors: dict[int, Tensor] = {}

    def draw(self, trainer: Trainer, batch: Batch, member: int, seed: list[int]) -> tuple[Samples, Tensor]:
        """All ranks' samples, in the order of their prompts, and their basis [prompts, samples, k]."""
        known = batch.feedback.prompts
        own = batch.feedback.prompt.tolist() if batch.weight else []
        if self.anchored:
            fresh = [prompt for prompt in own if prompt not in self.anchors]
            drawn = self._together(trainer, known, fresh, REFERENCE, self.reward.anchor_samples, seed[:1])
            self.anchors |= {prompt: basis.mean(0) for prompt, _, _, _, basis in drawn}
        prompts, items, texts, finished, bases = zip(
            *self._together(trainer, known, own, member, self.rollout.samples, seed), strict=True
        )
        basis = torch.stack(bases)
        if self.anchored:
            basis = basis - torch.stack([self.anchors[prompt] for prompt in prompts])[:, None]
        flat_items, flat_texts = ([one for own in column for one in own] for column in (items, texts))
        return Samples(
            [known[prompt] for prompt in prompts], flat_items, flat_texts, torch.stack(finished)
        ), basis

    def scores(self, samples: Samples, basis: Tensor, member: int) -> Tensor:
        """The goal's reward, less the penalties: [prompts, samples]."""
        unfinished = self.reward.missing_eos_penalty * ~samples.finished
        return self.goals[member].of_policy(basis) - unfinished - self.reward.length_penalty * samples.lengths

    def _together(
        self, trainer: Trainer, known: list[Prompt], own: list[int], member: int, count: int, seed: list[int]
    ) -> list[tuple[int, list[Tokens], list[str], Tensor, Tensor]]:
        prompts, seeds = [known[prompt] for prompt in own], [[*seed, prompt] for prompt in own]
        samples = sample(self.policy, prompts, count, self.rollout.max_new_tokens, seeds, member)
        basis = sample_basis(self.goals[0].reward, prompts, samples.texts)
        spans = [slice(at * count, (at + 1) * count) for at in range(len(own))]
        rows = [
            (prompt, samples.items[span], samples.texts[span], samples.finished[at], basis[at].clone())
            for at, (prompt, span) in enumerate(zip(own, spans, strict=True))
        ]
        return sorted(from_all_ranks(trainer, rows), key=lambda row: row[0])

"""Drawing and judging PPO's episodes. Every rank draws some, and ends up with all."""

from collections import Counter

import torch
from lightning import Trainer
from torch import Tensor

from hetrlhf.data.datamodule import run_seed
from hetrlhf.data.loader import Batch
from hetrlhf.feedback.records import Prompt
from hetrlhf.models.policy import REFERENCE, Policy
from hetrlhf.models.policy.sampling import Samples, sample
from hetrlhf.models.reward import RewardModel
from hetrlhf.models.reward.objective import Objective
from hetrlhf.modules.policy.ppo_config import RewardConfig, RolloutConfig
from hetrlhf.runtime.tokens import Tokens
from hetrlhf.training.ranks import from_all_ranks

_ENOUGH_SAMPLES = 256  # an anchor is then good to a sixteenth of a reward's standard deviation


class Episodes:
    """Samples a batch's prompts, and measures the samples as `Objective.measure` does.

    `anchors` holds, by prompt, the mean measures of the reference's samples: a member's offset, or liking
    for a prompt, would otherwise decide how much it counts in an aggregate. An anchor's error is such an
    offset too, so each rollout on a prompt adds samples to it; `anchor_counts` has their number.
    """

    def __init__(
        self,
        policy: Policy,
        model: RewardModel,
        objectives: list[Objective],
        reward: RewardConfig,
        rollout: RolloutConfig,
    ) -> None:
        self.policy, self.model, self.objectives = policy, model, objectives
        self.reward, self.rollout = reward, rollout
        self.anchored = len(objectives[0].weights) > 1 or bool(reward.pessimism)
        self.anchors: dict[int, Tensor] = {}
        self.anchor_counts: Counter[int] = Counter()

    def draw(self, trainer: Trainer, batch: Batch, member: int, seed: list[int]) -> tuple[Samples, Tensor]:
        """All ranks' samples, in the order of their prompts, and measures [prompts, samples, columns]."""
        known = batch.feedback.prompts
        own = batch.feedback.prompt.tolist() if batch.weight else []
        if self.anchored:
            # A rollout adds to its prompts' anchors once; a held-out prompt needs only to have one.
            self._sharpen(trainer, known, own, _ENOUGH_SAMPLES if trainer.training and not member else 1)
        rows = self._together(trainer, known, dict.fromkeys(own, seed), member, self.rollout.samples)
        prompts, items, texts, finished, each = zip(*rows, strict=True)
        measured = torch.stack(each)
        if self.anchored:
            measured = measured - torch.stack([self.anchors[prompt] for prompt in prompts])[:, None]
        flat_items, flat_texts = ([one for own in column for one in own] for column in (items, texts))
        asked = [known[prompt] for prompt in prompts]
        return Samples(asked, flat_items, flat_texts, torch.stack(finished)), measured

    def scores(self, samples: Samples, measured: Tensor, member: int) -> Tensor:
        """The objective's reward, less the penalties: [prompts, samples]."""
        unfinished = self.reward.missing_eos_penalty * ~samples.finished
        long = self.reward.length_penalty * samples.lengths
        return self.objectives[member].of_policy(measured) - unfinished - long

    def _sharpen(self, trainer: Trainer, known: list[Prompt], own: list[int], enough: int) -> None:
        counts, more = self.anchor_counts, self.reward.anchor_samples
        wanting = {prompt: [run_seed(), 3, counts[prompt]] for prompt in own if counts[prompt] < enough}
        for prompt, *_, measured in self._together(trainer, known, wanting, REFERENCE, more):
            before = counts[prompt] * self.anchors.get(prompt, 0)
            counts[prompt] += more
            self.anchors[prompt] = (before + measured.sum(0)) / counts[prompt]

    def _together(
        self, trainer: Trainer, known: list[Prompt], own: dict[int, list[int]], member: int, count: int
    ) -> list[tuple[int, list[Tokens], list[str], Tensor, Tensor]]:
        """`own` has this rank's prompts, each with its seed."""
        prompts, seeds = [known[prompt] for prompt in own], [[*own[prompt], prompt] for prompt in own]
        samples = sample(self.policy, prompts, count, self.rollout.max_new_tokens, seeds, member)
        if own:
            objective, texts = self.objectives[0], self.model.represent_samples(prompts, samples.texts)
            measured = objective.measure(texts)
            if member != REFERENCE:
                measured = objective.marked_down(measured, objective.doubts(texts))
        spans = [slice(at * count, (at + 1) * count) for at in range(len(own))]
        rows = [
            (prompt, samples.items[span], samples.texts[span], samples.finished[at], measured[span].clone())
            for at, (prompt, span) in enumerate(zip(own, spans, strict=True))
        ]
        return sorted(from_all_ranks(trainer, rows), key=lambda row: row[0])

"""One policy for everyone, steered by each member's weights: all the optima of Alg 1 at once."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from hetrlhf.convex.confidence import checked_level
from hetrlhf.data.datamodule import run_seed
from hetrlhf.errors import InputError
from hetrlhf.feedback.records import TRAIN, Feedback
from hetrlhf.models.policy.steerable import SteerablePolicy
from hetrlhf.models.policy.steering import Steering
from hetrlhf.modules.policy.candidates import Candidates
from hetrlhf.modules.policy.offline import OfflinePolicy
from hetrlhf.runs.manifest import read_manifest, require_text_reward, run_digest
from hetrlhf.runtime.tokens import Tokens
from hetrlhf.training.hyperparameters import configured, require_at_least

_BLOCK_RANK = 4
_MANY_RESPONSES = 24  # of one prompt; most are then never drawn, and their order has to be taught
_JITTER = 0.3  # of a known member, in the population's standard deviations
_STRANGERS = 0.25  # the share of draws from the population's prior, so that newcomers are covered
_MIXES = 0.3  # the share between two members, so that compromises are


@dataclass
class FollowedReward:
    """
    Args:
        run: a reward run's folder, with several members.
        pessimism: the confidence level of the rewards' lower limits, 0.8 by default; 0 takes their means.
    """

    run: str | None = None
    pessimism: float | None = None

    def __post_init__(self) -> None:
        if self.pessimism:
            checked_level(self.pessimism)


class _Lesson(NamedTuple):
    gates: Tensor  # [1 + directions]
    items: list[Tokens]  # the response that was drawn, and perhaps a rival
    margin: float  # between their rewards


class PersonalPolicy(OfflinePolicy):
    """For each row it draws a member, and then a response in proportion to exp(their reward / beta).

    It raises that response's likelihood under that member's gates, so its mass stays on real responses.
    Where a table's prompts have few responses, several prompts compete for the draw. Each prompt's optimum
    is the same, and it gets most of the members whose favourite it has (Peters and Schaal 2007).
    """

    kinds = ("prompts", "demonstrations", "comparisons")
    responses_only = True
    policy: SteerablePolicy

    def __init__(
        self,
        reward: FollowedReward | None = None,
        beta: float = 0.3,
        directions: int = 7,
        samples: int = 16,
        max_new_tokens: int = 48,
        **offline: Any,
    ) -> None:
        """
        Args:
            reward: the reward run.
            beta: the lower, the more each policy keeps to its member's favourites.
            directions: the most ways in which members' policies differ. Each adds 4 to the LoRA's rank.
            samples: for a table of prompts: the reference's responses to each, drawn anew every epoch.
            max_new_tokens: the longest of those.
        """
        super().__init__(**offline)
        self.reward, self.beta = configured(FollowedReward, reward), beta
        self.directions, self.samples, self.max_new_tokens = directions, samples, max_new_tokens
        require_at_least(self, "model", beta=1e-3, directions=1, samples=2, max_new_tokens=1)
        if self.backbone_config.lora_rank:
            raise InputError("model.directions sets this policy's LoRA rank; leave backbone.lora_rank at 0")

    def check(self, feedback: Feedback) -> None:
        super().check(feedback)
        if self.reward.run is None:
            raise InputError("a personal policy needs --model.reward.run, the folder of a reward run")
        require_text_reward(about := read_manifest(self.reward.run), self.reward.run)
        if len(about["members"]) < 2:
            raise InputError(
                f"{self.reward.run} has one reward for everyone; follow it with conf/policy/ppo.yaml"
            )
        if feedback.kind != "prompts" and np.bincount(feedback.item_prompt).max() < 2:
            raise InputError(
                f"{feedback.source}: no prompt has two responses to choose between; give the prompts alone, "
                "and the policy learns from its reference's samples"
            )

    def load_policy(self, checkpoint: dict[str, Any] | None) -> SteerablePolicy:
        self.sources["the reward run's files"] = run_digest(self.reward.run or "")
        self.add_reward_model(self.reward.run or "")
        return SteerablePolicy(replace(self.source_config(), lora_rank=_BLOCK_RANK * (1 + self.directions)))

    def make_bank(self, feedback: Feedback) -> Candidates:
        return Candidates(
            self.policy,
            feedback,
            self.reward_models[0],
            self.samples,
            self.max_new_tokens,
            self.reward.pessimism,
        )

    def build(self, feedback: Feedback) -> None:
        self.policy.from_reference = feedback.kind == "prompts"
        texts, prompt = self.rows.bank.some(feedback.part(TRAIN))
        self._follow(
            Steering.of(self.reward_models[0], texts, prompt, self.directions, self.reward.pessimism)
        )

    def record_metrics(self, records: Feedback) -> dict[str, Tensor]:
        """A row of a table of prompts stands for as many draws as the prompt has samples."""
        bank, epoch = self.rows.bank, self.current_epoch + 1 if self.trainer.training else 0
        keys = list(zip(records.split.tolist(), records.prompt.tolist(), strict=True))
        rows, draws = (records.rows[:, 0], 1) if records.rows.size else (records.prompt, self.samples)
        randoms = [np.random.default_rng([run_seed(), epoch, row]) for row in rows]
        choices = list(map(bank.with_others, keys, randoms))
        offered = list(dict.fromkeys(key for own in choices for key in own))
        offers = dict(zip(offered, bank.of(offered, epoch), strict=True))
        lessons = [
            self._lesson([offers[key] for key in own], gates, random)
            for own, random in zip(choices, randoms, strict=True)
            for gates in _drawn_gates(self.policy.steering, random, draws)
        ]
        return {"loss": self._losses(lessons).view(len(records), -1).mean(1)}

    def _lesson(
        self, offers: list[tuple[list[Tokens], Tensor]], gates: Tensor, random: np.random.Generator
    ) -> _Lesson:
        rewards = [(basis @ gates).numpy() for _, basis in offers]
        noisy = [own / self.beta + random.gumbel(size=len(own)) for own in rewards]
        prompt = int(np.argmax([own.max() for own in noisy]))
        tokens, own, drawn = offers[prompt][0], rewards[prompt], int(noisy[prompt].argmax())
        if len(tokens) < _MANY_RESPONSES or self.policy.from_reference:
            return _Lesson(gates, [tokens[drawn]], 0.0)
        rival = (drawn + int(random.integers(1, len(tokens)))) % len(tokens)
        return _Lesson(gates, [tokens[drawn], tokens[rival]], float(own[drawn] - own[rival]))

    def _losses(self, lessons: list[_Lesson]) -> Tensor:
        """Against a rival, the implicit reward's margin is fitted to the reward's, in nats: [lessons]."""
        sizes = torch.tensor([len(own.items) for own in lessons])
        gates = torch.stack([own.gates for own in lessons]).repeat_interleave(sizes, 0)
        found = self.policy.log_likelihoods([item for own in lessons for item in own.items], gates)
        drawn, rival = found[sizes.cumsum(0) - sizes], found[sizes.cumsum(0) - 1]
        chances = found.new_tensor([own.margin for own in lessons]).sigmoid()
        ordering = binary_cross_entropy_with_logits(self.beta * (drawn - rival), chances, reduction="none")
        return ordering * (sizes > 1).to(found) / self.beta - drawn

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["steering"] = (vars(self.policy.steering), self.policy.from_reference)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        tensors, self.policy.from_reference = checkpoint["steering"]
        self._follow(Steering(**{name: own.cpu() for name, own in tensors.items()}))

    def _follow(self, steering: Steering) -> None:
        self.policy.beta = self.beta
        self.policy.follow(self.reward_models[0], steering, Path(self.reward.run or "").resolve())


def _drawn_gates(steering: Steering, random: np.random.Generator, count: int) -> Tensor:
    """Known members and mixes of two with a little noise, and strangers: [count, 1 + directions]."""
    known, other = random.integers(len(steering.shares), size=(2, count))
    kind = random.random(count)
    strange, mixed = kind < _STRANGERS, kind > 1 - _MIXES
    noise = random.normal(size=(count, len(steering.spread))) * np.where(strange, 1, _JITTER)[:, None]
    moves = torch.nn.functional.pad(torch.from_numpy(noise).float() * steering.spread, (1, 0))
    share = torch.from_numpy(mixed * random.random(count)).float()[:, None]
    return (
        steering.gates[np.where(strange, -1, known).tolist()].lerp(steering.gates[other.tolist()], share)
        + moves
    )

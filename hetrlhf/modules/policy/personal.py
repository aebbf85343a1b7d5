"""One policy for everyone, steered by each member's weights: all the optima of Alg 1 at once."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetrlhf.data.datamodule import run_seed
from hetrlhf.errors import InputError
from hetrlhf.feedback.records import TRAIN, Feedback
from hetrlhf.models.policy.steerable import SteerablePolicy
from hetrlhf.models.policy.steering import Steering
from hetrlhf.modules.policy.candidates import Candidates
from hetrlhf.modules.policy.offline import OfflinePolicy
from hetrlhf.runs.manifest import read_manifest, require_text_reward, run_digest
from hetrlhf.training.hyperparameters import configured, require_at_least

_BLOCK_RANK = 4
_JITTER = 0.3  # of a known member, in the population's standard deviations
_STRANGERS = 0.25  # the share of draws from the population's prior, so that newcomers are covered


@dataclass
class FollowedReward:
    """
    Args:
        run: a reward run's folder, with several members.
    """

    run: str | None = None


class PersonalPolicy(OfflinePolicy):
    """For each row it draws a member, and then a response in proportion to exp(their reward / beta).

    It raises that response's likelihood under that member's gates, so its mass stays on real responses.
    """

    kinds = ("prompts", "demonstrations", "comparisons")
    responses_only = True
    policy: SteerablePolicy

    def __init__(
        self,
        reward: FollowedReward | None = None,
        beta: float = 0.5,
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
        return Candidates(self.policy, feedback, self.reward_models[0], self.samples, self.max_new_tokens)

    def build(self, feedback: Feedback) -> None:
        self.policy.from_reference = feedback.kind == "prompts"
        texts, prompt = self.rows.bank.some(feedback.part(TRAIN))
        self._follow(Steering.of(self.reward_models[0], texts, prompt, self.directions))

    def record_metrics(self, records: Feedback) -> dict[str, Tensor]:
        """A row of a table of prompts stands for as many draws as the prompt has samples."""
        steering, bank, items, gates = self.policy.steering, self.rows.bank, [], []
        epoch = self.current_epoch + 1 if self.trainer.training else 0
        rows = records.rows[:, 0] if records.rows.size else records.prompt
        for row, (tokens, basis) in zip(rows, bank.of(records, epoch), strict=True):
            random = np.random.default_rng([run_seed(), epoch, row])
            own = _drawn_gates(steering, random, 1 if records.rows.size else self.samples)
            noise = torch.from_numpy(random.gumbel(size=(len(own), len(basis))))
            items += [tokens[at] for at in (own @ basis.T / self.beta + noise).argmax(1).tolist()]
            gates.append(own)
        return {"loss": -self.policy.log_likelihoods(items, torch.cat(gates)).view(len(records), -1).mean(1)}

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
    """Known members with a little noise, and strangers from the prior: [count, 1 + directions]."""
    known = random.integers(len(steering.shares), size=count)
    strange = random.random(count) < _STRANGERS
    noise = random.normal(size=(count, len(steering.spread))) * np.where(strange, 1, _JITTER)[:, None]
    moves = torch.nn.functional.pad(torch.from_numpy(noise).float() * steering.spread, (1, 0))
    return steering.gates[np.where(strange, -1, known).tolist()] + moves

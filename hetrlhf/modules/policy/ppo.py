"""PPO on a reward run: for one member (Alg 1, 5, 6), for each cluster (Alg 2), or for all (Alg 4)."""

import logging
import math
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hetrlhf.data.datamodule import run_seed
from hetrlhf.data.loader import Batch, Batching
from hetrlhf.errors import InputError
from hetrlhf.feedback.records import TRAIN, Feedback
from hetrlhf.functional import ppo
from hetrlhf.models.members import EVERYONE
from hetrlhf.models.policy import Policy
from hetrlhf.models.policy.outcomes import sample_metrics
from hetrlhf.models.policy.sampling import Samples
from hetrlhf.modules.optimizer import adamw
from hetrlhf.modules.policy.base import PolicyModule
from hetrlhf.modules.policy.experience import Critic, Experience, Minibatch, minibatch_losses
from hetrlhf.modules.policy.ppo_config import KLConfig, RewardConfig, RolloutConfig, UpdateConfig
from hetrlhf.modules.policy.rollouts import Episodes
from hetrlhf.runs.manifest import run_digest
from hetrlhf.runtime.tokens import count
from hetrlhf.training.board import log_means, log_texts, of_policy, reward_metrics
from hetrlhf.training.hyperparameters import configured

logger = logging.getLogger(__name__)


class PPO(PolicyModule):
    """A step is one update. Each batch of prompts is sampled once, and then fills several steps."""

    kinds = ("prompts", "demonstrations", "comparisons")
    responses_only = True
    monitor = ("validation/objective", "max")

    def __init__(
        self,
        reward: RewardConfig | None = None,
        rollout: RolloutConfig | None = None,
        update: UpdateConfig | None = None,
        kl: KLConfig | None = None,
        **common: Any,
    ) -> None:
        """
        Args:
            reward: the reward run, and whose reward to follow.
            rollout: how responses are sampled.
            update: how they are learned from.
            kl: the penalty on leaving the reference.
        """
        super().__init__(**common)
        self.reward, self.rollout = configured(RewardConfig, reward), configured(RolloutConfig, rollout)
        self.update, self.kl = configured(UpdateConfig, update), configured(KLConfig, kl)
        self._minibatches: list[list[Minibatch]] = []

    @property
    def new_tokens(self) -> int:
        return self.rollout.max_new_tokens

    @property
    def batching(self) -> Batching:
        return Batching(self.rows.feedback, repeats=self.update.epochs * self.update.minibatches)

    def usable(self, feedback: Feedback) -> Feedback:
        """A record for each prompt of each split."""
        first = np.unique(np.column_stack([feedback.split, feedback.prompt]), axis=0, return_index=True)[1]
        kept = feedback.select(np.sort(first))
        note = f"PPO uses only the prompts: {len(kept):,} distinct ones in {len(feedback):,} records."
        return kept if feedback.kind == "prompts" and len(kept) == len(feedback) else kept.noting(note)

    def load_models(self, checkpoint: dict[str, Any] | None) -> None:
        followed, model = self.reward.followed_members(), self.add_reward_model(self.reward.run or "")
        self.sources["the reward run's files"] = run_digest(self.reward.run or "")
        rule = self.reward.rule or float(self.reward.alpha or 0)
        self.objectives = [model.objective(member, rule, self.reward.pessimism) for member in followed]
        names = [EVERYONE if member is None else model.members[member] for member in followed]
        served = {
            name: followed.index(member) for name, member in model.annotators.items() if member in followed
        }
        self.policy = Policy(self.source_config(), names, served, self.rollout.temperature)
        self.critics = nn.ModuleList(Critic(self.policy.width) for _ in names)
        self.betas = [self.kl.beta] * len(names)
        self.kl_target = self.kl.target
        if self.kl_target and model.head.judged and self.reward.pessimism != 0:
            # So much is enough to settle on any one of them, and more can only buy texts that nobody judged.
            supported = math.log(judged := int(model.head.judged.responses))
            if supported < self.kl_target:
                self.kl_target = supported
                self.notes = [f"Steered the KL to {supported:.1f} nats, as {judged:,} responses were judged."]

    def make_bank(self, feedback: Feedback) -> Episodes:
        return Episodes(self.policy, self.reward_models[0], self.objectives, self.reward, self.rollout)

    def screen(self, feedback: Feedback, bank: Any) -> tuple[Feedback, dict[str, int]]:
        prompts = [feedback.prompts[prompt] for prompt in feedback.part(TRAIN).prompt]
        openings = self.policy.text.openings(prompts, self.rollout.max_new_tokens)
        if truncated := sum(opening.truncated for opening in openings):
            logger.info(f"{truncated:,} training prompts are cut to leave room for a response.")
        tokens = sum(count(opening.prompt) for opening in openings)
        return feedback, {
            "train_records": len(prompts),
            "train_tokens": tokens,
            "truncated": truncated,
            "dropped": 0,
        }

    def configure_optimizers(self) -> Any:
        return adamw(self.optimizer_config, self.policy, self.critics)

    def on_train_start(self) -> None:
        self.policy.trunks = {}

    def on_train_batch_start(self, batch: Batch, batch_index: int) -> None:
        rollout, repeat = divmod(batch_index, self.batching.repeats)
        if repeat == 0:
            self.policy.trunks = {}
            self._minibatches = [self._collect(batch, member, rollout) for member in range(len(self.betas))]

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        losses = [
            loss
            for member, (critic, own) in enumerate(zip(self.critics, self._minibatches, strict=True))
            for loss in minibatch_losses(
                self.trainer, self.policy, member, critic, own, batch_index, self.update
            )
        ]
        last, total = self.backward_in_parts(losses)
        self.log_loss(total, 1)
        return last

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        self.tally.add({}, len(batch.records), counts=batch.weight > 0)
        held, self.policy.trunks = self.policy.trunks, {}
        for member in range(len(self.betas)):
            with torch.autocast(self.device.type, enabled=False):
                *_, metrics, _ = self._play(batch, member, [run_seed(), 1])
            self.tally.add(of_policy(self.policy.members, member, metrics))  # every rank has all the samples
            self.tally.add({"objective": self._net_score(metrics)})
        self.policy.trunks = held

    test_step = validation_step

    def on_train_end(self) -> None:
        super().on_train_end()
        self.policy.trunks = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        minibatches = [[each.state_dict() for each in own] for own in self._minibatches]
        episodes = self.training_rows and self.training_rows.bank
        anchors = (episodes.anchors, dict(episodes.anchor_counts)) if episodes else ({}, {})
        checkpoint["ppo"] = {"betas": self.betas, "minibatches": minibatches, "anchors_and_counts": anchors}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        state = checkpoint["ppo"]
        self.betas = list(state["betas"])
        self._minibatches = [list(map(Minibatch.from_state_dict, own)) for own in state["minibatches"]]
        if self.training_rows:
            anchors, counts = state.get("anchors_and_counts", ({}, {}))  # format 1's are drawn anew
            self.training_rows.bank.anchors = {prompt: anchor.cpu() for prompt, anchor in anchors.items()}
            self.training_rows.bank.anchor_counts = Counter(counts)

    def _play(
        self, batch: Batch, member: int, seed: list[int]
    ) -> tuple[Samples, Experience, dict[str, Tensor], Tensor]:
        """Sample and score. The metrics are [prompts, samples], and the members' rewards [..., members]."""
        samples, measured = self.rows.bank.draw(self.trainer, batch, member, seed)
        scores = self.rows.bank.scores(samples, measured, member)
        if not scores.isfinite().all():
            raise InputError(
                f"a reward is not finite at step {self.global_step}; check the reward run and the rule"
            )
        experience = Experience(
            self.trainer, self.policy, member, self.critics[member], samples.items, self.update
        )
        metrics = sample_metrics(samples, experience.log_ratios.sum(1)) | {"score": scores}
        return samples, experience, metrics, self.objectives[member].member_rewards(measured)

    def _net_score(self, metrics: dict[str, Tensor]) -> Tensor:
        """Less the KL's cost at a fixed beta; or else less each nat over the target, since beta moves: []."""
        score, kl = metrics["score"].mean(), metrics["kl"].mean()
        return score - (self.kl.beta * kl if self.kl_target is None else (kl - self.kl_target).relu())

    def _collect(self, batch: Batch, member: int, rollout: int) -> list[Minibatch]:
        samples, experience, measured, rewards = self._play(
            batch, member, [run_seed(), 2, self.current_epoch, rollout]
        )
        metrics = {name: float(values.mean()) for name, values in measured.items()} | {
            "beta": self.betas[member]
        }
        metrics |= reward_metrics(self.reward_models[0], rewards.mean((0, 1)))
        log_means(self, "rollout", of_policy(self.policy.members, member, metrics))
        log_texts(self, f"rollout/{self.policy.members[member]}", samples.prompts, samples.texts)
        minibatches = experience.minibatches(
            ppo.against_other_samples(measured["score"]).flatten(), self.betas[member]
        )
        if self.kl_target is not None:
            rate = min(len(samples.items) / self.kl.horizon, 1)
            self.betas[member] = ppo.adapted_beta(self.betas[member], metrics["kl"], self.kl_target, rate)
        return minibatches

"""Policies trained on given responses, and the samples that show how that is going."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetrlhf.data.datamodule import run_seed
from hetrlhf.data.loader import Batch
from hetrlhf.feedback.records import TRAIN, VALIDATION, Feedback
from hetrlhf.models.policy import Policy
from hetrlhf.models.policy.outcomes import log_ratios, sample_metrics
from hetrlhf.models.policy.sampling import sample
from hetrlhf.modules.policy.base import PolicyModule
from hetrlhf.runs.manifest import read_manifest
from hetrlhf.training.bank import TokenBank
from hetrlhf.training.board import log_means, log_texts, of_policy, reward_metrics
from hetrlhf.training.hyperparameters import configured, require_at_least
from hetrlhf.training.parts import parts_of_step

_PREVIEWED_PEOPLE = 2


@dataclass
class PreviewConfig:
    """Samples drawn after each epoch, for TensorBoard.

    Args:
        prompts: how many, from the validation rows if there are any; 0 draws none.
        max_new_tokens: the longest response.
        reward: a reward run, to show each of its members' reward as well.
    """

    prompts: int = 4
    max_new_tokens: int = 48
    reward: str | None = None

    def __post_init__(self) -> None:
        require_at_least(self, "model.preview", prompts=0, max_new_tokens=1)


class OfflinePolicy(PolicyModule):
    """A subclass gives `record_metrics`, among them the loss."""

    monitor = ("validation/loss", "min")

    def __init__(self, preview: PreviewConfig | None = None, **common: Any) -> None:
        """
        Args:
            preview: the samples shown in TensorBoard.
        """
        super().__init__(**common)
        self.preview = configured(PreviewConfig, preview)

    def record_metrics(self, records: Feedback) -> dict[str, Tensor]:
        """The `loss` and any other metrics, each [records]."""
        raise NotImplementedError

    def targets(self, batch: Batch) -> Feedback:
        """The batch's records as the loss wants them."""
        return batch.feedback

    def load_policy(self, checkpoint: dict[str, Any] | None) -> Policy:
        return Policy(self.source_config())

    def make_bank(self, feedback: Feedback) -> TokenBank:
        return TokenBank(self.policy, feedback)

    @property
    def new_tokens(self) -> int:
        return min(self.preview.max_new_tokens, self.policy.config.max_length // 2)

    def check(self, feedback: Feedback) -> None:
        super().check(feedback)
        if self.preview.reward:
            read_manifest(self.preview.reward)

    def load_models(self, checkpoint: dict[str, Any] | None) -> None:
        self.policy = self.load_policy(checkpoint)
        if self.preview.reward:
            self.add_reward_model(self.preview.reward)

    def part_losses(self, records: Feedback) -> list[Callable[[], Tensor]]:
        """Summed losses, each [] and of about one pass, that together cover the records."""
        return [partial(self._summed_loss, part) for part in parts_of_step(records, self.rows.bank)]

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        last, total = self.backward_in_parts(self.part_losses(self.targets(batch)), batch.weight)
        self.log_loss(total, batch.weight * len(batch.records))
        return last

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        with torch.autocast(self.device.type, enabled=False):
            metrics = self.record_metrics(self.targets(batch))
        self.tally.add(metrics, len(batch.records), counts=batch.weight > 0)

    test_step = validation_step

    def on_train_epoch_end(self) -> None:
        if self.preview.prompts and self.loggers:
            self._show_samples()
        super().on_train_epoch_end()

    def _show_samples(self) -> None:
        policy, feedback = self.policy, self.rows.feedback
        shown = np.unique(feedback.part(VALIDATION if (feedback.split == VALIDATION).any() else TRAIN).prompt)
        prompts = [feedback.prompts[index] for index in shown[: self.preview.prompts]]
        seeds = [[run_seed(), at] for at in range(len(prompts))]
        for member in range(len(policy.members))[: _PREVIEWED_PEOPLE if policy.mixes_members else None]:
            samples = sample(policy, prompts, 1, self.new_tokens, seeds, member)
            measured = sample_metrics(samples, log_ratios(policy, samples.items, member))
            metrics = {name: float(values.mean()) for name, values in measured.items()}
            for model in self.reward_models[-1:] if self.preview.reward else ():
                rewards = model.head.anchored_rewards(model.represent_samples(prompts, samples.texts))
                metrics |= reward_metrics(model, rewards.mean(0))
            log_means(self, "samples", of_policy(policy.members, member, metrics))
            log_texts(self, f"samples/{policy.members[member]}", prompts, samples.texts)

    def _summed_loss(self, records: Feedback) -> Tensor:
        return self.record_metrics(records)["loss"].sum()

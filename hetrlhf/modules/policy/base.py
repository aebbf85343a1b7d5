"""What every policy LightningModule does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import prompt_keys
from hetrlhf.feedback.records import TRAIN, Feedback
from hetrlhf.models.policy import Policy
from hetrlhf.modules.base import FeedbackModule
from hetrlhf.modules.optimizer import adamw
from hetrlhf.training.board import Tally, log_means


class PolicyModule(FeedbackModule):
    """Trains `policy`. Validation steps add to `tally`, whose means are reported."""

    policy: Policy
    tally: Tally

    @property
    def backbone(self) -> Policy:
        return self.policy

    @property
    def finished_model(self) -> Policy:
        self.policy.trained = np.unique(prompt_keys(self.data.feedback.part(TRAIN)))
        return self.policy

    def check(self, feedback: Feedback) -> None:
        super().check(feedback)
        if self.backbone_config.frozen == 1:
            raise InputError("a policy has no head to train, so model.backbone.frozen must be under 1")

    def configure_optimizers(self) -> Any:
        return adamw(self.optimizer_config, self.policy, None)

    def backward_in_parts(
        self, losses: Sequence[Callable[[], Tensor]], weight: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        last, total = super().backward_in_parts(losses, weight)
        if len(self.policy.members) > 1:
            # DDP waits for a gradient of every weight, and the last part may not have used every adapter.
            last = last + 0 * torch.stack([p.sum() for p in self.parameters() if p.requires_grad]).sum()
        return last, total

    def on_validation_epoch_start(self) -> None:
        self.tally = Tally()

    on_test_epoch_start = on_validation_epoch_start

    def report(self, split: str) -> None:
        metrics = self.tally.means(self.trainer)
        if not self.trainer.sanity_checking:
            self.results[split] = metrics
            log_means(self, split, metrics)

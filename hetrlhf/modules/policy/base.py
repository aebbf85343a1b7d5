"""What every policy LightningModule does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetrlhf.data.datamodule import run_seed
from hetrlhf.data.loader import Batch
from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import prompt_keys
from hetrlhf.feedback.records import TRAIN, Feedback, group_indices
from hetrlhf.models.config import NO_BACKBONE
from hetrlhf.models.members import default_member
from hetrlhf.models.policy import Policy
from hetrlhf.models.policy.sampling import sample
from hetrlhf.modules.base import FeedbackModule
from hetrlhf.modules.optimizer import adamw
from hetrlhf.training.board import Tally


class PolicyModule(FeedbackModule):
    """Trains `policy`. Validation steps add to `tally`, whose means are reported."""

    policy: Policy
    tally: Tally

    @property
    def backbone(self) -> Policy:
        return self.policy

    @property
    def new_tokens(self) -> int:
        """The longest response that `predict_step` gives."""
        raise NotImplementedError

    def finish_fit(self) -> Policy:
        if self.training_rows:
            self.policy.trained = np.unique(prompt_keys(self.training_rows.feedback.part(TRAIN)))
        return self.policy

    def check(self, feedback: Feedback) -> None:
        super().check(feedback)
        if feedback.features or self.backbone_config.name == NO_BACKBONE:
            raise InputError("a policy reads text alone: it needs a backbone, and takes no data.features")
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
        self.tally = Tally(self.device)

    on_test_epoch_start = on_validation_epoch_start

    def computed(self) -> dict[str, Any]:
        return self.tally.means()

    def members_of(self, records: Feedback) -> np.ndarray:
        """The policy of each record's annotator, or a stranger's: [records]."""
        known = self.policy.annotators
        return records.annotator_in(known, default_member(self.policy.members, known))

    def predict_step(self, batch: Batch, batch_index: int) -> list[str]:
        """A response to each row's prompt, from its annotator's policy."""
        rows, members = batch.feedback, self.members_of(batch.feedback)
        texts = np.empty(len(rows), object)
        for own in group_indices(members):
            prompts = [rows.prompts[at] for at in rows.prompt[own]]
            seeds = [[run_seed(), at] for at in batch.records[own]]
            member = int(members[own[0]])
            texts[own] = sample(self.policy, prompts, 1, self.new_tokens, seeds, member).texts
        return list(texts) if batch.weight else []

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["policy"] = {"members": self.policy.members, "annotators": self.policy.annotators}

"""Supervised fine-tuning: the likelihood of responses, given their prompts."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from hetrlhf.data.datamodule import leave_out
from hetrlhf.errors import InputError
from hetrlhf.feedback.records import TRAIN, Feedback
from hetrlhf.modules.policy.offline import OfflinePolicy


class SFT(OfflinePolicy):
    """Learns to write demonstrations, or the responses that were liked or chosen. Prompts carry no loss."""

    kinds = ("demonstrations", "comparisons")
    responses_only = True

    def check(self, feedback: Feedback) -> None:
        super().check(feedback)
        if feedback.unread:
            raise InputError(
                f"{feedback.source}: SFT would learn every response, whatever its '{feedback.unread[0]}'; "
                "keep the rows to learn from, and drop that column"
            )

    def usable(self, feedback: Feedback) -> Feedback:
        if feedback.liked is not None:
            reason = f"SFT learns a response only if {feedback.liked_if}"
            return leave_out(feedback, ~feedback.liked, reason).compact()
        if feedback.kind != "comparisons":
            return feedback
        return _chosen(
            leave_out(feedback, feedback.values[:, 0] == 0.5, "they are ties, so no response was chosen")
        )

    def build(self, feedback: Feedback) -> None:
        tokens = self.rows.bank.tokens
        self._mean_length = float(
            np.mean([tokens[item].own().sum() for item in feedback.part(TRAIN).items[:, 0]])
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["mean_length"] = self._mean_length

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if not self.training_rows:
            self._mean_length = checkpoint["mean_length"]

    def record_metrics(self, records: Feedback) -> dict[str, Tensor]:
        """The divisor is the training responses' mean length, so every token weighs the same in any step."""
        log_probabilities = self.policy([self.rows.bank.tokens[item] for item in records.items[:, 0]])
        return {"loss": -log_probabilities.sum((1, 2)) / self._mean_length}


def _chosen(comparisons: Feedback) -> Feedback:
    side = (comparisons.values < 0.5).astype(int)
    items, rows = (np.take_along_axis(column, side, 1) for column in (comparisons.items, comparisons.rows))
    demonstrations = replace(
        comparisons, kind="demonstrations", items=items, rows=rows, values=comparisons.values[:, :0]
    )
    return demonstrations.compact().noting("SFT learns the chosen responses.")

"""Supervised fine-tuning: the likelihood of responses, given their prompts."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from hetrlhf.data.datamodule import FeedbackDataModule
from hetrlhf.errors import InputError
from hetrlhf.feedback.records import TRAIN, Feedback
from hetrlhf.modules.policy.offline import OfflinePolicy
from hetrlhf.runtime.tokens import count


class SFT(OfflinePolicy):
    """Learns to write demonstrations, or the chosen side of comparisons. Prompts carry no loss."""

    kinds = ("demonstrations", "comparisons")
    responses_only = True

    def check(self, feedback: Feedback) -> None:
        super().check(feedback)
        if feedback.unread:
            raise InputError(
                f"{feedback.source}: SFT would learn every response, whatever its '{feedback.unread[0]}'; "
                "keep the rows to learn from, and drop that column"
            )

    def build(self, data: FeedbackDataModule) -> None:
        feedback = data.feedback
        if feedback.kind == "comparisons":
            data.leave_out(feedback.values[:, 0] == 0.5, "they are ties, so no response was chosen")
            data.feedback = _chosen(data.feedback)
        super().build(data)
        self._lengths = np.array([count(item.response) for item in self.bank.tokens])
        self._mean_length = self._lengths[data.feedback.part(TRAIN).items[:, 0]].mean()

    def record_metrics(self, records: Feedback) -> dict[str, Tensor]:
        """The divisor is the training responses' mean length, so every token weighs the same in any step."""
        log_probabilities = self.policy([self.bank.tokens[item] for item in records.items[:, 0]])
        return {"loss": -log_probabilities.sum((1, 2)) / self._mean_length}


def _chosen(comparisons: Feedback) -> Feedback:
    side = (comparisons.values < 0.5).astype(int)
    items, rows = (np.take_along_axis(column, side, 1) for column in (comparisons.items, comparisons.rows))
    demonstrations = replace(
        comparisons, kind="demonstrations", items=items, rows=rows, values=comparisons.values[:, :0]
    )
    return demonstrations.compact().noting("SFT learns the chosen responses.")

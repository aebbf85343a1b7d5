"""POP-DPO (Alg 7): DPO towards the annotators' pooled opinion."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from hetrlhf.data.datamodule import run_seed
from hetrlhf.data.loader import Batch
from hetrlhf.feedback.pooled import pooled_opinions
from hetrlhf.feedback.records import PADDING, Feedback
from hetrlhf.functional.numerics import Alpha, checked_alpha
from hetrlhf.modules.policy.dpo import DPO
from hetrlhf.training.hyperparameters import require_at_least


class POPDPO(DPO):
    """Among a prompt's responses, the policy tends to reference x pool ** (1 / beta)."""

    kinds = ("opinions", "comparisons")

    def __init__(
        self,
        alpha: Alpha = 0.0,
        loss: Literal["expected", "sampled"] = "expected",
        smoothing: float = 0.25,
        **dpo: Any,
    ) -> None:
        """
        Args:
            alpha: how opinions are pooled (Eq 4.3): -inf by their minimum, 0 geometrically, 1 by their mean.
            loss: sampled is the paper's, which draws a winner from the pool; expected has no such noise.
            smoothing: an annotator's votes on a pair become an opinion with this many more for each side.
        """
        super().__init__(**dpo)
        self.alpha, self.sampled, self.smoothing = checked_alpha(alpha), loss == "sampled", smoothing
        require_at_least(self, "model", smoothing=0)

    def usable(self, feedback: Feedback) -> Feedback:
        return pooled_opinions(feedback, self.alpha, self.smoothing)

    def targets(self, batch: Batch) -> Feedback:
        if not (self.sampled and self.trainer.training):
            return batch.feedback
        seeds = ([run_seed(), self.current_epoch, at] for at in batch.records)
        draws = [np.random.default_rng(seed).random(2) for seed in seeds]
        return sampled_comparisons(batch.feedback, np.array(draws))


def sampled_comparisons(pooled: Feedback, uniforms: np.ndarray) -> Feedback:
    """A winner from each pool against one of the other responses; `uniforms` is [records, 2]."""
    answers = (pooled.items != PADDING).sum(1)
    ends = np.nan_to_num(pooled.values).cumsum(1)
    winner = (ends <= uniforms[:, :1] * ends[:, -1:]).sum(1)
    loser = (winner + 1 + (uniforms[:, 1] * (answers - 1)).astype(int)) % answers
    items = np.take_along_axis(pooled.items, np.column_stack([winner, loser]), 1)
    return replace(pooled, kind="comparisons", items=items, values=np.ones((len(items), 1)))

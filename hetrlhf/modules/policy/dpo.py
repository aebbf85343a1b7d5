"""Direct preference optimisation (Rafailov et al. 2023)."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from hetrlhf.errors import InputError
from hetrlhf.feedback.records import Feedback, Kind
from hetrlhf.metrics.comparisons import correctness
from hetrlhf.models.likelihood import Likelihood
from hetrlhf.modules.policy.offline import OfflinePolicy
from hetrlhf.training.bank import ReferenceBank


class DPO(OfflinePolicy):
    """One policy for everyone: a reward's likelihood, with beta log(policy / reference) as the score."""

    kinds: ClassVar[tuple[Kind, ...]] = ("comparisons", "rankings")

    def __init__(self, beta: float = 0.1, **offline: Any) -> None:
        """
        Args:
            beta: how closely the policy is held to the reference.
        """
        super().__init__(**offline)
        if not beta > 0:
            raise InputError(f"model.beta must be positive, not {beta}")
        self.beta = beta

    def load_models(self, checkpoint: dict[str, Any] | None) -> None:
        super().load_models(checkpoint)
        self.policy.beta = self.beta

    def make_bank(self, feedback: Feedback) -> ReferenceBank:
        return ReferenceBank(self.policy, feedback)

    def record_metrics(self, records: Feedback, member: int = 0) -> dict[str, Tensor]:
        items = records.mentioned_items()
        return self.metrics_from(self.policy(self.rows.bank.tokens_of(records), member), items, records)

    def metrics_from(self, tokens: Tensor, items: np.ndarray, records: Feedback) -> dict[str, Tensor]:
        """`tokens` [items, tokens, 1] is a policy's output for the records' `items`."""
        scores = self.beta * (tokens.sum((1, 2)) - self.rows.bank.reference(items).to(tokens))
        scores = scores[torch.from_numpy(records.with_own_items()[1].items)]
        values = torch.from_numpy(records.values).to(scores)
        metrics = {"loss": Likelihood()(records.kind, scores, values)}
        if records.kind == "comparisons":
            metrics["accuracy"] = correctness((scores[:, 0] - scores[:, 1]).detach(), values[:, 0])
        return metrics

"""Direct preference optimisation (Rafailov et al. 2023)."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from hetrlhf.errors import InputError
from hetrlhf.feedback.records import PADDING, Feedback, Kind
from hetrlhf.functional.tilting import lost_mass
from hetrlhf.metrics.comparisons import correctness
from hetrlhf.models.likelihood import Likelihood
from hetrlhf.modules.policy.offline import OfflinePolicy
from hetrlhf.training.bank import ReferenceBank
from hetrlhf.training.hyperparameters import require_at_least


class DPO(OfflinePolicy):
    """One policy for everyone: a reward's likelihood, with beta log(policy / reference) as the score."""

    kinds: ClassVar[tuple[Kind, ...]] = ("comparisons", "rankings")

    def __init__(self, beta: float = 0.1, lost_mass_penalty: float = 0.05, **offline: Any) -> None:
        """
        Args:
            beta: how closely the policy is held to the reference.
            lost_mass_penalty: for each nat by which a record's responses, together, have become less likely.
                The plain loss, at 0, lets their probability leak to texts that nobody judged.
        """
        super().__init__(**offline)
        if not beta > 0:
            raise InputError(f"model.beta must be positive, not {beta}")
        self.beta, self.lost_mass_penalty = beta, lost_mass_penalty
        require_at_least(self, "model", lost_mass_penalty=0)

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
        place = torch.from_numpy(records.with_own_items()[1].items).to(tokens.device)
        own, reference = tokens.sum((1, 2))[place], self.rows.bank.reference(items).to(tokens)[place]
        scores, values = self.beta * (own - reference), torch.from_numpy(records.values).to(own)
        log_loss = Likelihood()(records.kind, scores, values)
        penalty = 0 if self.backbone_config.as_format_1 else self.lost_mass_penalty
        metrics = {
            "loss": log_loss + penalty * lost_mass(own, reference, place != PADDING),
            "log_loss": log_loss,
        }
        if records.kind == "comparisons":
            metrics["accuracy"] = correctness((scores[:, 0] - scores[:, 1]).detach(), values[:, 0])
        return metrics

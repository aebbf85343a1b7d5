"""Accuracy, log loss and calibration: overall, for each annotator, and for the worst served."""

import math
from typing import Any

import torch
from scipy import stats
from torch import Tensor
from torchmetrics import Metric

BINS = 10
WORST_SHARE = 0.1
FEWEST_RECORDS = 5


class ComparisonMetrics(Metric):
    """Sums only, so that ranks and batches of any size combine exactly. A tie is half right."""

    full_state_update = False
    by_annotator: Tensor  # [annotators + 1, 3]: records, correct, log loss; the last row is anonymous
    by_bin: Tensor  # [annotators + 1, BINS]: confidence less correctness
    by_prompt: Tensor  # [prompts, 2]: records, correct

    def __init__(self, annotators: list[str], prompts: int, **options: Any) -> None:
        super().__init__(**options)
        self.annotators = annotators
        rows = len(annotators) + 1
        for name, shape in {
            "by_annotator": (rows, 3),
            "by_bin": (rows, BINS),
            "by_prompt": (prompts, 2),
        }.items():
            self.add_state(name, torch.zeros(shape, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, probability: Tensor, win: Tensor, annotator: Tensor, prompt: Tensor) -> None:
        """All [records]: the predicted and the observed win of the first response, and two indices."""
        probability, win = probability.double(), win.double()
        correct = 0.5 + (probability - 0.5).sign() * (win - 0.5)
        loss = torch.nn.functional.binary_cross_entropy(
            probability.clamp(1e-7, 1 - 1e-7), win, reduction="none"
        )
        confidence = torch.maximum(probability, 1 - probability)
        level = ((confidence - 0.5) * 2 * BINS).long().clamp(max=BINS - 1)
        sums = torch.stack([torch.ones_like(loss), correct, loss], dim=-1)
        self.by_annotator.index_put_((annotator,), sums, accumulate=True)
        self.by_bin.index_put_((annotator, level), confidence - correct, accumulate=True)
        self.by_prompt.index_put_((prompt,), sums[:, :2], accumulate=True)

    def compute(self) -> dict[str, Any]:
        sums, gaps = self.by_annotator.cpu(), self.by_bin.cpu()
        each = {
            name: _summary(sums[row], gaps[row]) for row, name in enumerate(self.annotators) if sums[row, 0]
        }
        judged = [summary for summary in each.values() if summary["records"] >= FEWEST_RECORDS]
        worst = sorted(judged or each.values(), key=lambda summary: summary["accuracy"])
        worst = worst[: math.ceil(WORST_SHARE * len(worst))]
        return (
            _summary(sums.sum(0), gaps.sum(0))
            | {"accuracy_interval": accuracy_interval(sums[:, :2], self.by_prompt.cpu())}
            | {
                f"worst_{name}": sum(summary[name] for summary in worst) / len(worst)
                for name in ("accuracy", "log_loss", "calibration_error")
                if worst
            }
            | {"annotators": each}
        )


def accuracy_interval(*groupings: Tensor) -> list[float]:
    """A 95% Wilson interval, widened for records that err together.

    Each grouping is [groups, 2]: records and correct ones. The variance is the largest of the binomial
    one and the cluster-robust one of each grouping that has at least five groups.
    """
    records, correct = groupings[0].sum(0).tolist()
    accuracy = correct / records
    effective, quantile = records, stats.norm.ppf(0.975)
    for grouping in groupings:
        groups = int((grouping[:, 0] > 0).sum())
        if groups >= 5:
            residuals = grouping[:, 1] - accuracy * grouping[:, 0]
            variance = float(residuals.square().sum()) / records**2 * groups / (groups - 1)
            variance *= (stats.t.ppf(0.975, groups - 1) / quantile) ** 2
            effective = min(effective, accuracy * (1 - accuracy) / variance if variance else math.inf)
    pull = quantile**2 / effective
    half = math.sqrt(pull * accuracy * (1 - accuracy) + pull**2 / 4)
    return [float((accuracy + pull / 2 + side * half) / (1 + pull)) for side in (-1, 1)]


def _summary(sums: Tensor, gaps: Tensor) -> dict[str, Any]:
    records, correct, loss = sums.tolist()
    return {
        "records": int(records),
        "accuracy": correct / records,
        "log_loss": loss / records,
        "calibration_error": float(gaps.abs().sum()) / records,
    }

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
_MEANS = ("accuracy", "log_loss", "calibration_error")


class ComparisonMetrics(Metric):
    """Sums only, so that ranks and batches of any size combine exactly. A tie is half right.

    `itemised` adds each annotator's own metrics.
    """

    full_state_update = False
    by_annotator: Tensor  # [annotators + 1, 3]: records, correct, log loss; the last row is anonymous
    by_bin: Tensor  # [annotators + 1, BINS, 3]: records, confidence, correct
    by_prompt: Tensor  # [prompts, 2]: records, correct

    def __init__(self, annotators: list[str], prompts: int, itemised: bool = True, **options: Any) -> None:
        super().__init__(**options)
        self.annotators, self.itemised = annotators, itemised
        rows = len(annotators) + 1
        shapes = {"by_annotator": (rows, 3), "by_bin": (rows, BINS, 3), "by_prompt": (prompts, 2)}
        for name, shape in shapes.items():
            self.add_state(name, torch.zeros(shape, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, probability: Tensor, win: Tensor, annotator: Tensor, prompt: Tensor) -> None:
        """All [records]: the predicted and the observed win of the first response, and two indices."""
        probability, win = probability.double(), win.double()
        correct, loss = correctness(probability - 0.5, win), log_losses(probability, win)
        confidence = torch.maximum(probability, 1 - probability)
        level = ((confidence - 0.5) * 2 * BINS).long().clamp(max=BINS - 1)
        sums = torch.stack([torch.ones_like(loss), correct, loss], dim=-1)
        self.by_annotator.index_put_((annotator,), sums, accumulate=True)
        binned = torch.stack([sums[:, 0], confidence, correct], dim=-1)
        self.by_bin.index_put_((annotator, level), binned, accumulate=True)
        self.by_prompt.index_put_((prompt,), sums[:, :2], accumulate=True)

    def compute(self) -> dict[str, Any]:
        sums, gaps = self.by_annotator.cpu(), self.by_bin[..., 1:].diff()[..., 0].cpu()
        judged = sums[:-1, 0].nonzero()[:, 0]
        each = _metrics(sums[judged], gaps[judged])
        enough = each[:, 0] >= FEWEST_RECORDS
        ranked = each[enough] if enough.any() else each
        worst = ranked[ranked[:, 1].argsort(stable=True)[: math.ceil(WORST_SHARE * len(ranked))]]
        results = _named(_metrics(sums.sum(0), gaps.sum(0)).tolist())
        results["accuracy_interval"] = accuracy_interval(sums[:, :2], self.by_prompt.cpu())
        if len(worst):
            results |= zip((f"worst_{name}" for name in _MEANS), worst.mean(0)[1:].tolist(), strict=True)
        if self.itemised:
            names = (self.annotators[row] for row in judged.tolist())
            results["annotators"] = dict(zip(names, map(_named, each.tolist()), strict=True))
        return results

    def calibration(self) -> list[dict[str, float]]:
        """The bins of `calibration_error` that hold any comparison."""
        return [
            {"confidence": confidence / records, "accuracy": correct / records, "comparisons": int(records)}
            for records, confidence, correct in self.by_bin.sum(0).tolist()
            if records
        ]


def correctness(margin: Tensor, win: Tensor) -> Tensor:
    """1 where the margin has the winner's sign, 0 where it has the other, and a half in a tie: [...] each."""
    return (1 + margin.sign() * (win - 0.5).sign()) / 2


def log_losses(probability: Tensor, win: Tensor) -> Tensor:
    """[...] twice -> [...], in nats."""
    return torch.nn.functional.binary_cross_entropy(probability.clamp(1e-7, 1 - 1e-7), win, reduction="none")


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


def _metrics(sums: Tensor, gaps: Tensor) -> Tensor:
    """The records, and then `_MEANS`: [..., 3], [..., BINS] -> [..., 4]."""
    totals = torch.cat([sums[..., 1:], gaps.abs().sum(-1, keepdim=True)], -1)
    return torch.cat([sums[..., :1], totals / sums[..., :1]], -1)


def _named(metrics: list[float]) -> dict[str, Any]:
    return {"records": int(metrics[0]), **dict(zip(_MEANS, metrics[1:], strict=True))}

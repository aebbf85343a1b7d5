"""Error and correlation for each rated axis."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric


class RatingMetrics(Metric):
    full_state_update = False
    moments: Tensor  # [axes, 3, 3]: sums of products of (1, predicted, rated)
    records: Tensor

    def __init__(self, axes: list[str], **options: Any) -> None:
        super().__init__(**options)
        self.axes = axes
        self.add_state("moments", torch.zeros(len(axes), 3, 3, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("records", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, predicted: Tensor, ratings: Tensor) -> None:
        """Both [records, axes]; a NaN rating is skipped."""
        terms = torch.stack([torch.ones_like(ratings), predicted.to(ratings), ratings], dim=-1).double()
        terms = terms.where(~ratings.isnan()[..., None], 0)
        self.moments += torch.einsum("rai,raj->aij", terms, terms)
        self.records += len(ratings)

    def compute(self) -> dict[str, Any]:
        axes = {}
        for axis, sums in zip(self.axes, self.moments.cpu(), strict=True):
            if sums[0, 0]:
                means = sums / sums[0, 0]
                covariance = means[1:, 1:] - means[0, 1:].outer(means[0, 1:])
                error = (means[1, 1] - 2 * means[1, 2] + means[2, 2]).clamp(min=0)
                axes[axis] = {
                    "ratings": int(sums[0, 0]),
                    "rmse": float(error.sqrt()),
                    "r_squared": float(1 - error / covariance[1, 1]),
                    "correlation": float(covariance[0, 1] / covariance.diag().prod().sqrt()),
                }
        return {"records": int(self.records), "axes": axes}

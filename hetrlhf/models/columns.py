"""A table's own numbers and vectors, as features that any head can read."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hetrlhf.feedback.read import require_features
from hetrlhf.feedback.records import Feedback

COLUMN_VARIANCE = 1 / 16
"""Of each named feature in all, over the width of the features. Pooled states have from 0.1 to 1."""
_TAIL, _FENCE = 0.01, 3  # a number is held within 3 ranges of its middle 98%


def fences(values: np.ndarray) -> np.ndarray:
    """Limits [2] that keep one wild value, such as a failed judge's -999, from setting a scale."""
    middle = np.quantile(values, [_TAIL, 1 - _TAIL])
    return middle + (_FENCE * np.ptp(middle) or np.inf) * np.array([-1, 1])


@dataclass(frozen=True)
class Columns:
    """Centres and scales each named feature, so that its units do not decide how much it counts."""

    sizes: dict[str, int]
    table: Tensor  # [4, width]: the lowest value, the highest, the centre and the scale

    @classmethod
    def fit(cls, training: Feedback, beside: int) -> Self:
        """`beside` is the width of the other features."""
        items, parts = training.mentioned_items(), []
        sizes = {name: values.shape[1] for name, values in training.features.items()}
        for values in training.features.values():
            own, limits = values[items], np.array([-np.inf, np.inf])
            if own.shape[1] == 1:
                own = own.clip(*(limits := fences(own)))
            variance = own.var(axis=0, dtype=np.float64).sum()
            scale = (COLUMN_VARIANCE * (beside + sum(sizes.values())) / variance) ** 0.5 if variance else 0
            parts.append(np.stack(np.broadcast_arrays(*limits, own.mean(axis=0, dtype=np.float64), scale)))
        return cls(sizes, torch.from_numpy(np.hstack(parts)))

    def __call__(self, feedback: Feedback) -> Tensor:
        """[items, width] float32."""
        require_features(feedback, self.sizes)
        values = torch.from_numpy(np.hstack([feedback.features[name] for name in self.sizes]))
        low, high, centre, scale = self.table
        return torch.cat([((some.clamp(low, high) - centre) * scale).float() for some in values.split(4096)])

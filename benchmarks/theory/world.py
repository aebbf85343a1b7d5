"""Simulated annotators who meet the paper's assumptions: rewards linear in a low-rank representation."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hetrlhf.feedback.records import TRAIN, Feedback
from hetrlhf.models.head import POPULATION, Head, Representation
from hetrlhf.models.linear_head import LinearHead

WIDTH, RANK = 24, 3
MARGIN = 1.5  # the standard deviation of a comparison's true logit


def random_heads(members: int, rank: int = RANK, width: int = WIDTH) -> Tensor:
    """[members, width], spread evenly over the first `rank` features. No estimator knows which those are."""
    heads = MARGIN * torch.nn.functional.normalize(torch.randn(members, rank), dim=-1)
    return torch.nn.functional.pad(heads, (0, width - rank))


def rms_error(found: Tensor, truth: Tensor) -> float:
    """The root mean square error of a reward difference, for standard normal feature differences."""
    return float((found - truth).square().sum(-1).mean().sqrt())


def as_representation(features: Tensor) -> Representation:
    """Items whose basis under an unprojected `LinearHead` is `features` [items, width]."""
    nothing = torch.zeros(len(features))
    return Representation(features * features.shape[-1] ** 0.5, nothing, nothing.long())


def basis_map(head: Head, width: int = WIDTH) -> Tensor:
    """The matrix [width, k] from features to a linear head's basis."""
    return head.exact_basis(as_representation(torch.eye(width))).detach()


def member_heads(head: Head, width: int = WIDTH) -> Tensor:
    """[members, width]."""
    return head.weights()[:POPULATION].detach() @ basis_map(head, width).T


@dataclass(frozen=True)
class Labels:
    differences: Tensor  # [members, labels, width]
    wins: Tensor  # [members, labels]

    @classmethod
    def draw(cls, heads: Tensor, labels: int, scales: Tensor | float = 1.0) -> Self:
        differences = torch.randn(len(heads), labels, heads.shape[1]) * scales
        return cls(differences, (differences @ heads[..., None])[..., 0].sigmoid().bernoulli())

    def records(self) -> tuple[Representation, Feedback]:
        """Each difference as an item that is compared with one item of zero features."""
        members, labels, width = self.differences.shape
        count = members * labels
        items = np.column_stack([np.arange(count), np.full(count, count)])
        feedback = Feedback(
            kind="comparisons",
            prompts=[""],
            responses=[""] * (count + 1),
            item_prompt=np.zeros(count + 1, int),
            annotators=[f"simulated-{member}" for member in range(members)],
            prompt=np.zeros(count, int),
            annotator=np.arange(members).repeat(labels),
            items=items,
            values=self.wins.reshape(count, 1).double().numpy(),
            split=np.full(count, TRAIN),
            rows=items,
        )
        return as_representation(torch.cat([self.differences.flatten(0, 1), torch.zeros(1, width)])), feedback

    def fit(self, rank: int | None) -> LinearHead:
        """Alg 1 with a shared representation of this rank, or with None a head each on all the features."""
        representation, feedback = self.records()
        head = LinearHead(self.differences.shape[-1], len(self.wins), projection=rank, ridge=0.3)
        head.fit(representation, feedback, torch.from_numpy(feedback.annotator))
        return head

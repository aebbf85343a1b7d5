"""What training records say about each member's weights, with the basis frozen."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from hetrlhf.convex.confidence import calibrated_radius
from hetrlhf.convex.ellipsoid import Ellipsoid
from hetrlhf.convex.likelihood import HeadLoss, ScoreLoss, score_derivatives, weak_ridge
from hetrlhf.feedback.records import Feedback, group_indices
from hetrlhf.functional.likelihoods import comparison_loss
from hetrlhf.models.bayesian.pairs import Pairs
from hetrlhf.models.head import POPULATION, Representation

if TYPE_CHECKING:
    from hetrlhf.models.reward import RewardModel

_CHUNK = 4096
_STORED_FLOATS = 2**22


class Evidence:
    """Every record as a weighted observation of one member's reward difference.

    A rating is the difference between a text and the mean training text. Its noise is taken to be the
    axis's whole variance, since a wide head's residuals on its own training data would understate it.
    """

    def __init__(self, model: "RewardModel", representation: Representation, feedback: Feedback) -> None:
        self.link, self.rated = model.head.link, feedback.kind == "ratings"
        self.basis = torch.nn.functional.pad(model.anchored_basis(representation).detach(), (0, 0, 0, 1))
        members = len(model.members)
        if self.rated:
            ratings = torch.from_numpy(feedback.values[:, [feedback.axes.index(axis) for axis in model.members]])
            ratings = ratings - ratings.nanmean(0)
            record, self.member = (~ratings.isnan()).nonzero(as_tuple=True)
            item = torch.from_numpy(feedback.items)[record, 0]
            self.items = torch.stack([item, torch.full_like(item, len(representation))], -1)
            variance = ratings.square().nanmean(0)
            precision = 1 / variance.where(variance > 0, 1)
            self.target, self.weight = ratings[record, self.member], precision[self.member]
        else:
            pairs = Pairs.of(feedback)
            self.items, self.target, self.weight = pairs.items, pairs.win.double(), pairs.weight.double()
            self.member = model.member_lookup(feedback)[pairs.member] * (members > 1)
            precision = torch.ones(members).double()
        self.chunks = torch.arange(len(self.member)).split(_CHUNK)
        energy = sum(float(self.differences(chunk).square().sum()) for chunk in self.chunks)
        self.ridge = weak_ridge(energy / max(len(self.member), 1)) * precision

    def differences(self, records: Tensor) -> Tensor:
        """[records] -> [records, k]."""
        first, second = self.items[records].T
        return (self.basis[first] - self.basis[second]).double()

    def loss(self, records: Tensor | slice) -> ScoreLoss:
        target, weight = self.target[records], self.weight[records]
        if self.rated:
            return lambda scores: weight * (scores[:, 0] - target).square() / 2
        return lambda scores: weight * comparison_loss(scores[:, 0], target, self.link)

    def head_loss(self, member: int) -> HeadLoss:
        records = (self.member == member).nonzero()[:, 0]
        return HeadLoss(self.differences(records)[:, None], self.loss(records), float(self.ridge[member]))


@dataclass(frozen=True)
class Curvature:
    """Each member's loss to second order around its weights. It holds no text and no label.

    A wide basis keeps only each member's best-determined directions, which can only widen its set.
    """

    axes: Tensor  # [members, rank, k], orthonormal or zero
    values: Tensor  # [members, rank]
    ridge: Tensor  # [members]
    labels: Tensor  # [members]
    step: Tensor  # [members, k], the Newton step from the weights, which training stops short of

    @classmethod
    def of(cls, evidence: Evidence, weights: Tensor) -> Self:
        """`weights` is [members, k]."""
        members, width = weights.shape
        labels = evidence.member[evidence.member != POPULATION].bincount(minlength=members)
        rank = max(min(width, int(labels.max()), _STORED_FLOATS // weights.numel()), 1)
        axes, values, step = torch.zeros(members, rank, width), torch.zeros(members, rank), -weights.clone()
        margins = [(evidence.differences(at) * weights[evidence.member[at]]).sum(-1) for at in evidence.chunks]
        slope, bend = score_derivatives(evidence.loss(slice(None)), torch.cat(margins)[:, None])
        root = bend[..., 0].clamp(min=0).sqrt()
        for records in map(torch.from_numpy, group_indices(evidence.member.numpy())):
            if (member := int(evidence.member[records[0]])) == POPULATION:
                continue
            ridge = evidence.ridge[member]
            gradient, own_values, own_axes = _expand(evidence, records, slope, root)
            gradient += ridge * weights[member]
            along = own_axes @ gradient
            step[member] = ((along * own_values / (own_values + ridge)) @ own_axes - gradient) / ridge
            kept = min(rank, len(own_values))
            axes[member, :kept], values[member, :kept] = own_axes[:kept], own_values[:kept]
        return cls(axes, values, evidence.ridge, labels, step)

    def joined(self, later: Self) -> Self:
        """These members, followed by those of `later` that come after them."""
        rank, start = max(self.values.shape[1], later.values.shape[1]), len(self.labels)
        pad = torch.nn.functional.pad
        parts = [
            (
                pad(part.axes[since:], (0, 0, 0, rank - part.values.shape[1])),
                pad(part.values[since:], (0, rank - part.values.shape[1])),
                *(each[since:] for each in (part.ridge, part.labels, part.step)),
            )
            for part, since in ((self, 0), (later, start))
        ]
        return type(self)(*map(torch.cat, zip(*parts, strict=True)))

    def ellipsoid(self, member: int, centre: Tensor, level: float, bound: float | None = None) -> Ellipsoid:
        """Centred on the member's weights [k], and widened for their distance from the head of least loss."""
        unit = self.unit_ellipsoid(member, centre)
        offset = float(unit.distance(unit.centre + self.step[member]))
        radius = calibrated_radius(len(centre), level, int(self.labels[member]), offset)
        return Ellipsoid(unit.centre, unit.axes, unit.curvature, unit.ridge, radius, bound)

    def unit_ellipsoid(self, member: int, centre: Tensor) -> Ellipsoid:
        kept = self.values[member] > 0
        axes, values = self.axes[member, kept].double(), self.values[member, kept].double()
        return Ellipsoid(centre.detach().double(), axes, values, float(self.ridge[member]), 1.0)


def _expand(evidence: Evidence, records: Tensor, slope: Tensor, root: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Some records' gradient [k], and their Hessian's eigenvalues [r] and axes [r, k], largest first."""
    width = evidence.basis.shape[1]
    few = len(records) < width  # then the records x records matrix is the smaller one to decompose
    gradient, gram = torch.zeros(width).double(), torch.zeros(()).double()
    for chunk in records.split(max(_CHUNK, width)):
        rows = evidence.differences(chunk)
        gradient += slope[chunk, 0] @ rows
        rows *= root[chunk]
        gram = gram + (rows @ rows.T if few else rows.T @ rows)
    values, vectors = torch.linalg.eigh(gram)
    kept = values > 1e-9 * values[-1]
    values, vectors = values[kept].flip(0), vectors.T[kept].flip(0)
    return gradient, values, vectors @ rows / values.sqrt()[:, None] if few else vectors

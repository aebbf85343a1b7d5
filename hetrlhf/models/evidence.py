"""What training records say about each member's weights, with the basis frozen."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from hetrlhf.convex.ellipsoid import Ellipsoid
from hetrlhf.convex.likelihood import HeadLoss, ScoreLoss, score_derivatives, weak_ridge
from hetrlhf.feedback.records import PADDING, Feedback, group_indices
from hetrlhf.functional.likelihoods import comparison_loss
from hetrlhf.models.bayesian.pairs import Pairs
from hetrlhf.models.head import POPULATION, Representation

if TYPE_CHECKING:
    from hetrlhf.models.reward import RewardModel

_CHUNK = 4096
_STORED_FLOATS = 2**22
_BATCH_FLOATS = 2**19
_NEWTON_PASSES = 6
_SETTLED = 0.5  # standard errors: one more full step from here lands on the minimum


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
            ratings = torch.from_numpy(
                feedback.values[:, [feedback.axes.index(axis) for axis in model.members]]
            )
            ratings = ratings - ratings.nanmean(0)
            record, self.member = (~ratings.isnan()).nonzero(as_tuple=True)
            item = torch.from_numpy(feedback.items)[record, 0]
            self.items = torch.stack([item, torch.full_like(item, len(representation))], -1)
            variance = ratings.square().nanmean(0)
            precision = 1 / variance.where(variance > 0, 1)
            self.target, self.weight = ratings[record, self.member], precision[self.member]
        else:
            pairs = Pairs.of(feedback)
            member = model.member_lookup(feedback)[pairs.member] * (members > 1)
            pairs, self.member = pairs[member != POPULATION], member[member != POPULATION]
            self.items, self.target, self.weight = pairs.items, pairs.win.double(), pairs.weight.double()
            precision = torch.ones(members).double()
        self.chunks = torch.arange(len(self.member)).split(max(_BATCH_FLOATS // self.basis.shape[1], 1))
        energy = sum(float(self.differences(chunk).square().sum()) for chunk in self.chunks)
        self.ridge = weak_ridge(energy / max(len(self.member), 1)) * precision

    def differences(self, records: Tensor) -> Tensor:
        """[...] -> [..., k]."""
        first, second = self.items[records].unbind(-1)
        return (self.basis[first] - self.basis[second]).double()

    def loss(self, records: Tensor | slice) -> ScoreLoss:
        target, weight = self.target[records], self.weight[records]
        if self.rated:
            return lambda scores: weight * (scores[:, 0] - target).square() / 2
        return lambda scores: weight * comparison_loss(scores[:, 0], target, self.link)

    def margins(self, heads: Tensor) -> Tensor:
        """Each record's reward difference under its member's head: [members, k] -> [records, 1]."""
        return torch.cat(
            [(self.differences(at) * heads[self.member[at]]).sum(-1, True) for at in self.chunks]
        )

    def best_step_sizes(self, heads: Tensor, steps: Tensor, margins: Tensor) -> Tensor:
        """How far along its step each member's loss is least, given the heads' `margins`: [members]."""
        sizes, moves, loss = (
            torch.tensor([2, 1.5, 1, 0.5, 0.25, 0.1, 0.01]),
            self.margins(steps),
            self.loss(slice(None)),
        )
        totals = [
            (self.ridge * (heads + size * steps).square().sum(-1) / 2).index_add(
                0, self.member, loss(margins + size * moves)
            )
            for size in sizes
        ]
        return sizes[torch.stack(totals).argmin(0)]

    def head_loss(self, member: int) -> HeadLoss:
        records = (self.member == member).nonzero()[:, 0]
        return HeadLoss(self.differences(records)[:, None], self.loss(records), float(self.ridge[member]))


@dataclass(frozen=True)
class Curvature:
    """Each member's head of least loss, and the loss's Hessian there. It holds no text and no label.

    A wide basis keeps only each member's best-determined directions, which can only widen its set.
    """

    centres: Tensor  # [members, k]
    axes: Tensor  # [members, rank, k], orthonormal or zero
    values: Tensor  # [members, rank]
    ridge: Tensor  # [members]
    labels: Tensor  # [members]
    slack: Tensor  # [members], how far a centre that has not settled may be from the head of least loss

    @classmethod
    def of(cls, evidence: Evidence, weights: Tensor) -> Self:
        """A few Newton steps for all members at once, from `weights` [members, k].

        Training stops early and shrinks, so a set around the weights themselves would miss the truth.
        """
        members, width = weights.shape
        labels = evidence.member.bincount(minlength=members)
        rank = max(min(width, int(labels.max()), _STORED_FLOATS // weights.numel()), 1)
        axes, values, slack = (
            torch.zeros(members, rank, width),
            torch.zeros(members, rank),
            torch.zeros(members),
        )
        centres = weights.detach() * (labels > 0)[:, None]
        unsettled = labels > 0
        for passes_left in reversed(range(_NEWTON_PASSES)):
            margins, steps = evidence.margins(centres), torch.zeros_like(centres)
            slope, bend = score_derivatives(evidence.loss(slice(None)), margins)
            for batch, records in _batches(evidence.member, labels, unsettled, width):
                ridge = evidence.ridge[batch, None]
                gradient, own_values, own_axes = _expand(evidence, records, slope[:, 0], bend[:, 0, 0])
                gradient += ridge * centres[batch]
                damped = (own_axes @ gradient[..., None])[..., 0] * own_values / (own_values + ridge)
                step = ((damped[:, None] @ own_axes)[:, 0] - gradient) / ridge
                steps[batch], slack[batch] = step.float(), (gradient * step).sum(-1).abs().sqrt().float()
                kept = min(rank, own_values.shape[1])
                axes[batch, :kept], values[batch, :kept] = (
                    own_axes[:, :kept].float(),
                    own_values[:, :kept].float(),
                )
            unsettled = slack > _SETTLED
            sizes = (
                evidence.best_step_sizes(centres, steps, margins) if passes_left and unsettled.any() else 0
            )
            centres += steps * torch.where(unsettled, sizes, 1)[:, None]
            slack *= unsettled
            if not unsettled.any():
                break
        return cls(centres, axes, values, evidence.ridge, labels, slack)

    def joined(self, later: Self) -> Self:
        """These members, followed by those of `later` that come after them."""
        joined = {}
        for name, own in vars(self).items():
            parts = [own, getattr(later, name)[len(own) :]]
            if name in ("axes", "values"):  # the two may have kept different ranks
                parts = [torch.nn.utils.rnn.pad_sequence([*parts[0], *parts[1]], batch_first=True)]
            joined[name] = torch.cat(parts)
        return type(self)(**joined)

    def ellipsoid(self, member: int, radius: float, bound: float | None = None) -> Ellipsoid:
        kept = self.values[member] > 0
        centre, axes, values = (
            part.double()
            for part in (self.centres[member], self.axes[member, kept], self.values[member, kept])
        )
        return Ellipsoid(
            centre, axes, values, float(self.ridge[member]), radius + float(self.slack[member]), bound
        )


def _batches(member: Tensor, labels: Tensor, chosen: Tensor, width: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The `chosen` members [batch] in batches of like size, with their records [batch, most], padded."""
    order, starts = member.argsort(stable=True), labels.cumsum(0) - labels
    members = chosen.nonzero()[:, 0]
    for alike in group_indices((2 * labels[members].log2()).ceil().numpy()):
        slots = torch.arange(int(labels[members[alike]].max()))
        for batch in members[alike].split(max(_BATCH_FLOATS // (len(slots) * width), 1)):
            records = order[(starts[batch, None] + slots).clamp(max=len(order) - 1)]
            yield batch, records.where(slots < labels[batch, None], PADDING)


def _expand(
    evidence: Evidence, records: Tensor, slope: Tensor, bend: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients [batch, k], and Hessians as eigenvalues [batch, r] and axes [batch, r, k], largest first."""
    width = evidence.basis.shape[1]
    few = records.shape[1] < width  # then the records x records matrix is the smaller one to decompose
    gradient, gram = torch.zeros(len(records), width).double(), torch.zeros(()).double()
    for chunk in records.split(max(_CHUNK, width), dim=1):
        rows, real = evidence.differences(chunk), chunk != PADDING
        gradient += ((slope[chunk] * real)[:, None] @ rows)[:, 0]
        rows *= (bend[chunk].clamp(min=0).sqrt() * real)[..., None]
        gram = gram + (rows @ rows.mT if few else rows.mT @ rows)
    values, vectors = torch.linalg.eigh(gram)
    values, vectors = values.flip(-1), vectors.mT.flip(-2)
    kept = values > 1e-9 * values[:, :1]
    axes = (vectors * values.rsqrt()[..., None]).where(kept[..., None], 0) @ rows if few else vectors
    return gradient, values * kept, axes

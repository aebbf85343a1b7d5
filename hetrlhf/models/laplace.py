"""Laplace's approximation to each member's posterior, under a weak prior. It holds no text and no label."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hetrlhf.convex.ellipsoid import Ellipsoid
from hetrlhf.convex.likelihood import HeadLoss, weak_ridge
from hetrlhf.feedback.records import PADDING, group_indices
from hetrlhf.models.newton import MemberLikelihoods
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.scorer import Scorer
from hetrlhf.runtime.devices import working_device

_STORED_FLOATS = 2**22
_BATCH_FLOATS = 2**19
_WIDE = 256  # from this many weights on, a GPU solves faster


class Observations:
    """The members' pairs, as losses in their weights around `table` [members, k].

    `precision` [members] is that of each member's labels, where those are ratings.
    """

    def __init__(self, scorer: Scorer, table: Tensor, pairs: Pairs, precision: Tensor | None = None) -> None:
        self.scorer, self.table, self.pairs = scorer, table, pairs
        self.rows = scorer.differences(table, pairs)
        chunks = torch.arange(len(pairs)).split(max(_BATCH_FLOATS // table.shape[1], 1))
        energy = sum(float(self.rows(chunk).double().square().sum()) for chunk in chunks)
        precision = torch.ones(len(table)) if precision is None else precision
        self.ridge = weak_ridge(energy / max(len(pairs), 1)) * precision.double()

    def head_loss(self, member: int) -> HeadLoss:
        """For a head that is linear in its weights."""
        at, loss = (self.pairs.member == member).nonzero()[:, 0], self.scorer.likelihood.comparison_loss
        win, weight = self.pairs.win[at].double(), self.pairs.weight[at].double()
        rows = self.rows(at).double()[:, None]
        return HeadLoss(rows, lambda scores: weight * loss(scores[:, 0], win), float(self.ridge[member]))


@dataclass(frozen=True)
class Laplace:
    """A wide head keeps only each member's best-determined directions, which can only widen its posterior."""

    centres: Tensor  # [members, k]
    axes: Tensor  # [members, rank, k], orthonormal or zero
    values: Tensor  # [members, rank], the eigenvalues of the loss's Hessian
    ridge: Tensor  # [members]
    labels: Tensor  # [members]

    @classmethod
    def of(cls, seen: Observations) -> Self:
        """Training stops early and shrinks, so a posterior around its own weights would miss the truth."""
        (members, width), pairs, linear = seen.table.shape, seen.pairs, seen.scorer.basis is not None
        labels = pairs.member.bincount(minlength=members)
        rank = max(min(width, int(labels.max()), _STORED_FLOATS // seen.table.numel()), 1)
        axes, values = torch.zeros(members, rank, width), torch.zeros(members, rank)
        # The prior is centred on zero or, where the margins are linear only near them, on the weights.
        centres = seen.table * (not linear)
        offset = torch.zeros(len(pairs)) if linear else seen.scorer.margins(seen.table, pairs)
        for batch, records in _batches(pairs.member, labels, width):
            moves, own_values, own_axes = _solved(seen, batch, records, offset, (seen.table - centres)[batch])
            centres[batch] += moves
            kept = min(rank, own_values.shape[1])
            axes[batch, :kept], values[batch, :kept] = own_axes[:, :kept], own_values[:, :kept]
        return cls(centres, axes, values, seen.ridge, labels)

    def joined(self, later: Self) -> Self:
        """These members, and then those of `later`. The two may have kept different ranks."""
        parts = {name: [own, getattr(later, name)] for name, own in vars(self).items()}
        for name in ("axes", "values"):
            parts[name] = [pad_sequence([row for own in parts[name] for row in own], batch_first=True)]
        return type(self)(**{name: torch.cat(own) for name, own in parts.items()})

    def ellipsoid(self, member: int) -> Ellipsoid:
        kept = self.values[member] > 0
        parts = (self.centres[member], self.axes[member, kept], self.values[member, kept])
        centre, axes, values = (part.double() for part in parts)
        return Ellipsoid(centre, axes, values, float(self.ridge[member]), radius=1)


def _batches(member: Tensor, labels: Tensor, width: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The members with labels [batch], in batches of like size, with their pairs [batch, most], padded."""
    order, starts = member.argsort(stable=True), labels.cumsum(0) - labels
    members = labels.nonzero()[:, 0]
    for alike in group_indices((2 * labels[members].log2()).ceil().numpy()):
        slots = torch.arange(int(labels[members[alike]].max()))
        for batch in members[alike].split(max(_BATCH_FLOATS // (len(slots) * width), 1)):
            records = order[(starts[batch, None] + slots).clamp(max=len(order) - 1)]
            yield batch, records.where(slots < labels[batch, None], PADDING)


def _solved(
    seen: Observations, batch: Tensor, records: Tensor, offset: Tensor, start: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Modes [batch, k], and Hessians as eigenvalues [batch, r] and axes [batch, r, k], largest first."""
    device = working_device() if start.shape[1] >= _WIDE else start.device
    real, start, span = records != PADDING, start.double().to(device), None
    at = records[real]

    def rows(pairs: Tensor) -> Tensor:
        return seen.rows(pairs).to(device).double()

    if records.shape[1] < start.shape[1]:  # the mode lies in the span of so few pairs, a smaller problem
        span, triangle = torch.linalg.qr((rows(records) * real[..., None].to(device)).mT)
        reduced, start = triangle.mT[real], (start[:, None] @ span)[:, 0]
    likelihoods = MemberLikelihoods(
        lambda places: rows(at[places]) if span is None else reduced[places],
        replace(seen.pairs[at], member=real.nonzero()[:, 0]),
        len(batch),
        copy.deepcopy(seen.scorer.likelihood).to(device),
        offset[at],
    )
    precision = seen.ridge[batch, None, None].to(device) * torch.eye(start.shape[1], device=device)
    modes, hessians = likelihoods.mode(0 * start[0], precision, start)
    values, vectors = (part.flip(-1) for part in torch.linalg.eigh(hessians))
    if span is not None:
        modes, vectors = (span @ modes[..., None])[..., 0], span @ vectors
    values = values * (values > 1e-9 * values[:, :1])
    # Rounding decides an axis's sign, and all of one that carries nothing. Like runs should store like axes.
    vectors = (
        vectors * vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign() * (values > 0)[:, None]
    )
    return modes.float().cpu(), values.float().cpu(), vectors.mT.float().cpu()

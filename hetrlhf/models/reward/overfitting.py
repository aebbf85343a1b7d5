"""How much of a learned reward is real, by labels that it never saw.

A posterior over members' weights takes all else as known. Where the backbone, or a part of the head that
members share, was fitted to the same labels, those labels would vouch even for pure noise.
"""

import copy
import logging
import math

import torch
from torch import Tensor

from hetrlhf.convex.confidence import share_limits
from hetrlhf.convex.ellipsoid import Ellipsoid
from hetrlhf.feedback.records import Feedback
from hetrlhf.models.head import Head
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward.model import RewardModel

logger = logging.getLogger(__name__)

UNCHECKED = torch.tensor([1.0, math.inf])
_OF_LABELS = ("raters.", "likelihood.")  # parameters that are no part of a reward
_SHARES = torch.cat([torch.zeros(1), torch.logspace(-3, 0, 91)]).double()


def may_overfit(model: RewardModel) -> bool:
    """Whether a summarised model has learned anything that its posterior leaves out."""
    head, config = getattr(model.head, "source", model.head), getattr(model.backbone, "config", None)
    if model.head.sample is not None or (config and config.frozen < 1):
        return True
    with torch.inference_mode(False), torch.enable_grad():
        head = copy.deepcopy(head).requires_grad_()
        parameters = [own for name, own in head.named_parameters() if not name.startswith(_OF_LABELS)]
        if not (total := head.weights().sum()).requires_grad:
            return bool(parameters)
        return any(own is None for own in torch.autograd.grad(total, parameters, allow_unused=True))


def share_of(model: RewardModel) -> Tensor | None:
    """Its head's `held_out_share`, or None if the posterior is the whole story."""
    share = model.head.held_out_share
    share = UNCHECKED if share is None and may_overfit(model) else share
    if share is not None and share.isinf().any():
        logger.warning(
            "No gain can be certified: this run learned its features from its own labels, and no held-out "
            "label has checked them. Fit it again with validation rows."
        )
    return share


@torch.no_grad()
def held_out_share(head: Head, representation: Representation, held: Feedback, member: Tensor) -> Tensor:
    """The factor from 0 to 1 on the posterior's rewards that fits `held` best, and its standard error: [2].

    The error is the one that gives the likelihood ratio against a factor of 0, so that it stays finite
    where every label is predicted.
    """
    seen = head.observations(representation, held, member)
    if seen is None or not len(pairs := seen.pairs):
        return UNCHECKED
    members, whose = pairs.member.unique(return_inverse=True)
    moves = torch.stack([head.posterior(own).centre - seen.table[own] for own in members.tolist()])
    gradients = seen.rows(torch.arange(len(pairs)))
    margins = seen.scorer.margins(seen.table, pairs) + (gradients * moves[whose]).sum(-1)
    losses = seen.scorer.likelihood.comparison_loss(_SHARES[:, None] * margins, pairs.win) * pairs.weight
    least, best = losses.sum(1).min(0)
    share = _SHARES[best]
    return torch.stack([share, share / (2 * (losses[0].sum() - least)).sqrt().clamp(min=1e-6)]).float()


def widened(confidence: Ellipsoid, share: Tensor | None, level: float) -> Ellipsoid:
    """A set of heads that are linear in some features, with its centre scaled by any likely `share`."""
    if share is None:
        return confidence
    (low, high), centre, matrix = share_limits(share, level).double(), confidence.centre, confidence.matrix()
    if low > 0:  # the factor is on the reward's error too
        matrix = matrix / high**2
    # Sherman and Morrison's formula adds this variance along the centre.
    variance, pull = ((high - low) / 2 / confidence.radius) ** 2, matrix @ centre
    matrix = matrix - variance * pull.outer(pull) / (1 + variance * centre @ pull)
    return Ellipsoid.from_matrix((low + high) / 2 * centre, matrix, confidence.radius, confidence.bound)

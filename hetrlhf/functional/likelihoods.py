"""The likelihood of each kind of feedback, given scores. All losses are per record, unreduced."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

Link = Literal["logistic", "probit"]


def log_win_probability(margin: Tensor, link: Link = "logistic") -> Tensor:
    """log Phi(margin), the paper's preference model (section 2): [...] -> [...]."""
    return torch.nn.functional.logsigmoid(margin) if link == "logistic" else torch.special.log_ndtr(margin)


def comparison_loss(
    margin: Tensor, win: Tensor, link: Link | Callable[[Tensor], Tensor] = "logistic"
) -> Tensor:
    """Negative log likelihood of comparisons (Alg 1).

    `margin` [...] is the first response's score less the second's, and `win` [...] is the first's
    share of the win: a tie is 0.5, half a win each way. `link` may be a function like the one above.
    """
    log_chance = link if callable(link) else partial(log_win_probability, link=link)
    return -win * log_chance(margin) - (1 - win) * log_chance(-margin)


def comparison_derivatives(margin: Tensor, win: Tensor) -> tuple[Tensor, Tensor]:
    """The first and second of the logistic `comparison_loss` in the margin: [...] each."""
    chance = margin.sigmoid()
    return chance - win, chance * (1 - chance)


def ordinal_loss(margin: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """-log(sigmoid(margin - lower) - sigmoid(margin - upper)) (McCullagh 1980): [...] each.

    The margin plus logistic noise lay between the two cut points. It so beat one, and lost to the other.
    """
    won = log_win_probability(margin - lower) + log_win_probability(upper - margin)
    return -won - (-(lower - upper).expm1()).log()


def choice_derivatives(margin: Tensor, choice: Tensor) -> tuple[Tensor, Tensor]:
    """Of the `ranking_loss` of picking one response: its slope in each margin, and a bound on its curvature.

    `margin` [n] is the picked response's score less a rival's, and `choice` [n], below n, numbers the picks.
    """
    odds = (-margin).clamp(max=80).exp()
    chance = odds / torch.ones_like(odds).index_add_(0, choice, odds)[choice]
    return -chance, chance.clamp(max=0.25)


def flattening(variance: Tensor) -> Tensor:
    """E sigmoid(x) is about sigmoid(mean * this) for a normal x (MacKay 1992): [...] -> [...]."""
    return (1 + variance * torch.pi / 8).rsqrt()


def ranking_loss(scores: Tensor, ranks: Tensor) -> Tensor:
    """Plackett-Luce negative log likelihood (Definition 4.1): [..., width] twice -> [...].

    A lower rank is better, and a NaN rank is padding. Responses tied at a rank share one choice among
    all that remain, so that a tied pair is half a win each way.
    """
    scores, ranks = torch.broadcast_tensors(scores, ranks)
    ranks, order = ranks.nan_to_num(nan=-torch.inf).sort(descending=True)
    present = ranks.isfinite()
    scores = scores.gather(-1, order).where(present, 0)
    ascending = (-ranks).contiguous()
    tie_start = torch.searchsorted(ascending, ascending)
    tie_end = torch.searchsorted(ascending, ascending, right=True)
    remaining = scores.logcumsumexp(-1).gather(-1, tie_end - 1)
    # The responses tied last were never chosen over anything, unless everything is tied.
    all_tied = tie_end[..., :1] == present.sum(-1, keepdim=True)
    chosen = present & ((tie_start > 0) | all_tied)
    return ((remaining - scores) / (tie_end - tie_start)).where(chosen, 0).sum(-1)


def rating_loss(scores: Tensor, ratings: Tensor) -> Tensor:
    """Mean squared error over the axes that were rated (Exp 2): [..., axes] twice -> [...]."""
    rated = ~ratings.isnan()
    errors = (scores - ratings.nan_to_num()).where(rated, 0)
    return errors.square().sum(-1) / rated.sum(-1).clamp(min=1)


def opinion_loss(scores: Tensor, opinions: Tensor) -> Tensor:
    """-sum_k q_k log softmax(scores)_k, the expected loss of POP-DPO (Alg 7): [..., width] twice -> [...].

    A NaN in `opinions` is padding.
    """
    offered = ~opinions.isnan()
    log_choice = scores.where(offered, -torch.inf).log_softmax(-1)
    return -(opinions.nan_to_num() * log_choice.where(offered, 0)).sum(-1)

"""Which likelihood goes with which feedback, and the full-batch minimiser for heads."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from hetrlhf.feedback.records import Kind
from hetrlhf.functional.likelihoods import Link, comparison_loss, opinion_loss, ranking_loss


def preference_loss(kind: Kind, scores: Tensor, values: Tensor, link: Link) -> Tensor:
    """Each record's negative log likelihood: [..., records, width], [records, columns] -> [..., records]."""
    if kind == "rankings":
        return ranking_loss(scores, values)
    if kind == "opinions":
        return opinion_loss(scores, values)
    return comparison_loss(scores[..., 0] - scores[..., 1], values[:, 0], link)


def minimise(objective: Callable[[], Tensor], parameters: Iterable[Tensor], iterations: int) -> None:
    """L-BFGS, in place. It runs wherever it is called from, gradients off included."""
    optimizer = torch.optim.LBFGS(
        list(parameters), max_iter=iterations, history_size=20, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = objective()
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    optimizer.zero_grad()

"""The E step of clustering annotators (Alg 2, 3)."""

import torch
from torch import Tensor


def hard_assignment(log_likelihood: Tensor) -> Tensor:
    """Each annotator's best cluster, one-hot: [..., annotators, clusters] -> the same shape."""
    best = log_likelihood.argmax(-1)
    return torch.nn.functional.one_hot(best, log_likelihood.shape[-1]).to(log_likelihood)


def soft_assignment(log_likelihood: Tensor, shares: Tensor) -> Tensor:
    """The posterior over clusters whose prior is `shares` [..., clusters]; shapes as above."""
    return (log_likelihood + shares.log().unsqueeze(-2)).softmax(-1)


def fill_empty_clusters(assignment: Tensor, misfit: Tensor) -> Tensor:
    """Give each cluster that is nobody's first choice the worst-fitted annotator who can be spared.

    `assignment` is [annotators, clusters] with no fewer annotators than clusters; `misfit` is [annotators].
    """
    assignment, clusters = assignment.clone(), assignment.shape[-1]
    for cluster in range(clusters):
        choice = assignment.argmax(-1)
        sizes = choice.bincount(minlength=clusters)
        if sizes[cluster] == 0:
            moved = misfit.where(sizes[choice] > 1, -torch.inf).argmax()
            assignment[moved] = torch.eye(clusters).to(assignment)[cluster]
    return assignment

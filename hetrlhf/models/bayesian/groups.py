"""Clusters of annotators on a Bayesian head's basis: Alg 2, started from the posterior."""

from dataclasses import replace

import torch
from scipy.cluster.vq import kmeans
from torch import Tensor

from hetrlhf.functional.likelihoods import comparison_loss
from hetrlhf.models.bayesian.head import BayesianHead
from hetrlhf.models.bayesian.laplace import MemberLikelihoods
from hetrlhf.models.bayesian.pairs import Pairs
from hetrlhf.models.clustering import ClusteredHead, alternate, by_size
from hetrlhf.models.head import POPULATION

_RESTARTS = 16
_ROUNDS = 4
_SEEDING_POINTS = 4096


def fit_groups(source: BayesianHead, basis: Tensor, pairs: Pairs, count: int) -> tuple[ClusteredHead, Tensor]:
    """A head for each of `count` clusters, largest first, and each annotator's cluster [annotators].

    `basis` [items, k] is the source's, for the items of `pairs`. The restarts run on the annotators'
    posterior means and not on their labels, which makes it cheap to try every count on every fold.
    Annotators without a pair get POPULATION.
    """
    pairs = pairs[pairs.member < len(source.means) - 1]
    active, member = pairs.member.unique(return_inverse=True)
    pairs, points = replace(pairs, member=member), source.means[active]
    spread = points[:: len(points) // _SEEDING_POINTS + 1]
    seeds = torch.from_numpy(kmeans(spread.numpy(), count, _RESTARTS, seed=0)[0])
    centres = source.means[POPULATION].repeat(count, 1)
    centres[: len(seeds)] = seeds

    def m_step(assignment: Tensor) -> Tensor:
        likelihoods = MemberLikelihoods(basis, replace(pairs, member=assignment[0].argmax(1)[member]), count)
        prior = source.means[POPULATION], source.covariances[POPULATION]
        centres.copy_(likelihoods.posterior(*prior, centres)[0])
        return log_likelihoods(basis, pairs, centres, len(active))[None] + assignment.mean(1).log()

    assignment, history = alternate(-torch.cdist(points, centres)[None], m_step, member.bincount(), _ROUNDS)
    cluster, shares = history[-1, 0], assignment[0].mean(0)
    order = by_size(cluster, count)
    head = ClusteredHead(source, count)
    head.own, head.shares = centres[order], shares[order]
    clusters = torch.full((len(source.means) - 1,), POPULATION)
    return head, clusters.index_copy_(0, active, order.argsort()[cluster])


def log_likelihoods(basis: Tensor, pairs: Pairs, weights: Tensor, members: int) -> Tensor:
    """Of each member's pairs under each of `weights` [heads, k]: [members, heads]."""
    losses = comparison_loss(pairs.differences(basis @ weights.T), pairs.win[:, None])
    return -losses.new_zeros(members, len(weights)).index_add_(
        0, pairs.member, losses * pairs.weight[:, None]
    )

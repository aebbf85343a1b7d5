"""Two simpler heads on the same features, to measure the others against."""

from dataclasses import replace

import torch
from torch import Tensor

from hetrlhf.models.bayesian.fit import Training
from hetrlhf.models.bayesian.head import BayesianHead
from hetrlhf.models.bayesian.laplace import MemberLikelihoods
from hetrlhf.models.bayesian.pairs import Pairs
from hetrlhf.models.head import POPULATION

_COMPONENTS = (24, 128)
_EVIDENCE_ROUNDS = 4


def length_only(training: Training) -> BayesianHead:
    """One member, who reads nothing but the log length."""
    pairs = replace(training.pairs, member=torch.zeros_like(training.pairs.member))
    return _regression(training, pairs, members=1, columns=1)


def independent(training: Training) -> BayesianHead:
    """A head for each annotator from their own labels alone. Only the strength of the ridge is shared."""
    pairs = training.pairs[training.pairs.member < training.annotators]
    # Annotators cannot use many more components than they have labels, and the cost is their square.
    components = min(max(len(pairs) // (2 * training.annotators), _COMPONENTS[0]), _COMPONENTS[1])
    length, overlap, linear, *_ = training.feature_map.groups
    return _regression(training, pairs, training.annotators, length + overlap + min(linear, components))


def _regression(training: Training, pairs: Pairs, members: int, columns: int) -> BayesianHead:
    """Bayesian logistic regression for each member on the first features, with learned prior variances."""
    group = torch.arange(4).repeat_interleave(torch.tensor(training.feature_map.groups[:4]))[:columns]
    likelihoods = MemberLikelihoods(training.features[:, :columns], pairs, members + 1)

    def group_sums(values: Tensor) -> Tensor:
        return torch.zeros(4).index_add_(0, group, values.sum(0))[group]

    zero, variance, weights = torch.zeros(columns), torch.ones(columns), None
    for _ in range(_EVIDENCE_ROUNDS):
        weights, covariances = likelihoods.posterior(zero, variance.diag(), weights)
        # MacKay's fixed point: squared weights over the number that the data determine.
        determined = 1 - covariances.diagonal(dim1=1, dim2=2) / variance
        variance = (group_sums(weights.square()) + 1) / (group_sums(determined) + 1)
    head = training.head(members, columns)
    head.slopes[:columns] = torch.eye(columns)
    head.means, head.covariances = likelihoods.posterior(zero, variance.diag(), weights)
    head.means[POPULATION] = head.means[:POPULATION].mean(0)
    return head

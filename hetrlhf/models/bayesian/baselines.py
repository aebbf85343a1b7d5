"""Two simpler heads on the same features, to measure the others against."""

from dataclasses import replace

import torch
from torch import Tensor

from hetrlhf.models.bayesian.fit import Training
from hetrlhf.models.bayesian.head import BayesianHead
from hetrlhf.models.head import with_population
from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.newton import MemberLikelihoods, inverse
from hetrlhf.models.pairs import Pairs

_COMPONENTS = (24, 128)
_EVIDENCE_ROUNDS = 4


def length_only(training: Training, likelihood: Likelihood) -> BayesianHead:
    """One member, who reads nothing but the log length."""
    pairs = replace(training.pairs, member=torch.zeros_like(training.pairs.member))
    return _regression(training, likelihood, pairs, members=1, columns=1)


def independent(training: Training, likelihood: Likelihood) -> BayesianHead:
    """A head for each annotator from their own labels alone. Only the strength of the ridge is shared."""
    pairs = training.pairs[training.pairs.member < training.annotators]
    # Annotators cannot use many more components than they have labels, and the cost is their square.
    components = min(max(len(pairs) // (2 * training.annotators), _COMPONENTS[0]), _COMPONENTS[1])
    length, overlap, linear, *_ = training.feature_map.groups
    return _regression(
        training, likelihood, pairs, training.annotators, length + overlap + min(linear, components)
    )


def _regression(
    training: Training, likelihood: Likelihood, pairs: Pairs, members: int, columns: int
) -> BayesianHead:
    """Bayesian logistic regression for each member on the first features, with learned prior variances."""
    group = torch.arange(4).repeat_interleave(torch.tensor(training.feature_map.groups[:4]))[:columns]
    differences = pairs.differences(training.features[:, :columns])
    likelihoods = MemberLikelihoods(differences.__getitem__, pairs, members + 1, likelihood)

    def group_sums(values: Tensor) -> Tensor:
        return torch.zeros(4).index_add_(0, group, values.sum(0))[group]

    precision, means = torch.ones(columns), torch.zeros(columns)
    for _ in range(_EVIDENCE_ROUNDS + 1):
        means, hessians = likelihoods.mode(0 * precision, precision.diag(), means)
        covariances = inverse(hessians + precision.diag())
        # MacKay's fixed point: the number of weights that the data determine, over their squares.
        determined = 1 - covariances.diagonal(dim1=1, dim2=2) * precision
        precision = (group_sums(determined) + 1) / (group_sums(means.square()) + 1)
    slopes, effects = torch.eye(training.features.shape[1], columns), torch.zeros(training.texts + 1, columns)
    head = BayesianHead(len(training.feature_map.centre), members)
    head.features, head.known, head.likelihood = training.feature_map, training.known, likelihood
    head.slopes, head.slope_variance, head.effects, head.text_variance = slopes, 0 * slopes, effects, effects
    return head.replaced(means=with_population(means[:-1]), covariances=covariances)

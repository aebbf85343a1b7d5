"""Simpler heads on the same features, to measure the others against."""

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
_CERTAIN = 1e-10  # a variance that stands for 0 and can be inverted


def length_only(training: Training, likelihood: Likelihood) -> BayesianHead:
    """One member, who reads nothing but the log length."""
    pairs = replace(training.pairs, member=torch.zeros_like(training.pairs.member))
    return _regression(training, likelihood, pairs, members=1, columns=torch.arange(1))


def existing_only(training: Training, likelihood: Likelihood) -> BayesianHead:
    """One member, whose reward is the existing score, to the digit. No label is read."""
    features = training.feature_map
    head = _head(
        training, likelihood, features.start[:, None], torch.ones(1, 1), torch.full((2, 1, 1), _CERTAIN)
    )
    return head.replaced(effects=head.effects + (features.start * features.scale) @ features.shift)


def independent(training: Training, likelihood: Likelihood) -> BayesianHead:
    """A head for each annotator from their own labels alone. Only the strength of the ridge is shared."""
    pairs = training.pairs[training.pairs.member < training.annotators]
    # Annotators cannot use many more components than they have labels, and the cost is their square.
    components = min(max(len(pairs) // (2 * training.annotators), _COMPONENTS[0]), _COMPONENTS[1])
    return _regression(
        training, likelihood, pairs, training.annotators, training.feature_map.leading(components)
    )


def _regression(
    training: Training, likelihood: Likelihood, pairs: Pairs, members: int, columns: Tensor
) -> BayesianHead:
    """Bayesian logistic regression for each member on some features [n], with learned prior variances."""
    groups, start = training.feature_map.groups, training.feature_map.start
    group = torch.arange(len(groups)).repeat_interleave(torch.tensor(groups))[columns]
    differences = pairs.differences(training.features[:, columns])
    likelihoods = MemberLikelihoods(differences.__getitem__, pairs, members + 1, likelihood)

    def group_sums(values: Tensor) -> Tensor:
        return torch.zeros(len(groups)).index_add_(0, group, values.sum(0))[group]

    precision = torch.ones(len(columns))
    means = centre = start[columns] if len(start) else 0 * precision
    for _ in range(_EVIDENCE_ROUNDS + 1):
        means, hessians = likelihoods.mode(centre, precision.diag(), means)
        covariances = inverse(hessians + precision.diag())
        # MacKay's fixed point: the number of weights that the data determine, over their squares.
        determined = 1 - covariances.diagonal(dim1=1, dim2=2) * precision
        precision = (group_sums(determined) + 1) / (group_sums((means - centre).square()) + 1)
    return _head(training, likelihood, torch.eye(sum(groups))[:, columns], means[:-1], covariances)


def _head(
    training: Training, likelihood: Likelihood, slopes: Tensor, means: Tensor, covariances: Tensor
) -> BayesianHead:
    """`slopes` [features, k] are known; `means` are [members, k], and `covariances` [members + 1, k, k]."""
    effects = torch.zeros(training.texts + 1, slopes.shape[1])
    head = BayesianHead(len(training.feature_map.centre), len(means))
    head.features, head.known, head.likelihood = training.feature_map, training.known, likelihood
    head.slopes, head.slope_variance, head.effects, head.text_variance = slopes, 0 * slopes, effects, effects
    return head.replaced(means=with_population(means), covariances=covariances)

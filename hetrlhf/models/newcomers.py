"""New annotators on a frozen representation (Alg 5): their heads, and what to ask them."""

import copy

import torch
from torch import Tensor

from hetrlhf.feedback.records import Feedback
from hetrlhf.models.bayesian import BayesianHead
from hetrlhf.models.bayesian.groups import log_likelihoods
from hetrlhf.models.bayesian.laplace import MemberLikelihoods
from hetrlhf.models.bayesian.pairs import Pairs
from hetrlhf.models.clustering import ClusteredHead
from hetrlhf.models.head import POPULATION, Head, Representation
from hetrlhf.models.reward import RewardModel

_UNSEEN_DIRECTIONS = 0.1  # their variance in all, as a share of the members' mean squared weights
_PROBIT_SLOPE = 1.702  # sigmoid(1.702 x) is the normal distribution function to within 0.01


def logistic_basis(head: Head, representation: Representation) -> Tensor:
    """The basis, scaled so that margins are log odds under either link: [items, k]."""
    return head.basis(representation) * (_PROBIT_SLOPE if head.link == "probit" else 1)


def belief(model: RewardModel, member: int = POPULATION) -> tuple[Tensor, Tensor]:
    """A Gaussian over a member's weights, [k] and [k, k]; for POPULATION, over a new annotator's.

    A head without a posterior lends the spread of its members, widened to the directions that they miss.
    """
    head, weights = model.head, model.head.weights().detach()
    if isinstance(head, BayesianHead):
        return weights[member], head.covariances[member]
    shares, members = model.member_weights(), weights[:POPULATION]
    deviations = members - weights[POPULATION]
    unseen = _UNSEEN_DIRECTIONS * (shares @ members.square()).mean().clamp(min=1e-6)
    return weights[member], (deviations.T * shares) @ deviations + unseen * torch.eye(members.shape[1])


@torch.no_grad()
def with_newcomers(model: RewardModel, representation: Representation, feedback: Feedback) -> RewardModel:
    """A model that also knows `feedback.annotators`. It shares the backbone, and `model` is not changed."""
    names, pairs = feedback.annotators, Pairs.of(feedback)
    basis = logistic_basis(model.head, representation)
    clusters = model.clusters
    if clusters:
        nearest = _likeliest_clusters(model, clusters, basis, pairs, len(names))
        clusters = clusters | dict(zip(names, nearest, strict=True))
    if model.member_kind == "cluster":
        assert clusters
        adapted = RewardModel(model.backbone, model.head, "cluster", model.members, clusters, clusters)
    else:
        head = _appended(model.head, *MemberLikelihoods(basis, pairs, len(names)).posterior(*belief(model)))
        annotators = model.annotators | {name: at for at, name in enumerate(names, len(model.members))}
        adapted = RewardModel(model.backbone, head, "annotator", model.members + names, annotators, clusters)
    adapted.mean_basis, adapted.curvature = model.mean_basis, model.curvature
    if model.member_kind == "annotator":
        adapted.summarise_added(representation, feedback)
    return adapted


def _likeliest_clusters(
    model: RewardModel, clusters: dict[str, int], basis: Tensor, pairs: Pairs, count: int
) -> list[int]:
    """One E step, with each cluster's head the mean of its annotators' heads."""
    cluster = torch.tensor(list(clusters.values()))
    weights = model.head.weights()[[model.annotators[name] for name in clusters]]
    sizes = cluster.bincount()
    centres = weights.new_zeros(len(sizes), weights.shape[1]).index_add_(0, cluster, weights)
    centres /= sizes.clamp(min=1)[:, None]
    return (log_likelihoods(basis, pairs, centres, count) + sizes.log()).argmax(1).tolist()


def _appended(head: Head, weights: Tensor, covariances: Tensor) -> Head:
    """The head with more members; the population stays as it was."""
    if isinstance(head, BayesianHead):
        extended = copy.copy(head)
        extended._buffers = dict(head._buffers)
        extended.means = torch.cat([head.means[:POPULATION], weights, head.means[POPULATION:]])
        extended.covariances = torch.cat(
            [head.covariances[:POPULATION], covariances, head.covariances[POPULATION:]]
        )
        return extended
    # A table of weights on another head's basis is what a ClusteredHead is; here each row is one annotator.
    known = head.weights()[:POPULATION]
    source = head.source if isinstance(head, ClusteredHead) else head
    shares = head.shares if isinstance(head, ClusteredHead) else torch.full((len(known),), 1 / len(known))
    if (bound := getattr(source, "bound", None)) is not None:
        weights = weights.renorm(2, 0, bound)
    table = ClusteredHead(source, len(known) + len(weights))
    table.own, table.shares = torch.cat([known, weights]), torch.cat([shares, torch.zeros(len(weights))])
    return table

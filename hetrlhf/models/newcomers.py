"""New annotators on a frozen representation (Alg 5): their heads, and what to ask them."""

import math
from itertools import compress

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hetrlhf.feedback.identity import trained_keys
from hetrlhf.feedback.records import Feedback
from hetrlhf.models.bayesian import BayesianHead
from hetrlhf.models.bayesian.groups import log_likelihoods
from hetrlhf.models.bayesian.laplace import MemberLikelihoods
from hetrlhf.models.bayesian.pairs import Pairs
from hetrlhf.models.clustering import ClusteredHead
from hetrlhf.models.head import POPULATION, Head, Representation
from hetrlhf.models.members import EVERYONE
from hetrlhf.models.reward import RewardModel

_UNSEEN_DIRECTIONS = 0.1  # their variance in all, as a share of the members' mean squared weights
_DISSENT_COMPONENTS = 32
_DISSENT_ODDS = 10
_CERTAIN = 1e-10  # a variance that stands for 0 and can be inverted
_PROBIT_SLOPE = 1.702  # sigmoid(1.702 x) is the normal distribution function to within 0.01


def logistic_basis(head: Head, representation: Representation) -> Tensor:
    """The basis, scaled so that margins are log odds under either link: [items, k]."""
    return head.basis(representation) * (_PROBIT_SLOPE if head.link == "probit" else 1)


def open_to_newcomers(model: RewardModel) -> RewardModel:
    """The same scores from a basis on which a newcomer can differ. A pooled Bayesian head has one column."""
    model = _pooled_if_alike(model)
    head = model.head
    if model.member_kind != "population" or not isinstance(head, BayesianHead):
        return model
    length, overlap, linear, *_ = head.features.groups
    added = length + overlap + min(linear, _DISSENT_COMPONENTS)
    wider = head.copy()
    for name in ("slope_errors", "population_errors", "slope_variance", "effects", "text_variance", "means"):
        setattr(wider, name, pad(getattr(head, name), (0, added)))
    wider.slopes = torch.cat([head.slopes, torch.eye(head.features.size, added)], 1)
    certain = _CERTAIN * torch.eye(added)
    wider.covariances = torch.stack([torch.block_diag(own, certain) for own in head.covariances])
    opened = RewardModel.pooled(model.backbone, wider, list(model.annotators))
    opened.mean_basis = pad(model.mean_basis, (0, added))  # the features are centred
    return opened


def belief(model: RewardModel, member: int = POPULATION) -> tuple[Tensor, Tensor]:
    """A Gaussian over a member's weights, [k] and [k, k]; for POPULATION, over a new annotator's.

    A head without a posterior lends the spread of its members, widened to the directions that they miss. A
    pooled run has seen no spread: there it is over the weights of someone who differs as much as anyone may.
    """
    head, weights = model.head, model.head.weights().detach()
    if _began_pooled(model) and member in (POPULATION, 0):
        common, identity = weights[POPULATION], torch.eye(weights.shape[1])
        if isinstance(head, BayesianHead):
            return common, identity
        return common, common.outer(common) + common.square().mean().clamp(min=1e-6) * identity
    if isinstance(head, BayesianHead):
        return weights[member], head.covariances[member]
    shares, members = model.member_weights(), weights[:POPULATION]
    deviations = members - weights[POPULATION]
    unseen = _UNSEEN_DIRECTIONS * (shares @ members.square()).mean().clamp(min=1e-6)
    return weights[member], (deviations.T * shares) @ deviations + unseen * torch.eye(members.shape[1])


@torch.no_grad()
def with_newcomers(model: RewardModel, representation: Representation, feedback: Feedback) -> RewardModel:
    """A model that also knows `feedback.annotators`. It shares the backbone, and `model` is not changed.

    A newcomer to a pooled run shares its one member, unless their labels show that they differ.
    """
    adapted = _joined(_pooled_if_alike(model), representation, feedback)
    if model.trained is not None:
        adapted.trained = np.union1d(model.trained, trained_keys(feedback))
    return adapted


def _joined(model: RewardModel, representation: Representation, feedback: Feedback) -> RewardModel:
    names, pairs, opened = feedback.annotators, Pairs.of(feedback), open_to_newcomers(model)
    basis = logistic_basis(opened.head, representation)
    clusters = model.clusters
    if clusters:
        nearest = _likeliest_clusters(model, clusters, basis, pairs, len(names))
        clusters = clusters | dict(zip(names, nearest, strict=True))
    if model.member_kind == "cluster":
        assert clusters
        return _summarised_as(model, RewardModel.clustered(model.backbone, model.head, clusters))
    likelihoods, prior = MemberLikelihoods(basis, pairs, len(names)), belief(opened)
    weights, covariances = likelihoods.posterior(*prior)
    own = torch.ones(len(names), dtype=torch.bool)
    if _began_pooled(model):
        own = likelihoods.log_bayes_factor(*prior, weights, covariances) > math.log(_DISSENT_ODDS)
    added = list(compress(names, own))
    annotators = (
        model.annotators
        | dict.fromkeys(names, 0)
        | {name: at for at, name in enumerate(added, len(model.members))}
    )
    if not added:
        same = RewardModel(model.backbone, model.head, model.member_kind, model.members, annotators)
        return _summarised_as(model, same)
    head = _appended(opened.head, weights[own], covariances[own])
    adapted = RewardModel(model.backbone, head, "annotator", model.members + added, annotators, clusters)
    _summarised_as(opened, adapted).summarise_added(representation, feedback)
    return adapted


def _began_pooled(model: RewardModel) -> bool:
    return model.member_kind == "population" or (
        model.members[0] == EVERYONE and EVERYONE not in model.annotators
    )


def _summarised_as(original: RewardModel, model: RewardModel) -> RewardModel:
    model.mean_basis, model.curvature = original.mean_basis, original.curvature
    return model


def _pooled_if_alike(model: RewardModel) -> RewardModel:
    """A personal run whose members all have the pooled reward, as the pooled run that it is."""
    head = model.head
    if model.member_kind != "annotator" or not isinstance(head, BayesianHead) or head.rank:
        return model
    return _summarised_as(
        model, RewardModel.pooled(model.backbone, head.shared_by(1), list(model.annotators))
    )


def _likeliest_clusters(
    model: RewardModel, clusters: dict[str, int], basis: Tensor, pairs: Pairs, newcomers: int
) -> list[int]:
    """One E step, with each cluster's head the mean of its annotators' heads."""
    cluster = torch.tensor(list(clusters.values()))
    weights = model.head.weights()[[model.annotators[name] for name in clusters]]
    sizes = cluster.bincount()
    centres = weights.new_zeros(len(sizes), weights.shape[1]).index_add_(0, cluster, weights)
    centres /= sizes.clamp(min=1)[:, None]
    return (log_likelihoods(basis, pairs, centres, newcomers) + sizes.log()).argmax(1).tolist()


def _appended(head: Head, weights: Tensor, covariances: Tensor) -> Head:
    """The head with more members; the population stays as it was."""
    if isinstance(head, BayesianHead):
        extended = head.copy()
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

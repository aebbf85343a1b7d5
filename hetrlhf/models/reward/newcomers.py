"""New annotators on a frozen representation (Alg 5): their weights, and what is believed of them before."""

import math
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from hetrlhf.feedback.records import Feedback
from hetrlhf.models.bayesian.baselines import existing_only
from hetrlhf.models.bayesian.fit import Training
from hetrlhf.models.existing_head import ExistingHead
from hetrlhf.models.head import POPULATION
from hetrlhf.models.members import EVERYONE
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward.model import RewardModel
from hetrlhf.models.scorer import Prior, Scorer

_DISSENT_LOG_ODDS = math.log(10)


def acquainted(model: RewardModel, representation: Representation, compared: Feedback) -> RewardModel:
    """The same scores. A checkpoint has seen no texts, so these say in which ways a person may differ."""
    if isinstance(model.head, ExistingHead):
        model = model.with_head(existing_only(Training(representation, compared), model.head.likelihood))
        model.summarise(representation, compared)
    return model


def open_to_newcomers(model: RewardModel) -> tuple[RewardModel, Prior]:
    """The same scores from a head in which a newcomer can differ, and the prior of a newcomer's weights."""
    head = model.head.opened()
    if head is not model.head:
        model = RewardModel.pooled(model.backbone, head, list(model.annotators))
    return model, head.wide_prior() if _began_pooled(model) else head.prior()


def belief(model: RewardModel, prior: Prior, member: int) -> Tensor:
    """The covariance [k, k] of a member's weights: in no direction is it wider than a newcomer's."""
    if member == POPULATION or (member == 0 and _began_pooled(model)):
        return prior[1]
    root = torch.linalg.cholesky(prior[1].double())
    values, vectors = torch.linalg.eigh(root.T @ model.head.posterior(member).matrix() @ root)
    return ((root @ vectors / values.clamp(min=1)) @ (root @ vectors).T).float()


@torch.no_grad()
def with_newcomers(model: RewardModel, representation: Representation, feedback: Feedback) -> RewardModel:
    """A model that also knows `feedback.annotators`. It shares the backbone, and `model` is not changed.

    A newcomer to a pooled run shares its one member, unless their labels show that they differ.
    """
    model = acquainted(model, representation, feedback)
    names, pairs, clusters = feedback.annotators, Pairs.of(feedback), model.clusters
    if clusters:
        likeliest = cluster_log_odds(model, representation, pairs, len(names)).argmax(1).tolist()
        clusters = clusters | dict(zip(names, likeliest, strict=True))
    adapted, own = model.with_head(model.head), np.full(len(names), model.member_kind != "cluster")
    if own.any():
        opened, prior = open_to_newcomers(model)
        # A rater's offset alone is worth a member.
        if _began_pooled(opened) and not feedback.rated:
            own = (
                _log_bayes_factors(opened.head.scorer(representation), pairs, prior).numpy()
                > _DISSENT_LOG_ODDS
            )
    if added := list(compress(names, own)):
        theirs = feedback.select(own[feedback.annotator])
        labels = representation[theirs.mentioned_items()], theirs.compact()
        head = opened.head.add_members(*labels, prior)
        head = head.replaced(raters=opened.head.raters_with(head, *labels))
        places = opened.annotators | {name: at for at, name in enumerate(added, len(opened.members))}
        adapted = RewardModel(model.backbone, head, "annotator", opened.members + added, places)
    others = clusters if clusters and model.member_kind == "cluster" else dict.fromkeys(names, 0)
    adapted.annotators = adapted.annotators | {name: others[name] for name in compress(names, ~own)}
    adapted.clusters = clusters
    return adapted


def _began_pooled(model: RewardModel) -> bool:
    return model.member_kind == "population" or (
        model.members[0] == EVERYONE and EVERYONE not in model.annotators
    )


def _log_bayes_factors(scorer: Scorer, pairs: Pairs, prior: Prior) -> Tensor:
    """By Laplace's method, for weights drawn from `prior` against weights fixed at its mean: [members]."""
    (mean, covariance), members = prior, int(pairs.member.max()) + 1
    modes = scorer.mode(mean.expand(members, -1), pairs, prior)
    losses = scorer.likelihood.comparison_loss(scorer.margins(modes, pairs), pairs.win) * pairs.weight
    gain = -pairs.member.bincount(losses) - scorer.log_likelihoods(mean[None], pairs, members)[:, 0]
    surprise = (torch.linalg.solve(covariance, (modes - mean).T).T * (modes - mean)).sum(-1)
    narrowing = torch.eye(len(mean)) + covariance @ scorer.hessians(modes, pairs)
    return gain - (surprise + narrowing.logdet()) / 2


def cluster_centres(model: RewardModel) -> tuple[Tensor, Tensor]:
    """Each cluster's weights [clusters, k], the mean of its annotators', and its size [clusters]."""
    assert model.clusters
    cluster = torch.tensor(list(model.clusters.values()))
    weights = model.head.weights()[[model.annotators[name] for name in model.clusters]]
    sizes = cluster.bincount()
    centres = weights.new_zeros(len(sizes), weights.shape[1]).index_add_(0, cluster, weights)
    return centres / sizes.clamp(min=1)[:, None], sizes


def cluster_log_odds(
    model: RewardModel, representation: Representation, pairs: Pairs, members: int
) -> Tensor:
    """One E step for the `members` of `pairs`, up to a constant for each: [members, clusters]."""
    centres, sizes = cluster_centres(model)
    return model.head.scorer(representation).log_likelihoods(centres, pairs, members) + sizes.log()

"""People come, come back with more labels, and leave. The model that is given never changes."""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import reduce

import numpy as np
import torch

from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import owned_by, record_keys, trained_keys
from hetrlhf.models.head import Head
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.reward.history import History, Labels
from hetrlhf.models.reward.model import RewardModel
from hetrlhf.models.reward.newcomers import belief, cluster_log_odds, open_to_newcomers, with_newcomers
from hetrlhf.models.scorer import Prior

# A person's training labels are gone, so they count as these odds for the cluster that they gave.
_HOME_LOG_ODDS = math.log(100)


@torch.no_grad()
def with_labels(model: RewardModel, tables: Iterable[Labels]) -> tuple[RewardModel, int]:
    """A model that has learned these labels too, and how many records training had counted already.

    Each person is fitted again on all their labels since training, so it does not matter how those are
    spread over sittings. Nobody else's scores change.
    """
    given = list(tables)
    names = {name for table in given for name in np.unique(table.annotator).tolist()}
    history = reduce(History.with_labels, given, _with_starts(model, names))
    trained = np.setdiff1d(history.keys[:0] if model.trained is None else model.trained, history.keys, True)
    adapted, starts, counted = model, history.starts, 0
    learned: list[Labels] = []
    for labels in _in_stages(model, history.labels_of(names)):
        counted += int((seen := np.isin(record_keys(labels.feedback()), trained)).sum())
        if not seen.all():
            if learned:  # comparisons go on from what the ratings taught
                starts = starts | _beliefs(adapted, set(learned[-1].annotator.tolist()))
            learned.append(labels.select(~seen))
            adapted = _refitted(adapted, learned[-1], starts, history.homes)
    if not learned:
        return model, counted
    if len(learned) > 1 and (new := ~np.isin(learned[0].annotator, list(history.starts))).any():
        adapted.head = _with_offsets(adapted, learned[0].select(new))
    keys = np.concatenate([history.keys, *(trained_keys(own.feedback()) for own in (*learned, *given))])
    adapted.history, adapted.origin = replace(history, keys=np.setdiff1d(keys, trained)), model.identity()
    adapted.trained = None if model.trained is None else np.union1d(trained, keys)
    return adapted, counted


@torch.no_grad()
def without_people(model: RewardModel, names: Collection[str]) -> RewardModel:
    """A model that holds neither these people's ids, nor their own weights, nor their records."""
    left = _without_members(model, names, erased=True)
    left.trained = None if model.trained is None else model.trained[~owned_by(model.trained, names)]
    left.history, left.origin = model.history.without(names), model.identity()
    return left


def own_member(model: RewardModel, name: str) -> int | None:
    """The member that scores for this annotator and for nobody else, if there is one."""
    member = model.annotators.get(name)
    personal = model.member_kind == "annotator" and member is not None and model.members[member] == name
    return member if personal else None


def _with_starts(model: RewardModel, names: set[str]) -> History:
    """The history, with what training left for those of these people who now come back for the first time."""
    history = model.history
    returning = sorted((names & model.annotators.keys()) - history.people)
    starts = _beliefs(model, returning)
    homes = {name: model.clusters[name] for name in returning if name in (model.clusters or ())}  # type: ignore[index]
    return replace(history, starts=history.starts | starts, homes=history.homes | homes)


def _beliefs(model: RewardModel, names: Iterable[str]) -> dict[str, Prior]:
    """About the weights of those of these people who have their own."""
    members = {name: member for name in names if (member := own_member(model, name)) is not None}
    if not members or model.head.opened() is not model.head:  # then everyone had one reward
        return {}
    prior, table = open_to_newcomers(model)[1], model.head.weights()
    return {name: (table[at].clone(), belief(model, prior, at)) for name, at in members.items()}


def _in_stages(model: RewardModel, tables: Iterable[Labels]) -> list[Labels]:
    """Any ratings that the model can learn as they are, and then all the rest as comparisons."""
    rated = model.head.raters is not None
    ratings: list[Labels] = []
    pairs: list[Labels] = []
    for table in tables:
        if rated and table.kind == "ratings" and model.member_kind != "cluster":
            ratings.append(table)
        else:
            pairs.append(table.comparisons(rated))
    stages = [reduce(Labels.joined, own) for own in (ratings, pairs) if own]
    parts = getattr(model.backbone, "parts", None)
    return [replace(own, texts=replace(own.texts, parts=parts)) for own in stages if len(own.annotator)]


def _refitted(
    model: RewardModel, labels: Labels, starts: dict[str, Prior], homes: dict[str, int]
) -> RewardModel:
    """Those with `starts` go on from there, and the others join afresh."""
    adapted, started = model, np.isin(labels.annotator, list(starts))
    if not started.all():
        later = labels.select(~started)
        fresh = _reopened(model, set(later.annotator.tolist()), homes)
        adapted = with_newcomers(fresh, later.texts, later.feedback())
    head = adapted.head
    for name in np.unique(labels.annotator[started]).tolist():
        head = _revised(head, adapted.annotators[name], labels.select(labels.annotator == name), starts[name])
    adapted = adapted.with_head(head)
    if (housed := np.isin(labels.annotator, list(homes))).any():
        _move_between_clusters(model, adapted, labels.select(housed), homes)
    return adapted


def _reopened(model: RewardModel, names: set[str], staying: Collection[str]) -> RewardModel:
    """The model from before these people joined; those `staying` were in training."""
    known = (names & model.annotators.keys()).difference(staying)
    return _without_members(model, known, erased=False) if known else model


def _without_members(model: RewardModel, names: Collection[str], erased: bool) -> RewardModel:
    dropped = {own_member(model, name) for name in names}
    kept = [member for member in range(len(model.members)) if member not in dropped]
    annotators = {name: member for name, member in model.annotators.items() if name not in names}
    clusters = model.clusters and {name: own for name, own in model.clusters.items() if name not in names}
    if not kept or (model.clusters and not clusters):
        raise InputError("nobody would be left in this run; delete its folder instead")
    head, place = model.head, {member: at for at, member in enumerate(kept)}
    if erased and model.member_kind in ("annotator", "cluster"):
        head = head.keeping_only(kept)
    elif len(kept) < head.count:
        head = head.select(kept, head.member_shares()[kept])
    annotators = {name: place.get(member, member) for name, member in annotators.items()}
    members = [model.members[member] for member in kept]
    return RewardModel(model.backbone, head, model.member_kind, members, annotators, clusters)


def _revised(head: Head, member: int, labels: Labels, start: Prior) -> Head:
    """The member keeps their offset and noise, which stand in for a newcomer's meanwhile."""
    rows = list(range(head.count))
    rows[member] = head.count
    raters = head.raters and head.raters.rows(torch.tensor([*range(head.count), member]))
    added = head.replaced(raters=raters).add_members(labels.texts, labels.feedback(), start)
    return added.replaced(raters=None).select(rows, head.member_shares()).replaced(raters=head.raters)


def _with_offsets(model: RewardModel, ratings: Labels) -> Head:
    """These newcomers' offsets once more, since comparisons have moved the rewards that they go with."""
    head, feedback = model.head, ratings.feedback()
    members, rows = [model.annotators[name] for name in feedback.annotators], torch.arange(head.count + 1)
    twice = [*range(head.count), *members]
    raters = head.raters_with(head.select(twice, head.member_shares()[twice]), ratings.texts, feedback)
    rows[members], rows[-1] = head.count + torch.arange(len(members)), -1
    return head.replaced(raters=raters and raters.rows(rows))


def _move_between_clusters(
    before: RewardModel, adapted: RewardModel, labels: Labels, homes: dict[str, int]
) -> None:
    feedback = labels.feedback()
    as_trained = before.with_head(before.head)
    as_trained.clusters = (before.clusters or {}) | homes
    if before.member_kind == "cluster":
        as_trained.annotators = as_trained.clusters
    odds = cluster_log_odds(as_trained, labels.texts, Pairs.of(feedback), len(feedback.annotators))
    odds[range(len(odds)), [homes[name] for name in feedback.annotators]] += _HOME_LOG_ODDS
    moved = dict(zip(feedback.annotators, odds.argmax(1).tolist(), strict=True))
    adapted.clusters = (adapted.clusters or {}) | moved
    if adapted.member_kind == "cluster":
        adapted.annotators = adapted.annotators | moved

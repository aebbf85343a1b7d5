"""Each person's reward, from the run and their stored answers. Nothing is held for someone who is away."""

import copy
import threading
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import Keys, owned_by
from hetrlhf.feedback.io.answers import choice
from hetrlhf.feedback.io.stored_answers import COLUMNS
from hetrlhf.feedback.io.tables import Table
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import Feedback
from hetrlhf.models.head import POPULATION
from hetrlhf.models.members import require_exact_ids
from hetrlhf.models.newton import inverse
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.reward import RewardModel
from hetrlhf.models.reward.history import Labels
from hetrlhf.models.reward.newcomers import acquainted, belief, cluster_centres, open_to_newcomers
from hetrlhf.models.reward.people import own_member, with_labels
from hetrlhf.runtime.cache import fingerprint
from hetrlhf.serve.encoder import Encoder
from hetrlhf.serve.pool import Pool
from hetrlhf.serve.store import Answer, Store


@dataclass(frozen=True)
class Person:
    weights: Tensor  # [k]
    covariance: Tensor  # [k, k]
    cluster: int | None


class Rewards:
    """A person's scores are those that `adapt` would give them on the same answers."""

    def __init__(self, model: RewardModel, store: Store, pool: Pool | None) -> None:
        self.store, self.pool, self.encoder = store, pool, Encoder(model)
        self.turn = threading.RLock()
        """Held while a person's answers and weights must agree."""
        identity = model.identity()
        if pool:
            self.texts = self.encoder.keep(pool.feedback)
            model = acquainted(model, self.texts, pool.offered)
        self.model = copy.copy(model)
        self.model.origin = identity
        self.opened, self.prior = open_to_newcomers(self.model)
        self.version = identity + fingerprint(self.opened.head.weights()).hex()

    @torch.no_grad()
    def scores(
        self, feedback: Feedback, annotator: str | None, member: str | None, alpha: float | None
    ) -> list[float]:
        """Of each record's one response: for a person, a cluster or an axis, an alpha, or the population."""
        if sum(each is not None for each in (annotator, member, alpha)) > 1:
            raise InputError("give an annotator, a member or an alpha, and not several")
        items = torch.from_numpy(feedback.items[:, 0])
        if alpha is not None:
            return self.model.aggregated(alpha)(self.encoder.represent(feedback))[items].tolist()
        weights = self._member_weights(member) if annotator is None else self._weights(annotator)
        scorer = self.opened.head.scorer(self.encoder.represent(feedback))
        return scorer.scores(weights[None], items, torch.tensor(0)).tolist()

    @torch.no_grad()
    def person(self, name: str, answers: list[Answer]) -> Person:
        model, labels = copy.copy(self.model), self.labels(name, answers)
        if model.trained is not None:  # everyone else's would only be sorted again
            model.trained = model.trained[owned_by(model.trained, [name])]
        model = with_labels(model, [labels])[0] if labels else model
        opened, cluster = open_to_newcomers(model)[0], (model.clusters or {}).get(name)
        member = opened.annotators.get(name, POPULATION)
        weights = opened.head.weights()[member]
        if own_member(opened, name) is not None:
            return Person(weights, belief(opened, self.prior, member), cluster)
        # They share a member's weights, whose certainty says nothing of how well their own are known.
        precision = inverse(self.prior[1])
        if labels:
            precision += opened.head.scorer(labels.texts).hessians(
                weights[None], Pairs.of(labels.feedback())
            )[0]
        return Person(weights, inverse(precision), cluster)

    def labels(self, name: str, answers: list[Answer]) -> Labels | None:
        """Of the answers that are not skips, if there are any."""
        if not (answers := [answer for answer in answers if answer.choice]):
            return None
        known = self.pool.item_of if self.pool else {}
        items = np.array([known.get(key, -1) for answer in answers for key in answer[:2]])
        if self.pool and items.min() >= 0:
            names, wins = np.full(len(answers), name), np.array([[choice(own.choice)] for own in answers])
            prompts = Keys.of(self.pool.feedback).prompt[self.pool.feedback.item_prompt[items]]
            pairs = np.arange(len(items)).reshape(-1, 2)
            return Labels("comparisons", False, [], names, pairs, wins, prompts, self.texts[items])
        columns = {own: [getattr(answer, own) for answer in answers] for own in COLUMNS[1:]}
        table = Table(
            "the store", columns | {"annotator": [name] * len(answers)}, range(len(answers)), typed=False
        )
        feedback = read_feedback(table)
        return Labels.of(feedback, self.encoder.represent(feedback))

    @cached_property
    def _centres(self) -> dict[str, Tensor]:
        if self.model.member_kind != "annotator" or not self.model.clusters or self.opened is not self.model:
            return {}
        return {str(cluster): own for cluster, own in enumerate(cluster_centres(self.model)[0])}

    def _member_weights(self, member: str | None) -> Tensor:
        model, table = self.model, self.opened.head.weights()
        if member is None:
            return table[POPULATION]
        # A run of personal heads has clusters too, though they are not its members.
        if member not in model.members and (cluster := member.removeprefix("cluster:")) in self._centres:
            return self._centres[cluster]
        return table[min(model.member_index(member), len(table) - 2)]  # one reward for all has one row

    def _weights(self, name: str) -> Tensor:
        if stored := self.store.weights(name, self.version):
            return torch.frombuffer(bytearray(stored), dtype=torch.float32)
        with self.turn:
            if answers := self.store.answers(name):
                weights = self.person(name, answers).weights
                self.store.keep_weights(name, self.version, weights.numpy().tobytes())
                return weights
        require_exact_ids([name], self.model.annotators)
        return self.opened.head.weights()[self.opened.annotators.get(name, POPULATION)]

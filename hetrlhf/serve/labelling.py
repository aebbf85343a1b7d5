"""Which pair a person sees next: what best connects the first labels, or what the reward is least sure of."""

import threading
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from hetrlhf.feedback.records import as_written
from hetrlhf.functional.likelihoods import flattening
from hetrlhf.models.reward.newcomers import cluster_centres
from hetrlhf.models.reward.questions import choose_questions, in_log_odds, left_to_learn, unanswered
from hetrlhf.serve.pool import Pair, Pool
from hetrlhf.serve.rewards import Rewards
from hetrlhf.serve.store import Answer, Store

_PEOPLE_A_PAIR, _OPEN_PAIRS = 8, 60
_JUDGED_ON = 20  # latest answers
_LEAST_ANSWERS, _LITTLE_GAIN = 8, 0.02
_FAVOURITES = 3
_ACTIVE_PEOPLE = 256


class Labelling:
    """Asks, stores and takes back. A subclass chooses the pairs."""

    def __init__(self, pool: Pool, store: Store) -> None:
        self.pool, self.store = pool, store
        self.turn: Any = threading.RLock()
        self._random = np.random.default_rng()

    def next(self, name: str) -> dict[str, Any]:
        """The person's `question`, or None if no pair is left, and their `progress`."""
        with self.turn:
            answers = self.store.answers(name)
            pair, enough = self._choose(name, answers, self.pool.open_to(answers))
            shown = pair and (pair if self._random.random() < 0.5 else (pair[1], pair[0]))
        judged = [own for own in answers if own.choice in ("a", "b") and own.predicted is not None][
            -_JUDGED_ON:
        ]
        progress = {
            "answers": (count := sum(answer.choice is not None for answer in answers)),
            "predicted": sum((own.predicted > 0.5) == (own.choice == "a") for own in judged),  # type: ignore[operator]
            "out_of": len(judged),
            "enough": enough and count >= _LEAST_ANSWERS,
        }
        return {"annotator": name, "question": shown and self.pool.question(shown), "progress": progress}

    def answer(self, name: str, question: str, choice: str) -> dict[str, Any]:
        """Store an answer or a skip, and give what comes `next`."""
        pair = self.pool.pair_of(question)
        with self.turn:
            answers, given = (
                self.store.answers(name),
                self.pool.answer(pair, None if choice == "skip" else choice, None),
            )
            others = [own for own in answers if {*own[:2]} != {*given[:2]}]
            if given[:3] not in (own[:3] for own in answers):
                self.store.add(name, given._replace(predicted=self._chance(name, others, pair)))
                self._changed([own for own in answers if own not in others], [given])
            return self.next(name)

    def undo(self, name: str, question: str) -> dict[str, Any]:
        """Take an answer back, and ask its question again."""
        pair = self.pool.pair_of(question)
        keys = self.pool.keys[list(pair)].tolist()
        with self.turn:
            undone = [own for own in self.store.answers(name) if {*own[:2]} == {*keys}]
            self.store.remove(name, *keys)
            self._changed(undone, [])
            return self.next(name) | {"question": self.pool.question(pair)}

    def forgotten(self) -> None:
        """Drop what was worked out from the answers of someone who has been deleted."""
        raise NotImplementedError

    def summary(self, name: str) -> dict[str, Any]:
        return {"annotator": name, "favourites": [], "cluster": None, "cluster_share": None}

    def _choose(self, name: str, answers: list[Answer], open_pairs: np.ndarray) -> tuple[Pair | None, bool]:
        """The pair to ask, and whether more answers would add little."""
        raise NotImplementedError

    def _chance(self, name: str, answers: list[Answer], pair: Pair) -> float | None:
        return None

    def _changed(self, removed: list[Answer], added: list[Answer]) -> None:
        """Called once the store has these changes."""


class Collecting(Labelling):
    """With no run: each pair goes to several people, drawn so that everyone overlaps with many others."""

    def __init__(self, pool: Pool, store: Store) -> None:
        super().__init__(pool, store)
        self._order = np.random.default_rng(0).permutation(len(pool.pairs))
        self._place = {key: at for at, key in enumerate(pool.pair_keys.tolist())}
        self._answered = self._counts()

    def forgotten(self) -> None:
        self._answered = self._counts()

    def _choose(self, name: str, answers: list[Answer], open_pairs: np.ndarray) -> tuple[Pair | None, bool]:
        places = self._order[open_pairs[self._order]]
        if not len(places):
            return None, False
        wanted = places[self._answered[places] < _PEOPLE_A_PAIR]
        place = self._random.choice((wanted if len(wanted) else places)[:_OPEN_PAIRS])
        return tuple(self.pool.pairs[place].tolist()), False

    def _counts(self) -> np.ndarray:
        """How many people have answered each pair; last, those no longer on offer: [pairs + 1]."""
        counts = np.zeros(len(self.pool.pairs) + 1, int)
        for key_a, key_b, people in self.store.answered_pairs():
            counts[self._place_of(key_a, key_b)] += people
        return counts

    def _changed(self, removed: list[Answer], added: list[Answer]) -> None:
        for change, answers in ((-1, removed), (1, added)):
            for answer in answers:
                self._answered[self._place_of(*answer[:2])] += change * bool(answer.choice)

    def _place_of(self, *keys: int) -> int:
        return self._place.get(int(np.array(keys).sum()), -1)


class Learning(Labelling):
    """With a run: each answer updates the person, and the next pair is the one that `ask` would pick."""

    def __init__(self, pool: Pool, store: Store, rewards: Rewards) -> None:
        super().__init__(pool, store)
        self.rewards, self.turn = rewards, rewards.turn
        scorer = rewards.opened.head.scorer(rewards.texts)
        self._in_log_odds = partial(in_log_odds, scorer, items=len(rewards.texts))
        self._person = lru_cache(_ACTIVE_PEOPLE)(lambda name, answers: rewards.person(name, list(answers)))

    def forgotten(self) -> None:
        self._person.cache_clear()

    @torch.no_grad()
    def summary(self, name: str) -> dict[str, Any]:
        """The responses that they like most, set against the others to the same prompt, and their cluster."""
        with self.turn:
            person = self._person(name, tuple(self.store.answers(name)))
        feedback, rewards = self.pool.feedback, self._in_log_odds(person.weights)[1].numpy()
        prompt = feedback.item_prompt
        lead = rewards - (np.bincount(prompt, rewards) / np.bincount(prompt).clip(1))[prompt]
        best = {feedback.responses[item]: item for item in np.argsort(-lead)[:100][::-1]}.values()
        favourites = [
            {
                "prompt": as_written(feedback.prompts[prompt[item]]),
                "response": as_written(feedback.responses[item]),
            }
            for item in sorted(best, key=lambda item: -lead[item])[:_FAVOURITES]
        ]
        found = super().summary(name) | {"favourites": favourites, "cluster": person.cluster}
        if person.cluster is not None:
            sizes = cluster_centres(self.rewards.model)[1]
            found["cluster_share"] = float(sizes[person.cluster] / sizes.sum())
        return found

    @torch.no_grad()
    def _choose(self, name: str, answers: list[Answer], open_pairs: np.ndarray) -> tuple[Pair | None, bool]:
        person, model = self._person(name, tuple(answers)), self.rewards.model
        basis, rewards = self._in_log_odds(person.weights)
        left = left_to_learn(basis, torch.from_numpy(self.pool.pairs), rewards, person.covariance)
        pairs = self.pool.pairs[open_pairs]
        if name in model.annotators:
            pairs = unanswered(pairs, self.pool.feedback, name, model.answered)
        if not len(pairs):
            return None, True
        chosen = choose_questions(basis, torch.from_numpy(pairs), rewards, person.covariance, 1)[0]
        return tuple(pairs[int(chosen)].tolist()), left < _LITTLE_GAIN

    @torch.no_grad()
    def _chance(self, name: str, answers: list[Answer], pair: Pair) -> float:
        person = self._person(name, tuple(answers))
        basis, rewards = (own[pair[0]] - own[pair[1]] for own in self._in_log_odds(person.weights))
        return float((rewards * flattening(basis @ person.covariance @ basis)).sigmoid())

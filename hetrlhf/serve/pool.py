"""The responses that people are asked to compare, and the pairs of them on offer."""

from typing import Any

import numpy as np
import orjson

from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import Keys
from hetrlhf.feedback.records import Feedback, Prompt, as_written
from hetrlhf.models.reward.questions import offered_pairs
from hetrlhf.serve.store import Answer

_MOST_PAIRS = 20_000  # choosing among them takes a few milliseconds
_RESTED_QUESTIONS = 3

Pair = tuple[int, int]
"""Two of the pool's items, in the order shown."""


class Pool:
    def __init__(self, feedback: Feedback) -> None:
        self.feedback, self.offered = feedback, offered_pairs(feedback, _MOST_PAIRS)
        self.pairs: np.ndarray = self.offered.items
        self.keys = Keys.of(feedback).item
        self.item_of = {key: item for item, key in enumerate(self.keys.tolist())}
        self.pair_keys = self.keys[self.pairs].sum(axis=1)

    def open_to(self, answers: list[Answer]) -> np.ndarray:
        """The pairs that are not answered or skipped, less those with a text just seen: [pairs] bool."""
        seen = np.array([answer[:2] for answer in answers], np.int64).reshape(-1, 2)
        unanswered = ~np.isin(self.pair_keys, seen.sum(axis=1))
        rested = unanswered & ~np.isin(self.keys, seen[-_RESTED_QUESTIONS:])[self.pairs].any(axis=1)
        return rested if rested.any() else unanswered

    def question(self, pair: Pair) -> dict[str, Any]:
        """Its id is made of the texts' hashes, so it outlasts the server."""
        prompt, first, second = map(as_written, self._texts(pair))
        name = self.keys[list(pair)].astype(">i8").tobytes().hex()
        return {"id": name, "prompt": prompt, "response_a": first, "response_b": second}

    def pair_of(self, question: str) -> Pair:
        keys = np.frombuffer(bytes.fromhex(question), ">i8").tolist()
        first, second = (self.item_of.get(key, -1) for key in keys)
        prompts = Keys.of(self.feedback).prompt[self.feedback.item_prompt[[first, second]]]
        if min(first, second) < 0 or first == second or prompts[0] != prompts[1]:
            raise InputError("this question is not in the pool")
        return first, second

    def answer(self, pair: Pair, choice: str | None, predicted: float | None) -> Answer:
        key_a, key_b = self.keys[list(pair)].tolist()
        written = map(as_written, self._texts(pair))
        texts = (own if isinstance(own, str) else orjson.dumps(own).decode() for own in written)
        return Answer(key_a, key_b, choice, predicted, *texts)

    def _texts(self, pair: Pair) -> list[Prompt]:
        feedback = self.feedback
        return [feedback.prompts[feedback.item_prompt[pair[0]]], *(feedback.responses[at] for at in pair)]

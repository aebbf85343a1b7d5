"""Texts to features for many requests at once: one thread runs the backbone on all that is waiting."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

from cachetools import LRUCache

from hetrlhf.feedback.records import Feedback, Prompt
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward import RewardModel

_REMEMBERED_FLOATS = 2**23
_MOST_TEXTS = 1024  # in a batch, so that the first to ask does not wait long for the others

Text = tuple[Prompt, str]


class Encoder:
    def __init__(self, model: RewardModel) -> None:
        self.model = model
        self._pool: dict[Text, Representation] = {}
        self._recent: LRUCache[Text, Representation] = LRUCache(_REMEMBERED_FLOATS // model.backbone.width)
        self._turn, self._worker = threading.Lock(), ThreadPoolExecutor(1)
        self._waiting: SimpleQueue[tuple[list[Text], Future[list[Representation]]]] = SimpleQueue()

    def keep(self, feedback: Feedback) -> Representation:
        """Of a pool's items, which stay known."""
        whole = self.model.backbone.represent(feedback)
        self._pool |= {text: whole[at : at + 1] for at, text in enumerate(_texts(feedback))}
        return whole

    def represent(self, feedback: Feedback) -> Representation:
        """A row for each item. Any thread may call it."""
        texts = _texts(feedback)
        with self._turn:
            known = {text: self._pool.get(text) or self._recent.get(text) for text in texts}
        found = {text: row for text, row in known.items() if row}
        if new := [text for text in known if text not in found]:
            result: Future[list[Representation]] = Future()
            self._waiting.put((new, result))
            self._worker.submit(self._encode_waiting)
            found.update(zip(new, result.result(), strict=True))
        return Representation.joined([found[text] for text in texts])

    def _encode_waiting(self) -> None:
        requests: list[tuple[list[Text], Future[list[Representation]]]] = []
        while not self._waiting.empty() and sum(len(own) for own, _ in requests) < _MOST_TEXTS:
            requests.append(self._waiting.get())
        try:
            self._encode(requests)
        except Exception:  # one request's fault must not fail the others
            for request in requests:
                try:
                    self._encode([request])
                except Exception as error:
                    request[1].set_exception(error)

    def _encode(self, requests: list[tuple[list[Text], Future[list[Representation]]]]) -> None:
        if texts := list(dict.fromkeys(text for own, _ in requests for text in own)):
            batch = self.model.represent_samples([prompt for prompt, _ in texts], [own for _, own in texts])
            rows = {text: batch[[at]] for at, text in enumerate(texts)}  # copies, which outlive the batch
            with self._turn:
                self._recent.update(rows)
            for own, result in requests:
                result.set_result([rows[text] for text in own])


def _texts(feedback: Feedback) -> list[Text]:
    return [
        (feedback.prompts[at], own) for at, own in zip(feedback.item_prompt, feedback.responses, strict=True)
    ]

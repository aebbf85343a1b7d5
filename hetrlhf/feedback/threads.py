"""Conversations of several turns, in which a turn's prompt is all that came before."""

from dataclasses import replace
from typing import Any

import numpy as np

from hetrlhf.feedback.identity import first_alike
from hetrlhf.feedback.messages import Messages, Prompt
from hetrlhf.feedback.records import Feedback

_SHORTEST_TRANSCRIPT = 100  # characters; a shorter plain prompt may begin another by chance


def conversations(feedback: Feedback, most_records: float = np.inf) -> np.ndarray:
    """For each record, the lowest-numbered prompt of its conversation: [records].

    A conversation is a prompt and those that go on from it. One with over `most_records` counts as several.
    """
    prompts, index, sizes = np.unique(feedback.prompt, return_inverse=True, return_counts=True)
    texts: list[Any] = [feedback.prompts[prompt] for prompt in prompts.tolist()]
    labels, label, size = np.empty(len(texts), np.int64), 0, np.int64(0)
    opening: Any = None
    for at in sorted(range(len(texts)), key=lambda at: (isinstance(texts[at], str), texts[at])):
        text = texts[at]
        if not (goes_on := opening and text[: len(opening)] == opening):
            opening = None if isinstance(text, str) and len(text) < _SHORTEST_TRANSCRIPT else text
        if not goes_on or size + sizes[at] > most_records:
            label, size = at, np.int64(0)
        labels[at], size = label, size + sizes[at]
    return prompts[first_alike(labels)][index]


def with_history(rows: Feedback, conversation: np.ndarray, turn: np.ndarray, picked: np.ndarray) -> Feedback:
    """A conversation goes on from its picked reply, or its only one. Each array is [rows]."""
    order = np.lexsort((~picked, turn, conversation))
    opens = np.diff(conversation[order], prepend=-1) != 0
    starts = np.flatnonzero(opens | (np.diff(turn[order], prepend=np.nan) != 0))
    if opens[starts].all():
        return rows
    leaders, sizes = order[starts], np.diff(starts, append=len(order))
    known = picked[leaders] | (sizes == 1)
    histories: list[Messages] = [()]
    before = []
    turns = zip(
        opens[starts].tolist(), rows.prompt[leaders].tolist(), rows.items[leaders, 0].tolist(), strict=True
    )
    said: Messages = ()
    for (first, prompt, item), went_on in zip(turns, known.tolist(), strict=True):
        said = () if first else said
        if said:
            histories.append(said)
        before.append(len(histories) - 1 if said else 0)
        said = (
            (*_continued(said, rows.prompts[prompt]), ("assistant", rows.responses[item])) if went_on else ()
        )
    history = np.empty(len(order), np.int64)
    history[order] = np.repeat(before, sizes)

    numbers: dict[Prompt, int] = {}
    first, index = _in_order(history * len(rows.prompts) + rows.prompt)
    asked = zip(history[first].tolist(), rows.prompt[first].tolist(), strict=True)
    texts = (_continued(histories[h], rows.prompts[p]) if h else rows.prompts[p] for h, p in asked)
    prompt = np.array([numbers.setdefault(text, len(numbers)) for text in texts])[index]
    first, items = _in_order(prompt * len(rows.responses) + rows.items[:, 0])
    old = rows.items[first, 0]
    rows = replace(
        rows,
        prompts=list(numbers),
        responses=[rows.responses[item] for item in old.tolist()],
        item_prompt=prompt[first],
        features={name: values[old] for name, values in rows.features.items()},
        prompt=prompt,
        items=items[:, None],
        memo={},
    ).noting("A later turn's prompt is the conversation so far, with the replies that were picked.")
    lost = (~known[:-1] & ~opens[starts][1:]).sum()
    return rows.noting(f"{lost:,} turns follow one with no picked reply, and start afresh.") if lost else rows


def _continued(history: Messages, prompt: Prompt) -> Messages:
    if isinstance(prompt, str):
        return (*history, ("user", prompt))
    return history + tuple(turn for turn in prompt if turn[0] in ("user", "assistant") or turn not in history)


def _in_order(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first position of each distinct key, ascending, and each key's number among those."""
    _, first, index = np.unique(keys, return_index=True, return_inverse=True)
    return np.sort(first), first.argsort().argsort()[index]

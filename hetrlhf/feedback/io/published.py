"""The layouts in which feedback is published, each as `columns` that a user could have written."""

import fnmatch
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from hetrlhf.feedback.io import argilla, cells, label_studio
from hetrlhf.feedback.io.names import A_OR_B, RESPONSES
from hetrlhf.feedback.io.questions import Reshaped
from hetrlhf.feedback.io.tables import Table


@dataclass(frozen=True)
class Layout:
    name: str
    marks: str
    """The columns that tell it. One that begins with `!` must be absent, and `*` stands for any text."""
    columns: dict[str, str] = field(default_factory=dict)
    """Those that the table lacks are passed over."""
    reshape: Callable[[Table, Mapping[str, str]], Reshaped] | None = None
    """For what paths cannot say. It gets the user's `columns`, and gives a table with more of them."""
    closed: bool = False
    """Whether other columns are dropped, so that their numbers are not taken for ratings."""

    def fits(self, names: set[str]) -> bool:
        if not names.isdisjoint(RESPONSES) and not self.columns.keys().isdisjoint(RESPONSES):
            return False
        return all(
            bool(fnmatch.filter(names, mark.lstrip("!"))) != (mark[0] == "!") for mark in self.marks.split()
        )


def _prism_turns(table: Table, _: Mapping[str, str]) -> Reshaped:
    """A conversation's history lists the user's message, and then each reply that they rated."""
    replies = []
    for history in cells.containers(
        table, "conversation_history", table.columns["conversation_history"], list
    ):
        asked, own = None, []
        for entry in history:
            if isinstance(entry, dict) and entry.get("role") == "user":
                asked = entry.get("content")
            else:
                own.append((asked, entry))
        replies.append(own)
    columns = {
        "asked": [[a for a, _ in own] for own in replies],
        "replies": [[r for _, r in own] for own in replies],
    }
    return replace(table, columns=table.columns | columns), {}


def _arena_turns(table: Table, _: Mapping[str, str]) -> Reshaped:
    """The prompts and each side's replies are lists, and the winner is marked in one of three columns."""
    asked, *sides = (cells.containers(table, name, table.columns[name], list) for name in ("prompt", *A_OR_B))
    columns: dict[str, Any] = {name: c for name, c in table.columns.items() if name != "prompt"}
    for name, side in zip(A_OR_B, sides, strict=True):
        table.refuse(np.array([*map(len, asked)]) != [*map(len, side)], f"'{name}' must answer each prompt")
        columns[name] = [
            [
                message
                for question, reply in zip(*own, strict=True)
                for message in (
                    {"role": "user", "content": question},
                    {"role": "assistant", "content": reply or ""},
                )
            ]
            for own in zip(asked, side, strict=True)
        ]
    outcomes = np.array(["model_a", "model_b", "tie"])
    marks = np.array([cells.numbers(table, f"winner_{each}", required=True) for each in outcomes])
    table.refuse(((marks == 1).sum(axis=0) != 1) | (marks.sum(axis=0) != 1), "one 'winner_' column must be 1")
    return replace(table, columns=columns | {"choice": outcomes[marks.argmax(axis=0)].tolist()}), {}


def _each_rater(table: Table, _: Mapping[str, str]) -> Reshaped:
    """Where HelpSteer gives every rater's numbers, each attribute is a list."""
    listed = cells.mostly(table.columns["helpfulness"], lambda cell: cells.container(cell, list)[0])
    return table, {name: f"{name}[]" for name in _ATTRIBUTES.split() if listed}


_ATTRIBUTES = "helpfulness correctness coherence complexity verbosity"
_TURNS = list(product(enumerate(("first", "second", "third", "fourth")), "abcd"))
_ARENA = {"response_a": "conversation_a", "response_b": "conversation_b", "choice": "winner", "turn": "turn"}
_WORKERS = "normal_worker_annotations[].{0}+expert_worker_annotations[].{0}"
_HELPSTEER_2 = {"response_a": "response_1", "response_b": "response_2"}
_HELPSTEER_3 = {"prompt": "context", "response_a": "response1", "response_b": "response2"}
_STRENGTH = "-3..3|-100=skip"  # -100 says that neither response is valid

LAYOUTS = (
    Layout("a Label Studio export", "data annotations", reshape=label_studio.nested, closed=True),
    Layout("a Label Studio export", "annotation_id annotator lead_time !chosen", reshape=label_studio.flat),
    Layout("an Argilla export", "fields responses", reshape=argilla.nested, closed=True),
    Layout("an Argilla export", "*.responses *.responses.users", reshape=argilla.flat, closed=True),
    Layout("an Argilla export", "external_id *_suggestion", reshape=argilla.version_1, closed=True),
    Layout(
        "Chatbot Arena battles",
        "conversation_a conversation_b judge_hash",
        _ARENA | {"annotator": "judge_hash"},
    ),
    Layout(
        "Chatbot Arena or MT-Bench battles", "conversation_a conversation_b", _ARENA | {"annotator": "judge"}
    ),
    Layout(
        "Chatbot Arena battles",
        "prompt response_a response_b winner_model_a winner_model_b winner_tie !choice",
        reshape=_arena_turns,
    ),
    Layout(
        "Chatbot Arena battles",
        "response_a response_b model_a winner !choice",
        {"choice": "winner", "annotator": "judge"},
    ),
    Layout(
        "PRISM utterances",
        "user_id user_prompt model_response score",
        {"prompt": "user_prompt", "response": "model_response", "annotator": "user_id", "score": "score"}
        | {"conversation": "conversation_id", "turn": "turn", "picked": "if_chosen"},
        closed=True,
    ),
    Layout(
        "PRISM conversations",
        "user_id conversation_history",
        {"prompt": "asked[]", "response": "replies[].content", "annotator": "user_id"}
        | {"score": "replies[].score", "turn": "replies[].turn", "picked": "replies[].if_chosen"},
        _prism_turns,
        closed=True,
    ),
    Layout(
        "Community Alignment",
        "first_turn_prompt first_turn_response_a first_turn_preferred_response",
        {
            "prompt": "+".join(f"{turn}_turn_prompt" for (_, turn), _ in _TURNS),
            "response": "+".join(f"{turn}_turn_response_{letter}" for (_, turn), letter in _TURNS),
            "picked": "+".join(f"{turn}_turn_preferred_response" for (_, turn), _ in _TURNS),
            "turn": "+".join(f"'{number}'" for (number, _), _ in _TURNS),
            "annotator": "annotator_id",
        },
        closed=True,
    ),
    Layout(
        "MultiPref",
        "text completion_a completion_b *_worker_annotations",
        {"prompt": "text", "response_a": "completion_a", "response_b": "completion_b"}
        | {"annotator": _WORKERS.format("evaluator"), "choice": _WORKERS.format("overall_pref")},
    ),
    Layout("HelpSteer ratings", f"prompt response {_ATTRIBUTES}", reshape=_each_rater),
    *(
        Layout("HelpSteer2 preferences", f"response_1 response_2 {mark}", _HELPSTEER_2 | {"choice": choice})
        for mark, choice in (
            ("all_preferences_unprocessed", f"all_preferences_unprocessed[].strength:{_STRENGTH}"),
            ("three_most_similar_preferences", f"three_most_similar_preferences[].strength:{_STRENGTH}"),
            ("preference_statement", f"preference_strength:{_STRENGTH}"),
        )
    ),
    *(
        Layout(
            "HelpSteer3 preferences", f"context response1 response2 {mark}", _HELPSTEER_3 | {"choice": choice}
        )
        for mark, choice in (
            ("individual_preference", f"individual_preference[].score:{_STRENGTH}"),
            ("overall_preference", f"overall_preference:{_STRENGTH}"),
        )
    ),
    *(
        layout
        for name, column in (("ShareGPT conversations", "conversations"), ("chat messages", "messages"))
        for layout in (
            Layout(name, f"{column} chosen rejected !prompt", {"prompt": column}),
            Layout(name, f"{column} !prompt", {"response": column}),
        )
    ),
)

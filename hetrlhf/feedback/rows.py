"""Chunks with our columns, gathered into `Feedback`."""

import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.io import cells, dialogues, layouts
from hetrlhf.feedback.io.features import Features
from hetrlhf.feedback.io.names import A_OR_B, RESPONSES
from hetrlhf.feedback.io.tables import Coded, Table, missing_column
from hetrlhf.feedback.messages import Prompt
from hetrlhf.feedback.mixed import mixed
from hetrlhf.feedback.rankings import grouped
from hetrlhf.feedback.records import (
    ANONYMOUS,
    PADDING,
    TEST,
    TRAIN,
    UNSPLIT,
    VALIDATION,
    Feedback,
    Kind,
)
from hetrlhf.feedback.threads import with_history

_SAMPLED_IDS = 200
_SPLIT = cells.one_of(
    dict.fromkeys(("train", "training"), TRAIN)
    | dict.fromkeys(("validation", "valid", "val", "dev", "eval", "valid1", "valid2"), VALIDATION)
    | dict.fromkeys(("test", "testing"), TEST),
    "train, validation or test",
)
_RECORD_ARRAYS = ("prompt", "items", "annotator", "split", "sided")
_OUTCOME = "__outcome"
_MIXABLE = {"comparisons", "rankings", "demonstrations", "mixed"}
_VALUE_COLUMN = {"rankings": "rank", "opinions": "probability"}


class Rows:
    """Gathers chunks as numbers, so that each distinct text is held once."""

    def __init__(self, axes: list[str], features: Features, responses_only: bool) -> None:
        self.axes, self.features, self.responses_only = axes, features, responses_only
        self.kind: Kind | None = None
        self.prompts: dict[Prompt, int] = defaultdict(count().__next__)
        self.items: dict[tuple[int, str, int], int] = defaultdict(count().__next__)
        self.annotators: dict[str | None, int] = defaultdict(count().__next__, {None: ANONYMOUS})
        self.spellings: dict[str, str] = {}
        self.arrays: dict[str, list[np.ndarray]] = defaultdict(list)
        self.values: list[dict[str, np.ndarray]] = []
        self.places: list[Table] = []
        self.unread: set[str] = set()
        self.spare: dict[str, frozenset[str]] = {}
        self.notes: dict[str, None] = {}
        self.left_out: Counter[str] = Counter()
        self.files: dict[str, int] = defaultdict(count().__next__)
        self.conversations: dict[Any, int] = defaultdict(count().__next__)
        self.unordered = False
        self.chunk = 0
        """Counts the source's chunks, each of which may be added in parts."""
        self.kinds: list[tuple[Kind, int]] = []  # of each part, with its chunk

    def add(self, table: Table) -> None:
        """Nothing is kept of a table that has bad rows, so that it can be added again without them."""
        if len(table):
            self._add_rows(table)
        self.left_out += table.left_out

    def _add_rows(self, table: Table) -> None:
        if self.features.names and table.columns.keys().isdisjoint(RESPONSES):
            raise InputError(
                f"{table.name}: features describe responses, and it has no column of those (chosen and "
                "rejected, response_a and response_b, or response); with no backbone, ids will do for texts"
            )
        kind, sides = layouts.layout_of(table, self.responses_only)
        variants = [self.features.add(table, side) for side in sides]
        if taken := {column for side in sides for column in self.features.columns(table, side)}:
            table = replace(
                table, columns={name: c for name, c in table.columns.items() if name not in taken}
            )
            kind, sides = layouts.layout_of(table, self.responses_only)
        if self.kind not in (None, kind) and not {self.kind, kind} <= _MIXABLE:
            raise table.error(
                0, f"these rows hold {kind}, but those of {self.places[0].name} hold {self.kind}"
            )
        prompts, responses, notes = dialogues.texts(table, sides)
        names = _optional(table, "annotator", cells.identifier, None)
        nameless = names.array(lambda name: name is None)
        if "annotator" in table.columns and responses and nameless.any():
            if kind in _VALUE_COLUMN and not table.spread:
                table.refuse(nameless, "'annotator' is missing")
            blank = np.all([nameless, *(side.array(len) == 0 for side in responses)], axis=0)
            table.refuse(blank, "no annotator and no response: remove totals and rows of units")
        values = self._values(table, kind, sides)
        arrays = {"split": _optional(table, "split", _SPLIT, UNSPLIT).array().astype(np.int8)}
        arrays |= self._threads(table, sides)

        parted = bool(self.kinds) and self.kinds[-1][1] == self.chunk  # its rows are then out of order
        self.kind = kind if self.kind in (None, kind) and not parted else "mixed"
        self.kinds.append((kind, self.chunk))
        self.unordered |= kind == "rankings" and layouts.is_choice_of_one(table)
        self.notes |= dict.fromkeys([*table.notes, *notes])
        if kind == "demonstrations":
            self.unread |= table.columns.keys() & _VALUE_COLUMN.values()
        if "annotator" not in table.columns:
            for name in table.columns.keys() - {"prompt", "choice", "split", "__picked", "__turn", *sides}:
                self.spare.setdefault(name, _first_ids(table.columns[name]))
        arrays["prompt"] = prompts.array(self.prompts.__getitem__)
        arrays["items"] = self._items(arrays["prompt"], responses, variants)
        arrays["annotator"] = names.array(self._annotator)
        arrays["sided"] = np.full(len(table), sides == A_OR_B)
        for name, array in arrays.items():
            self.arrays[name].append(array)
        self.values.append(values)
        self.places.append(replace(table, columns={}))

    def _annotator(self, name: str | None) -> int:
        """An accent may be one character or two. Either way it is one id, written as it first was."""
        return self.annotators[name and self.spellings.setdefault(unicodedata.normalize("NFC", name), name)]

    def _threads(self, table: Table, sides: tuple[str, ...]) -> dict[str, np.ndarray]:
        """Each row's conversation, or 0 for none; its turn; and whether the conversation went on from it."""
        conversation, turn = np.zeros(len(table), np.int64), np.zeros(len(table))
        if len(sides) == 1 and "__conversation" in table.columns:
            ids = cells.convert(table, "__conversation", cells.identifier)
            table.refuse(ids.array(lambda name: name is None), "'conversation' is missing")
            conversation = 1 + ids.array(self.conversations.__getitem__)
        elif len(sides) == 1 and table.spread:
            conversation = ((1 + self.files[table.name]) << 40) + np.asarray(table.numbers)
        if conversation.any() and "__turn" in table.columns:
            turn = cells.numbers(table, "__turn", required=True)
        picked = table.columns.get("__picked", np.zeros(len(table))) if len(sides) == 1 else turn
        return {"conversation": conversation, "turn": turn, "picked": picked == 1}

    def _items(self, prompt: np.ndarray, responses: list[Coded], variants: list[np.ndarray]) -> np.ndarray:
        """[rows, sides]. Items are numbered as they come row by row, however the file was cut into chunks."""
        texts: list[str] = []
        text = np.empty((len(prompt), len(responses)), np.int64)
        for at, side in enumerate(responses):
            text[:, at] = side.codes + len(texts)
            texts += side.values
        variant = np.array(variants, np.int64).T.ravel()
        keys = (prompt[:, None] * len(texts) + text).ravel()
        if variant.any():
            keys = np.unique(keys, return_inverse=True)[1] * (variant.max() + 1) + variant
        _, first, index = np.unique(keys, True, True)
        order, items = first.argsort(), np.empty_like(first)
        parts = (
            part[first[order]].tolist() for part in (prompt.repeat(len(responses)), text.ravel(), variant)
        )
        items[order] = [self.items[own, texts[at], values] for own, at, values in zip(*parts, strict=True)]
        return items[index].reshape(text.shape)

    def _values(self, table: Table, kind: Kind, response_columns: tuple[str, ...]) -> dict[str, np.ndarray]:
        if response_columns == A_OR_B:
            return {_OUTCOME: table.columns.get("choice", Coded.constant(0.5, len(table))).array(float)}
        if kind == "comparisons":
            return {_OUTCOME: np.ones(len(table))}
        if kind == "rankings" and layouts.is_choice_of_one(table):
            return {_OUTCOME: np.where(table.columns["__picked"] == 1, 1.0, 2.0)}
        if kind in _VALUE_COLUMN:
            return {_OUTCOME: cells.numbers(table, _VALUE_COLUMN[kind], required=True)}
        if kind == "prompts":
            return {}
        if self.responses_only:
            return layouts.verdicts(table)
        for axis in self.axes:
            if axis not in table.columns:
                raise missing_column(table, axis)
        axes = self.axes or layouts.axes_of(table)
        return {axis: cells.numbers(table, axis, required=False) for axis in axes}

    def feedback(self, source: str) -> Feedback:
        """One record a row."""
        notes = [*self.notes, *(f"Left out {rows:,} rows: {why}." for why, rows in self.left_out.items())]
        if self.kind is None:
            raise InputError(". ".join([f"{source} is empty: it has no rows", *notes[-1:]]))
        arrays: dict[str, Any] = {name: self._joined(name) for name in _RECORD_ARRAYS}
        names = list(dict.fromkeys(name for chunk in self.values for name in chunk))
        if self.kind == "mixed":  # the axes, and then one column for wins and ranks
            names = [name for name in names if name != _OUTCOME and not self.responses_only]
            self._require_ratings()
        outcome = self.kind == "mixed"
        values = np.full((len(arrays["prompt"]), len(names) + outcome), np.nan)
        start = 0
        for place, chunk in zip(self.places, self.values, strict=True):
            for name, column in chunk.items():
                if name in names or name == _OUTCOME:
                    values[start : start + len(place), [*names, _OUTCOME].index(name)] = column
            start += len(place)
        if self.responses_only and self.kind == "demonstrations" and names:
            least = list(map(_least_liked, values.T))
            # In a folder, a file without ratings holds plain demonstrations.
            plain = np.repeat([not chunk for chunk in self.values], list(map(len, self.places)))
            arrays["liked"] = (values >= least).any(axis=1) | plain
            arrays["liked_if"] = " or ".join(
                "it was picked" if name == "picked" else f"its '{name}' is at least {bar:g}"
                for name, bar in zip(names, least, strict=True)
            )
            names, values = [], values[:, :0]
        rated = self.kind == "demonstrations" and bool(names)
        return Feedback(
            kind="ratings" if rated else self.kind,
            prompts=list(self.prompts),
            responses=[response for _, response, _ in self.items],
            item_prompt=np.array([prompt for prompt, _, _ in self.items], np.int64),
            features=self.features.arrays([variant for _, _, variant in self.items]),
            annotators=[name for name in self.annotators if name is not None],
            values=values,
            rows=np.broadcast_to(np.arange(len(values))[:, None], arrays["items"].shape),
            axes=names if rated or outcome else [],
            unread=tuple(sorted(self.unread)),
            spare=self.spare,
            unordered=self.unordered,
            source=source,
            notes=tuple(notes),
            **arrays,
        )

    def gathered(self, rows: Feedback) -> Feedback:
        """With each turn's history, and one record for each ranking or opinion."""
        conversation = self._joined("conversation")
        if rows.kind == "mixed":
            return self._mixed(rows, conversation)
        if (turn := self._joined("turn")).any():
            # Rows outside any conversation are each one of their own.
            own = np.where(conversation > 0, conversation, -2 - np.arange(len(rows)))
            rows = with_history(rows, own, turn, self._joined("picked"))
        return grouped(rows, conversation, self._error) if rows.kind in _VALUE_COLUMN else rows

    def _mixed(self, rows: Feedback, conversation: np.ndarray) -> Feedback:
        """Rankings among other kinds count as the comparisons that they imply."""
        if (turns := self._joined("turn")).any():
            raise self._error(
                int(turns.argmax()), "a table that numbers its turns cannot mix kinds of feedback"
            )
        kinds, chunks = (np.repeat(own, list(map(len, self.places))) for own in zip(*self.kinds, strict=True))
        place = np.lexsort((np.concatenate([own.numbers for own in self.places]), chunks)).argsort()
        rows = replace(rows, rows=np.where(rows.items == PADDING, PADDING, place[:, None]))
        pairs = replace(rows.comparisons(), unordered=False)
        if len(ranked := np.flatnonzero(kinds == "rankings")):
            own = rows.select(ranked)
            own = replace(own, kind="rankings", items=own.items[:, :1], values=own.values[:, -1:], axes=[])
            pairs = pairs.joined(grouped(own, conversation[ranked], self._error).pairs())
        singles = replace(rows.select(kinds == "demonstrations"), unordered=False).singles()
        return mixed(pairs, singles)

    def _require_ratings(self) -> None:
        for (kind, _), place, values in zip(self.kinds, self.places, self.values, strict=True):
            if kind == "demonstrations" and not (values or self.responses_only):
                raise place.error(0, "this response has no rating or rank, and other rows hold preferences")

    def _joined(self, name: str) -> np.ndarray:
        parts = self.arrays[name]
        if name == "items" and self.kind == "mixed":
            parts = [np.pad(own, ((0, 0), (0, 2 - own.shape[1])), constant_values=PADDING) for own in parts]
        return np.concatenate(parts)

    def _error(self, row: int, cause: str) -> InputError:
        for place in self.places:
            if row < len(place):
                break
            row -= len(place)
        return place.error(row, cause)


def _least_liked(ratings: np.ndarray) -> float:
    """A thumb up; or else the lowest of `ratings` [rows] that is above the middle of their range."""
    levels = np.unique(ratings[~np.isnan(ratings)])
    if np.isin(levels, (-1, 0, 1)).all():
        return 1
    return next(iter(levels[levels > (levels[0] + levels[-1]) / 2]), levels[0])


def _first_ids(column: Any) -> frozenset[str]:
    sample = (cell for cell in islice(column, _SAMPLED_IDS) if isinstance(cell, str | int))
    return frozenset(str(cell).strip() for cell in sample)


def _optional(table: Table, column: str, parse: Any, default: Any) -> Coded:
    if column in table.columns:
        return cells.convert(table, column, parse)
    return Coded.constant(default, len(table))

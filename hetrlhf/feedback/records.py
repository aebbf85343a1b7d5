"""Feedback in columns: distinct texts once, and records that point at them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from hetrlhf.feedback.messages import Message, Prompt, Structured, as_messages

Kind = Literal["comparisons", "rankings", "ratings", "opinions", "demonstrations", "prompts", "mixed"]

UNSPLIT, TRAIN, VALIDATION, TEST = -1, 0, 1, 2
SPLIT_NAMES = {TRAIN: "train", VALIDATION: "validation", TEST: "test"}
ANONYMOUS = -1
PADDING = -1
_BY_RECORD = ("prompt", "annotator", "items", "values", "split", "rows", "sided", "liked")
_PARTNERS = 8  # of a ranked response, on each side of it; up to 17 responses, that is every pair


@dataclass(frozen=True)
class Feedback:
    """A table of feedback.

    An *item* is a distinct (prompt, response). A *record* is one annotator's judgment of items of one
    prompt. A *prompt group* is a prompt with its items and its records.

    | kind | a record's `items` | its `values` |
    | --- | --- | --- |
    | comparisons | two, in the row's order | one: the first item's share of the win, from 0 to 1 |
    | rankings | the ranked items, in the rows' order | their ranks; lower is better |
    | ratings | one | a rating per axis; NaN where missing |
    | opinions | the items, in the rows' order | the `probability` column as written |
    | demonstrations | one | none |
    | prompts | none | none |
    | mixed | a comparison's two, or else one | a rating per axis, and last a comparison's share of the win |
    """

    kind: Kind
    prompts: list[Prompt]
    responses: list[str]  # [items]
    item_prompt: np.ndarray  # [items] index into prompts
    annotators: list[str]
    prompt: np.ndarray  # [records] index into prompts
    annotator: np.ndarray  # [records] index into annotators, or ANONYMOUS
    items: np.ndarray  # [records, width] index into responses, filled up with PADDING
    values: np.ndarray  # [records, columns] float64; NaN beside PADDING
    split: np.ndarray  # [records] UNSPLIT, TRAIN, VALIDATION or TEST
    rows: np.ndarray  # [records, width] the position in the input of each item's row, or PADDING
    sided: np.ndarray | None = None
    """[records] bool: whether a comparison's items are in the order shown, and not winner first."""
    liked: np.ndarray | None = None
    """[records] bool, in reading responses only: whether each was liked, where the table says so."""
    liked_if: str = ""
    """What counted as liked, in words."""
    unordered: bool = False
    """Whether a ranking's equal ranks say nothing of each other, as when one response of four is picked."""
    axes: list[str] = field(default_factory=list)
    features: dict[str, np.ndarray] = field(default_factory=dict)
    """The table's own numbers, each [items, size] float32. One text with other values is another item."""
    unread: tuple[str, ...] = ()
    """The columns of ranks or probabilities that were ignored, in reading responses only."""
    spare: dict[str, frozenset[str]] = field(default_factory=dict)
    """Without an annotator column: the first values of the other columns, which may hold the ids."""
    source: str = "the data"
    notes: tuple[str, ...] = ()
    """What the user should be told about how the table was read, split or thinned."""
    memo: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)
    """What has been worked out from the texts, shared by every selection of the records."""

    def __len__(self) -> int:
        return len(self.annotator)

    def select(self, records: np.ndarray) -> Self:
        """Keep some records (a mask or indices). Texts and annotators keep their numbers."""
        present = {name: column for name in _BY_RECORD if (column := getattr(self, name)) is not None}
        return replace(self, **{name: column[records] for name, column in present.items()})

    def part(self, split: int) -> Self:
        return self.select(self.split == split)

    @property
    def rated(self) -> bool:
        return bool(self.axes) or self.kind == "ratings"

    def by_kind(self) -> list[Self]:
        """A mixed table's `comparisons` and `singles`, where it has any; any other table as it is."""
        return [*filter(len, (self.comparisons(), self.singles()))] if self.kind == "mixed" else [self]

    def comparisons(self) -> Self:
        """The records of two items or more, as `pairs`. Texts and annotators keep their numbers."""
        if not self.rated and self.kind != "mixed":
            return self.pairs()
        own = self.select((self.items[:, 1:] != PADDING).any(axis=1))
        sides = {name: getattr(own, name)[:, [0, -1]] for name in ("items", "rows")}
        return replace(own, kind="comparisons", values=own.values[:, -1:], axes=[], **sides)

    def singles(self) -> Self:
        """A mixed table's ratings or, in reading responses only, its lone responses."""
        if self.kind != "mixed":
            return self
        own = self.select(self.items[:, 1] == PADDING)
        columns: dict[str, Any] = {
            "items": own.items[:, :1],
            "rows": own.rows[:, :1],
            "values": own.values[:, :-1],
        }
        return replace(own, kind="ratings" if self.axes else "demonstrations", **columns)

    def joined(self, *later: Self) -> Self:
        """These records and then others of the same shape, texts and annotators."""
        names = [name for name in _BY_RECORD if getattr(self, name) is not None]
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(own, name) for own in (self, *later)]) for name in names
        }
        return replace(self, **columns)

    def mentioned_items(self) -> np.ndarray:
        """The distinct items of these records, ascending: the order in which `compact` keeps them."""
        return np.unique(self.items[self.items != PADDING])

    def with_own_items(self) -> tuple[np.ndarray, Self]:
        """`mentioned_items`, and the records with their items numbered among those."""
        kept, items = _renumber(self.items)
        return kept, replace(self, items=items)

    def compact(self) -> Self:
        """Drop the prompts, items and annotators that no record mentions, and renumber the rest."""
        kept_prompts, prompt = _renumber(self.prompt)
        kept_items, items = _renumber(self.items)
        kept_annotators, annotator = _renumber(self.annotator)
        return replace(
            self,
            prompts=[self.prompts[index] for index in kept_prompts],
            responses=[self.responses[index] for index in kept_items],
            item_prompt=np.searchsorted(kept_prompts, self.item_prompt[kept_items]),
            features={name: values[kept_items] for name, values in self.features.items()},
            annotators=[self.annotators[index] for index in kept_annotators],
            prompt=prompt,
            annotator=annotator,
            items=items,
            memo={},
        )

    def annotator_in(self, places: Mapping[str, int], absent: int = ANONYMOUS) -> np.ndarray:
        """The place of each record's annotator, or `absent`: [records]."""
        return np.array([*(places.get(name, absent) for name in self.annotators), absent])[self.annotator]

    def pairs(self) -> Self:
        """Comparisons as they are; a ranking as those that it implies or, if long, a fixed sample."""
        if self.kind != "rankings":
            return self
        sizes = (self.items != PADDING).sum(axis=1)
        found = []
        for group in group_indices(sizes):
            slots = _paired_slots(sizes[group[0]])
            found.append(np.column_stack([group.repeat(len(slots)), np.tile(slots, (len(group), 1))]))
        record, slots = np.hsplit(np.concatenate([np.zeros((0, 3), np.int64), *found]), [1])
        ranks = self.values[record, slots]
        if self.unordered:
            record, slots, ranks = (each[ranks[:, 0] != ranks[:, 1]] for each in (record, slots, ranks))
        wins = (1 + np.sign(ranks[:, 1:] - ranks[:, :1])) / 2
        narrow = replace(self, items=self.items[:, :0], values=self.values[:, :0], rows=self.rows[:, :0])
        items, rows = self.items[record, slots], self.rows[record, slots]
        return replace(narrow.select(record[:, 0]), kind="comparisons", items=items, values=wins, rows=rows)

    def noting(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note))


def as_written(text: Prompt) -> str | list[Message]:
    """A prompt or a response as a table holds it: text, or a list of messages."""
    if isinstance(text, Structured):
        return text.messages
    return text if isinstance(text, str) else as_messages(text)


def group_indices(labels: np.ndarray) -> list[np.ndarray]:
    """The positions of each distinct value of `labels` [n], in ascending order of value."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(labels) else []


def _paired_slots(size: int) -> np.ndarray:
    """Which of a ranking's responses to compare, each equally often: [pairs, 2]."""
    if size <= 2 * _PARTNERS + 1:
        return np.column_stack(np.triu_indices(size, 1))
    generator = np.random.default_rng(size)
    ring = generator.permutation(size)  # rows often come in order of rank
    steps = 1 + generator.choice((size - 1) // 2, _PARTNERS, replace=False)
    return np.concatenate([np.column_stack([ring, np.roll(ring, step)]) for step in steps])


def _renumber(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if 0 <= indices.max(initial=-1) < indices.size:  # counting is then quicker than sorting
        used = np.bincount(indices[indices >= 0]) > 0
        return np.flatnonzero(used), np.where(indices >= 0, used.cumsum()[indices.clip(min=0)] - 1, indices)
    kept = np.unique(indices[indices >= 0])
    return kept, np.where(indices >= 0, np.searchsorted(kept, indices), indices)

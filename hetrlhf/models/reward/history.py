"""The labels that people gave after training, kept so that more can join them. They hold no text."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from hetrlhf.feedback.identity import Keys, owned_by
from hetrlhf.feedback.rankings import implied_rankings
from hetrlhf.feedback.ratings import compared
from hetrlhf.feedback.records import PADDING, UNSPLIT, Feedback, Kind
from hetrlhf.models.representation import Representation
from hetrlhf.models.scorer import Prior

_ROW = "row"


@dataclass(frozen=True)
class Labels:
    """Records of one kind, as in `Feedback`, with each item's features in place of its text."""

    kind: Kind
    unordered: bool
    axes: list[str]
    annotator: np.ndarray  # [records] ids
    items: np.ndarray  # [records, width]
    values: np.ndarray  # [records, columns]
    prompt: np.ndarray  # [items], a hash of each one's prompt
    texts: Representation

    @classmethod
    def of(cls, feedback: Feedback, texts: Representation) -> Self:
        """Of records that all name their annotator."""
        names, prompt = np.array(feedback.annotators), Keys.of(feedback).prompt[feedback.item_prompt]
        records = names[feedback.annotator], feedback.items, feedback.values
        return cls(feedback.kind, feedback.unordered, feedback.axes, *records, prompt, texts)._distinct()

    def select(self, records: np.ndarray) -> Self:
        """Some records, and only their items."""
        items = self.items[records]
        used = np.unique(items[items != PADDING])
        items = np.where(items == PADDING, PADDING, np.searchsorted(used, items))
        own = {"annotator": self.annotator[records], "items": items, "values": self.values[records]}
        return replace(self, **own, prompt=self.prompt[used], texts=self.texts[used])

    def joined(self, later: Self) -> Self:
        moved = np.where(later.items == PADDING, PADDING, later.items + len(self.prompt))
        return replace(
            self,
            annotator=np.concatenate([self.annotator, later.annotator]),
            items=_stacked(self.items, moved, PADDING),
            values=_stacked(self.values, later.values, np.nan),
            prompt=np.concatenate([self.prompt, later.prompt]),
            texts=Representation.joined([self.texts, later.texts]),
        )._distinct()

    def feedback(self) -> Feedback:
        """Its texts are stand-ins that have the real texts' keys."""
        names, annotator = np.unique(self.annotator, return_inverse=True)
        prompts, item_prompt = np.unique(self.prompt, return_inverse=True)
        item, records = self.texts.key.numpy(), np.arange(len(annotator))
        feedback = Feedback(
            self.kind,
            list(map(str, prompts.tolist())),
            list(map(str, item.tolist())),
            item_prompt,
            names.tolist(),
            item_prompt[self.items[:, 0]],
            annotator,
            self.items,
            self.values,
            np.full(len(records), UNSPLIT),
            np.broadcast_to(records[:, None], self.items.shape),
            unordered=self.unordered,
            axes=self.axes,
            features={_ROW: np.arange(len(item))},
            source="the labels",
        )
        return Keys(prompts, item, item).given_to(feedback)

    def comparisons(self, rated: bool = False) -> Self:
        """Those that the records imply. For a run that is `rated`, ratings are paired as its own were."""
        pairs = compared(self.feedback()) if rated else implied_rankings(self.feedback()).pairs()
        annotator, items = np.array(pairs.annotators)[pairs.annotator], pairs.features[_ROW][pairs.items]
        return type(self)("comparisons", False, [], annotator, items, pairs.values, self.prompt, self.texts)

    def _distinct(self) -> Self:
        """The same answer on the same texts counts once, in whatever order they were shown."""
        keys = np.append(self.texts.key.numpy(), 0)[self.items]
        order, values = keys.argsort(axis=1), self.values
        if self.kind == "comparisons":
            values = np.column_stack([values, 1 - values])
        if self.kind != "ratings":
            values = np.take_along_axis(values, order, 1)
        answers = np.nan_to_num(values, nan=np.inf).astype(np.float32).view(np.int32)
        person = np.unique(self.annotator, return_inverse=True)[1]
        said = np.column_stack([person, np.take_along_axis(keys, order, 1), answers])
        return self.select(np.sort(np.unique(said, axis=0, return_index=True)[1]))


@dataclass(frozen=True)
class History:
    tables: tuple[Labels, ...] = ()
    """One for each kind of feedback."""
    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """Those of the model's `trained` keys that came with these labels."""
    starts: dict[str, Prior] = field(default_factory=dict)
    """For people who were in training: what was believed of their weights then."""
    homes: dict[str, int] = field(default_factory=dict)
    """For people who were in training: their cluster then."""

    @property
    def people(self) -> set[str]:
        return {name for table in self.tables for name in np.unique(table.annotator).tolist()}

    def with_labels(self, labels: Labels) -> Self:
        others = []
        for table in self.tables:
            if (table.kind, table.unordered, table.axes) == (labels.kind, labels.unordered, labels.axes):
                labels = table.joined(labels)
            else:
                others.append(table)
        return replace(self, tables=(*others, labels))

    def labels_of(self, names: Collection[str], wanted: bool = True) -> tuple[Labels, ...]:
        """These people's labels or, if they are not `wanted`, everyone else's."""
        theirs = (np.isin(table.annotator, list(names)) == wanted for table in self.tables)
        return tuple(table.select(own) for table, own in zip(self.tables, theirs, strict=True) if own.any())

    def without(self, names: Collection[str]) -> Self:
        return type(self)(
            self.labels_of(names, wanted=False),
            self.keys[~owned_by(self.keys, names)],
            {name: start for name, start in self.starts.items() if name not in names},
            {name: home for name, home in self.homes.items() if name not in names},
        )


def _stacked(first: np.ndarray, second: np.ndarray, filling: float) -> np.ndarray:
    width = max(first.shape[1], second.shape[1])
    padded = [
        np.pad(own, ((0, 0), (0, width - own.shape[1])), constant_values=filling) for own in (first, second)
    ]
    return np.concatenate(padded)

"""Holding records out so that nothing measured on them was seen in training."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.records import (
    ANONYMOUS,
    PADDING,
    TEST,
    TRAIN,
    UNSPLIT,
    VALIDATION,
    Feedback,
    group_indices,
)

FEW_PROMPTS = 20


def splits_by_prompt(feedback: Feedback) -> bool:
    """True: held-out records are about new text. False: they are new judgments of known text."""
    counts = np.bincount(feedback.prompt)
    # Effective, so that one huge prompt among many tiny ones still counts as few.
    return bool(counts.sum() ** 2 >= FEW_PROMPTS * np.square(counts).sum())


def folds(feedback: Feedback, count: int, seed: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (training, held-out) masks over the records, `count` times.

    A pair that joins a held-out vote to a training vote is in neither.
    """
    fold = (_positions(feedback, np.random.default_rng(seed)) * count).astype(int)
    for index in range(count):
        yield (fold != index).all(axis=1), (fold == index).all(axis=1)


def assign_splits(feedback: Feedback, validation_share: float, seed: int = 0) -> Feedback:
    """Give every record a split. Splits that the table names are kept, if it names any `train` row."""
    split = feedback.split.copy()
    if not np.isin(split, (TRAIN, UNSPLIT)).any():
        if (split == TEST).all():
            raise InputError(f"{feedback.source}: every row is a test row, and test rows never train")
        split[split == VALIDATION] = UNSPLIT
        feedback = feedback.noting("No row is marked train, so the validation rows are split again.")
    open_records = np.flatnonzero(split == UNSPLIT)
    if not len(open_records):
        return feedback
    unsplit = feedback.select(open_records)
    held = _positions(unsplit, np.random.default_rng(seed)) < validation_share
    if (split == VALIDATION).any() or held.any(axis=1).all():
        held[:] = False
    training, validation = ~held.any(axis=1), held.all(axis=1)
    if not validation.any():
        training = ~validation
    split[open_records] = np.select([training, validation], [TRAIN, VALIDATION], UNSPLIT)
    unit = "prompt" if splits_by_prompt(unsplit) else "judgment, since prompts are few"
    note = f"Split by {unit}: {training.sum():,} records train and {validation.sum():,} validate."
    if straddling := (split == UNSPLIT).sum():
        note += f" {straddling:,} are left out: each pairs a held-out vote with a training vote."
    return replace(feedback, split=split).select(split != UNSPLIT).noting(note)


def top_annotators(feedback: Feedback, count: int | None, balanced: bool, seed: int = 0) -> Feedback:
    """Appendix J's selection: those with most training records, each cut to the smallest in each split."""
    named = feedback.annotator != ANONYMOUS
    labels = np.bincount(feedback.annotator[named & (feedback.split == TRAIN)])
    available = np.count_nonzero(labels)
    if available < (count or 1):
        raise InputError(f"{feedback.source}: {available} annotators have training rows; {count or 1} needed")
    chosen = np.argsort(-labels, kind="stable")[: count or available]
    kept = np.isin(feedback.annotator, chosen)
    generator = np.random.default_rng(seed)
    for split in (TRAIN, VALIDATION) if balanced else ():
        records = generator.permutation(np.flatnonzero(kept & (feedback.split == split)))
        groups = group_indices(feedback.annotator[records])
        smallest = min(map(len, groups), default=0)
        for group in groups:
            kept[records[group[smallest:]]] = False
    how = ", balanced to the smallest" if balanced else ""
    note = f"Kept the top {len(chosen)} annotators{how}: {(~kept).sum():,} records are left out."
    return feedback.select(kept).noting(note)


def _positions(feedback: Feedback, generator: np.random.Generator) -> np.ndarray:
    """A place in [0, 1) for each side of each record, equal for what must stay together: [records, sides]."""
    if splits_by_prompt(feedback):
        return _spread(feedback.prompt, generator)[:, None]
    # Repeats of a question to the same annotator are one judgment.
    asked = np.column_stack([feedback.annotator, feedback.prompt, np.sort(feedback.items, axis=1)])
    whole = _spread(np.unique(asked, axis=0, return_inverse=True)[1], generator)[:, None]
    if feedback.kind != "comparisons":
        return whole
    vote = (feedback.annotator[:, None] - ANONYMOUS) * (len(feedback.responses) - PADDING) + feedback.items
    vote = np.unique(vote, return_inverse=True)[1].reshape(vote.shape)
    return _spread(vote, generator) if _derived_from_votes(vote, feedback.values) else whole


def _derived_from_votes(vote: np.ndarray, win: np.ndarray) -> bool:
    """Whether pairs were made from agree and disagree votes: a text then recurs, always on one side."""
    uses = np.bincount(vote.ravel())
    wins = np.bincount(vote.ravel(), np.hstack([win, 1 - win]).ravel())
    reused = uses > 1
    one_sided = (wins == 0) | (wins == uses)
    return bool(uses[reused].sum() > vote.size / 2 and one_sided[reused].mean() > 0.95)


def _spread(labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Distinct labels in random order, evenly spaced over [0, 1)."""
    distinct, index = np.unique(labels, return_inverse=True)
    return ((generator.permutation(len(distinct)) + 0.5) / len(distinct))[index].reshape(labels.shape)

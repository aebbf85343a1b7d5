"""Holding records out so that nothing measured on them was seen in training."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback import format_1
from hetrlhf.feedback.identity import Keys, first_alike, judgments, prompt_groups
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

Unit = Literal["prompt", "response", "judgment", "annotator"]
"""What is held out whole. Under each, no person's judgment of a text is on both sides."""

FEW_PROMPTS = 20
_SMALL_SHARE = 1 / 3  # of a person's records: so much can be held out at once, and leave enough to learn from


def usual_unit(feedback: Feedback) -> Unit:
    """With many prompts, held-out records are about new text; with few, new judgments of known text."""
    counts = np.bincount(prompt_groups(feedback)[feedback.prompt])
    # Effective, so that one huge prompt among many tiny ones still counts as few.
    return "prompt" if counts.sum() ** 2 >= FEW_PROMPTS * np.square(counts).sum() else "judgment"


def folds(
    feedback: Feedback, count: int, seed: int = 0, unit: Unit | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (training, held-out) masks over the records, `count` times.

    A record that joins a held-out judgment or response to a training one is in neither.
    """
    places = positions(feedback, np.random.default_rng(seed), unit or usual_unit(feedback))
    fold = (places * count).astype(int)
    for index in range(count):
        yield (fold != index).all(axis=1), (fold == index).all(axis=1)


def assign_splits(
    feedback: Feedback, validation_share: float, seed: int = 0, as_format_1: bool = False
) -> Feedback:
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
    generator, unit = np.random.default_rng(seed), usual_unit(unsplit)
    places = format_1.positions(unsplit, generator) if as_format_1 else positions(unsplit, generator, unit)
    held = places < validation_share
    if (split == VALIDATION).any() or held.any(axis=1).all():
        held[:] = False
    training, validation = ~held.any(axis=1), held.all(axis=1)
    if not validation.any():
        training = ~validation
    split[open_records] = np.select([training, validation], [TRAIN, VALIDATION], UNSPLIT)
    how = "prompt" if unit == "prompt" else "judgment, since prompts are few"
    note = f"Split by {how}: {training.sum():,} records train and {validation.sum():,} validate."
    if straddling := (split == UNSPLIT).sum():
        note += f" {straddling:,} are left out: each pairs a held-out judgment with a training one."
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


def positions(feedback: Feedback, generator: np.random.Generator, unit: Unit) -> np.ndarray:
    """A place in [0, 1) for each side of each record, equal for what must stay together: [records, sides]."""
    keys, everyone = Keys.of(feedback), np.zeros(len(feedback), int)
    prompt = prompt_groups(feedback)[feedback.prompt]
    if unit == "annotator":
        return _spread(feedback.annotator, everyone, generator)[:, None]
    if unit == "prompt" or not feedback.items.size:
        return _spread(prompt, everyone, generator)[:, None]
    if unit == "response":
        return _cut(np.append(first_alike(keys.response), PADDING)[feedback.items], everyone, generator)
    person = feedback.annotator - ANONYMOUS
    sitting = first_alike(person * len(feedback.prompts) + prompt)
    judged = judgments(feedback)
    # One person's records on one prompt stay whole if they can be spared, and if a cut would lose many of
    # them or nobody else answered that prompt.
    size = np.bincount(sitting)[sitting]
    texts = np.bincount(
        sitting[np.unique(judged, return_index=True)[1] // judged.shape[1]], minlength=len(size)
    )
    whole = (size >= texts[sitting]) | (size == np.bincount(prompt)[prompt])
    whole &= (size <= _SMALL_SHARE * np.bincount(person)[person]) & (feedback.annotator != ANONYMOUS)
    parts = np.where(whole[:, None], PADDING - 1 - sitting[:, None], judged)
    return _cut(parts, person, generator)


def _cut(parts: np.ndarray, stratum: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Places for records [records, width] such that equal parts get equal places.

    Each part follows the first of its records in a random order, so that many records stay in one piece.
    """
    parts = np.where(parts == PADDING, parts[:, :1], parts)
    order = generator.permutation(len(parts))
    _, first, index = np.unique(parts[order], return_index=True, return_inverse=True)
    leader = order[first // parts.shape[1]]
    places = np.empty(parts.shape)
    places[order] = _spread(leader, stratum[leader], generator)[index].reshape(parts.shape)
    return places


def _spread(labels: np.ndarray, stratum: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Each stratum's distinct labels in random order, evenly spaced over [0, 1): [n] twice -> [n]."""
    _, first, index = np.unique(labels, return_index=True, return_inverse=True)
    stratum, sizes = stratum[first], np.bincount(stratum[first])
    rank = (
        np.lexsort((generator.permutation(len(first)), stratum)).argsort() - (sizes.cumsum() - sizes)[stratum]
    )
    # Or those with few labels would all fall in the same folds.
    offset = generator.random(len(sizes)) if len(sizes) > 1 else np.array([0.5])
    return ((rank + offset[stratum]) / sizes[stratum])[index]

"""The axes of ratings, and the comparisons that they imply."""

from dataclasses import replace

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import first_alike, text_numbers
from hetrlhf.feedback.io.names import MAIN_AXES
from hetrlhf.feedback.records import ANONYMOUS, Feedback

PARTNERS = 4
"""Of a rating, on each side of it; among up to five ratings, that is every pair."""
_REPEATS = 20


def on_one_axis(feedback: Feedback, axis: str | None = None) -> Feedback:
    """The ratings on `axis` or, if the table lacks it, on the main one. Other feedback is unchanged."""
    if not feedback.rated:
        return feedback
    name = main_axis(feedback, axis)
    return on_axes(feedback.noting(f"Only '{name}' is used.") if len(feedback.axes) > 1 else feedback, [name])


def on_all_axes(feedback: Feedback) -> Feedback:
    """With the main axis first, and without numbers that are no one's opinion of a text."""
    if not feedback.rated:
        return feedback
    names = [main_axis(feedback)]
    for at, name in enumerate(feedback.axes):
        if name != names[0] and _is_judged(of_axis(feedback, at)):
            names.append(name)
        elif name != names[0]:
            feedback = feedback.noting(f"'{name}' is not used: it is fixed for each text or each person.")
    if len(names) > 1:
        feedback = feedback.noting(
            f"The reward is about '{names[0]}', and the other axes are learned with it."
        )
    return on_axes(feedback, names)


def main_axis(feedback: Feedback, axis: str | None = None) -> str:
    """`axis` if the table has it; or else the one that says how much a response was liked."""
    main = [name for name in (axis, *MAIN_AXES) if name in feedback.axes][:1] or feedback.axes
    if len(main) > 1:
        raise InputError(
            f"{feedback.source}: it rates {', '.join(main)}; say which the reward is about, with "
            f"rating={main[0]} in `columns`"
        )
    if not len(of_axis(feedback, feedback.axes.index(name := str(main[0])))):
        raise InputError(f"{feedback.source}: no row has a '{name}'")
    return name


def on_axes(feedback: Feedback, names: list[str], compact: bool = True) -> Feedback:
    """With these axes, NaN on any that it lacks, and without the records that then say nothing."""
    columns = [feedback.axes.index(name) if name in feedback.axes else -1 for name in names]
    columns += [len(feedback.axes)] * (feedback.kind == "mixed")
    values = np.column_stack([feedback.values, np.full(len(feedback), np.nan)])[:, columns]
    feedback = replace(feedback, values=values, axes=names)
    if not (blank := np.isnan(values).all(axis=1)).any():
        return feedback
    if not compact:
        return feedback.select(~blank)
    note = f"Left out {blank.sum():,} rows that have no {' or '.join(map(repr, names))}."
    return feedback.select(~blank).compact().noting(note)


def of_axis(feedback: Feedback, axis: int = 0) -> Feedback:
    """The ratings on one axis, and no other record. Texts and annotators keep their numbers."""
    return on_axes(feedback.singles(), feedback.axes[axis : axis + 1], compact=False)


def require_variation(feedback: Feedback) -> None:
    """Refuse an axis that has no ratings, or whose ratings are all the same."""
    for axis, name in enumerate(feedback.axes):
        if not len(values := of_axis(feedback, axis).values):
            raise InputError(f"{feedback.source}: no training row rates '{name}'")
        if not np.ptp(values):
            raise InputError(
                f"{feedback.source}: every '{name}' is {values[0, 0]:g}, so there is nothing to learn"
            )


def compared(feedback: Feedback, partners: int = PARTNERS) -> Feedback:
    """Any preferences as comparisons; of ratings, the first axis. Texts and annotators keep their numbers."""
    if not feedback.rated:
        return feedback.pairs()
    ratings = of_axis(feedback)
    return feedback.comparisons().joined(as_comparisons(ratings, paired(ratings, partners)))


def paired(ratings: Feedback, partners: int = PARTNERS) -> np.ndarray:
    """Records by one person that rate two texts differently: [pairs, 2].

    Their order is free of how harsh that person is, and of how they use the scale. A rating meets those of
    its own prompt or, if it is alone there, the person's other lone ones. Who meets whom is drawn by lot.
    """
    sitting = first_alike(ratings.annotator * len(ratings.prompts) + ratings.prompt)
    group = np.where(np.bincount(sitting)[sitting] > 1, sitting, -2 - ratings.annotator)
    order = np.lexsort((np.random.default_rng(0).permutation(len(group)), group))
    records = np.concatenate([np.column_stack([order[:-gap], order[gap:]]) for gap in range(1, partners + 1)])
    groups, values, items = (
        column[records].T for column in (group, ratings.values[:, 0], ratings.items[:, 0])
    )
    differ = np.not_equal(*(items if ratings.features else text_numbers(ratings)[items]))
    return records[np.equal(*groups) & np.not_equal(*values) & differ]


def as_comparisons(ratings: Feedback, records: np.ndarray) -> Feedback:
    """Of `paired` records [pairs, 2]. A pair's prompt is its first item's."""
    values = ratings.values[records, 0]
    return replace(
        ratings.select(records[:, 0]),
        kind="comparisons",
        items=ratings.items[records, 0],
        values=(values[:, :1] > values[:, 1:]).astype(float),
        rows=ratings.rows[records, 0],
        axes=[],
    )


def _is_judged(ratings: Feedback) -> bool:
    """Not if the values are constant, or plainly fixed, as a text's length or a person's age is."""
    values, named = ratings.values[:, 0], ratings.annotator != ANONYMOUS
    for owner, own in ((ratings.items[:, 0], values), (ratings.annotator[named], values[named])):
        first = first_alike(owner)
        if (first != np.arange(len(own))).sum() >= _REPEATS and (own == own[first]).all():
            return False
    return len(np.unique(values)) > 1

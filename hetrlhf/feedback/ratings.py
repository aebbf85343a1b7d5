"""Ratings on one axis, and the comparisons that they imply."""

from dataclasses import replace

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import first_alike, text_numbers
from hetrlhf.feedback.io.names import MAIN_AXES
from hetrlhf.feedback.records import Feedback

PARTNERS = 4
"""Of a rating, on each side of it; among up to five ratings, that is every pair."""


def on_one_axis(feedback: Feedback, axis: str | None = None) -> Feedback:
    """The ratings on `axis` or, if the table lacks it, on the main one. Other feedback is unchanged."""
    if feedback.kind != "ratings":
        return feedback
    main = [name for name in (axis, *MAIN_AXES) if name in feedback.axes][:1] or feedback.axes
    if len(main) > 1:
        raise InputError(
            f"{feedback.source}: it rates {', '.join(main)}; say which to learn, with "
            f"rating={main[0]} in `columns`"
        )
    name = str(main[0])
    if len(feedback.axes) > 1:
        values = feedback.values[:, [feedback.axes.index(name)]]
        feedback = replace(feedback, values=values, axes=[name]).noting(f"Only '{name}' is used.")
    if (blank := np.isnan(feedback.values[:, 0])).all():
        raise InputError(f"{feedback.source}: no row has a '{name}'")
    if not blank.any():
        return feedback
    return feedback.select(~blank).compact().noting(f"Left out {blank.sum():,} rows that have no '{name}'.")


def require_variation(feedback: Feedback) -> None:
    """Refuse ratings on one axis that are all the same."""
    if feedback.kind == "ratings" and not np.ptp(feedback.values):
        raise InputError(
            f"{feedback.source}: every '{feedback.axes[0]}' is {feedback.values[0, 0]:g}, so there is "
            "nothing to learn"
        )


def compared(feedback: Feedback, partners: int = PARTNERS) -> Feedback:
    """Any preferences as comparisons. Texts and annotators keep their numbers."""
    if feedback.kind != "ratings":
        return feedback.pairs()
    return as_comparisons(feedback, paired(feedback, partners))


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

"""From opinion records to checked profiles: for each prompt, a members x answers table."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.records import PADDING, Feedback, group_indices

SUM_TOLERANCE = 0.0201
"""How far from 1 an opinion may sum: four answers, each rounded to a whole percentage."""
_BATCH_CELLS = 100_000  # keeps the formulas' intermediate tensors in the processor's cache


@dataclass(frozen=True)
class Profiles:
    """Prompts that have the same number of members and the same number of answers."""

    prompt: np.ndarray  # [prompts] index into Feedback.prompts
    annotator: np.ndarray  # [prompts, members] index into Feedback.annotators
    items: np.ndarray  # [prompts, answers] index into Feedback.responses, ascending
    opinions: np.ndarray  # [prompts, members, answers]


def as_distributions(feedback: Feedback) -> Feedback:
    """Scale each opinion, whether probabilities or percentages, to sum to 1; name one that is neither."""
    totals = np.nansum(feedback.values, axis=1)
    misfit = np.minimum(abs(totals - 1), abs(totals / 100 - 1))
    negative = (feedback.values < 0).any(1)
    if (wrong := negative | ~(misfit <= SUM_TOLERANCE)).any():
        record = _earliest(feedback, wrong)
        cause = (
            "has a negative probability"
            if (feedback.values[record] < 0).any()
            else f"sums to {totals[record]:g}, not 1 or 100"
        )
        others = f" ({wrong.sum() - 1:,} more are not either)" if wrong.sum() > 1 else ""
        raise _error(feedback, record, f"is no distribution{others}: it {cause}")
    _, first = np.unique(feedback.prompt * len(feedback.annotators) + feedback.annotator, return_index=True)
    if len(first) < len(feedback):
        repeated = ~np.isin(np.arange(len(feedback)), first)
        raise _error(feedback, _earliest(feedback, repeated), "is given in more than one split")

    feedback = replace(feedback, values=feedback.values / totals[:, None])
    if rounded := (misfit > 1e-6).sum():
        feedback = feedback.noting(f"{rounded:,} opinions were within 2% of summing to 1 and were rescaled.")
    answers = np.bincount(feedback.item_prompt)[feedback.prompt]
    if partial := ((feedback.items != PADDING).sum(1) < answers).sum():
        feedback = feedback.noting(
            f"{partial:,} opinions leave out some of their prompt's responses, which they give probability "
            "0. At alpha <= 0 a zero is a veto."
        )
    return feedback


def profiles(feedback: Feedback) -> Iterator[Profiles]:
    """Every prompt's profile, batched by shape so that nothing is padded. `feedback` must be compact."""
    records, first_record, members = _by_prompt(feedback.prompt)
    items, first_item, answers = _by_prompt(feedback.item_prompt)
    column = np.empty_like(items)
    column[items] = np.arange(len(items)) - np.repeat(first_item, answers)
    for alike in group_indices(members * (answers.max() + 1) + answers):
        height, width = members[alike[0]], answers[alike[0]]
        size = max(_BATCH_CELLS // (height * width), 1)
        for prompt in np.split(alike, range(size, len(alike), size)):
            record = records[first_record[prompt, None] + np.arange(height)]
            judged, values = feedback.items[record, :width], feedback.values[record, :width]
            opinions = np.zeros((len(prompt), height, width + 1))  # padding lands in the spare column
            np.put_along_axis(opinions, np.where(judged == PADDING, width, column[judged]), values, axis=-1)
            offered = items[first_item[prompt, None] + np.arange(width)]
            yield Profiles(prompt, feedback.annotator[record], offered, opinions[..., :width])


def require_unvetoed(feedback: Feedback, alpha: float) -> None:
    """Name the first prompt that has no pool, because each of its answers has a zero and alpha <= 0."""
    if alpha > 0:
        return
    backers = np.bincount(feedback.items[feedback.values > 0], minlength=len(feedback.responses))
    unanimous = backers == np.bincount(feedback.prompt)[feedback.item_prompt]
    vetoed = ~np.isin(feedback.prompt, feedback.item_prompt[unanimous])
    if vetoed.any():
        record = _earliest(feedback, vetoed)
        raise InputError(
            f"{_place(feedback, record)}: every answer to the prompt {_prompt(feedback, record)} is vetoed "
            f"(prompts like it: {len(np.unique(feedback.prompt[vetoed])):,}). At alpha = {alpha:g} one "
            "annotator's zero rules an answer out; use alpha > 0, or replace zeros with small probabilities"
        )


def _by_prompt(prompt: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Positions sorted by prompt, with each prompt's start among them and its count."""
    counts = np.bincount(prompt)
    return np.argsort(prompt, kind="stable"), counts.cumsum() - counts, counts


def _earliest(feedback: Feedback, chosen: np.ndarray) -> int:
    return int(np.flatnonzero(chosen)[feedback.rows[chosen, 0].argmin()])


def _place(feedback: Feedback, record: int) -> str:
    return f"{feedback.source}, data row {feedback.rows[record, 0] + 1}"


def _prompt(feedback: Feedback, record: int) -> str:
    text = repr(feedback.prompts[feedback.prompt[record]])
    return text if len(text) <= 80 else f"{text[:77]}..."


def _error(feedback: Feedback, record: int, cause: str) -> InputError:
    annotator = feedback.annotators[feedback.annotator[record]]
    opinion = f"the opinion of annotator {annotator!r} on the prompt {_prompt(feedback, record)}"
    return InputError(f"{_place(feedback, record)}: {opinion} {cause}")

"""From opinion records to checked distributions, their pools, and members x answers tables."""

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
    """Panels of one shape. A panel's members all list the same answers, which nobody else lists."""

    records: np.ndarray  # [panels, members] index into the records
    items: np.ndarray  # [panels, answers] index into Feedback.responses, ascending
    opinions: np.ndarray  # [panels, members, answers]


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
    if partial := _is_partial(feedback).sum():
        feedback = feedback.noting(
            f"{partial:,} opinions leave out some of their prompt's responses. Each counts only among those "
            "that it lists; to rule a response out, give it a 0."
        )
    return feedback


def pooled_shares(feedback: Feedback, alpha: float) -> np.ndarray:
    """Each item's probability in its prompt's pool: [items]. `feedback` holds compact distributions."""
    _require_unvetoed(feedback, alpha)
    import torch

    from hetrlhf.functional.pooling import pool_opinions

    shares = np.empty(len(feedback.responses))
    for batch in _complete(feedback, feedback.prompt, feedback.item_prompt):
        shares[batch.items] = pool_opinions(torch.from_numpy(batch.opinions), alpha).numpy()
    if (uneven := np.isin(feedback.prompt, feedback.prompt[_is_partial(feedback)])).any():
        from hetrlhf.feedback.partial_opinions import pool_partial

        part = feedback.select(uneven)
        shares[part.mentioned_items()] = pool_partial(part.compact(), alpha)
    return shares


def profiles(feedback: Feedback) -> Iterator[Profiles]:
    """Every panel, batched by shape so that nothing is padded. `feedback` must be compact."""
    if not _is_partial(feedback).any():
        return _complete(feedback, feedback.prompt, feedback.item_prompt)
    from hetrlhf.feedback.partial_opinions import linked

    return _complete(feedback, *linked(feedback, feedback.items != PADDING))


def _complete(feedback: Feedback, record_group: np.ndarray, item_group: np.ndarray) -> Iterator[Profiles]:
    """The groups in which every record lists every item."""
    records, first_record, members = _by_group(record_group)
    items, first_item, answers = _by_group(item_group)
    entries = np.bincount(record_group, (feedback.items != PADDING).sum(1))
    complete = np.flatnonzero(entries == members * answers)
    for alike in group_indices((members * (answers.max() + 1) + answers)[complete]):
        first = int(complete[alike[0]])
        height, width = int(members[first]), int(answers[first])
        size = max(_BATCH_CELLS // (height * width), 1)
        for group in np.split(complete[alike], range(size, len(alike), size)):
            record = records[first_record[group, None] + np.arange(height)]
            order = feedback.items[record, :width].argsort(-1)
            opinions = np.take_along_axis(feedback.values[record, :width], order, -1)
            yield Profiles(record, items[first_item[group, None] + np.arange(width)], opinions)


def _is_partial(feedback: Feedback) -> np.ndarray:
    return (feedback.items != PADDING).sum(1) < np.bincount(feedback.item_prompt)[feedback.prompt]


def _require_unvetoed(feedback: Feedback, alpha: float) -> None:
    """Name the first prompt that has no pool, because each of its answers has a zero and alpha <= 0."""
    if alpha > 0:
        return
    standing = np.delete(feedback.item_prompt, feedback.items[feedback.values == 0])
    vetoed = ~np.isin(feedback.prompt, standing)
    if vetoed.any():
        record = _earliest(feedback, vetoed)
        raise InputError(
            f"{_place(feedback, record)}: every answer to the prompt {_prompt(feedback, record)} is vetoed "
            f"(prompts like it: {len(np.unique(feedback.prompt[vetoed])):,}). At alpha = {alpha:g} one "
            "annotator's zero rules an answer out; use alpha > 0, or replace zeros with small probabilities"
        )


def _by_group(group: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Positions sorted by group, with each group's start among them and its count."""
    counts = np.bincount(group)
    return np.argsort(group, kind="stable"), counts.cumsum() - counts, counts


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

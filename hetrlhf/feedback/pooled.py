"""Records that each hold a pooled opinion, made from annotators' opinions or from their votes."""

from dataclasses import replace

import numpy as np
import torch

from hetrlhf.errors import InputError
from hetrlhf.feedback.opinions import as_distributions, pooled_shares
from hetrlhf.feedback.records import ANONYMOUS, PADDING, Feedback, group_indices
from hetrlhf.functional.pooling import pool_opinions


def pooled_opinions(feedback: Feedback, alpha: float, smoothing: float) -> Feedback:
    """A record for each prompt of an opinions table, or for each compared pair. Splits are pooled apart."""
    pool = _of_opinions if feedback.kind == "opinions" else _of_votes
    if feedback.kind == "opinions":
        feedback = as_distributions(feedback)
    found = [
        block for own in group_indices(feedback.split) for block in pool(feedback, own, alpha, smoothing)
    ]
    width = max(items.shape[1] for _, items, _ in found)

    def widened(column: np.ndarray, filler: float) -> np.ndarray:
        return np.pad(column, ((0, 0), (0, width - column.shape[1])), constant_values=filler)

    first = np.concatenate([records for records, _, _ in found])
    items = np.concatenate([widened(items, PADDING) for _, items, _ in found])
    pooled = replace(
        feedback.select(first),
        kind="opinions",
        annotator=np.full(len(first), ANONYMOUS),
        items=items,
        values=np.concatenate([widened(values, np.nan) for _, _, values in found]),
        rows=np.where(items == PADDING, PADDING, feedback.rows[first, :1]),
    )
    return pooled.noting(
        f"Pooled {len(feedback):,} {feedback.kind} into {len(first):,} opinions, at alpha = {alpha:g}."
    )


Block = tuple[np.ndarray, np.ndarray, np.ndarray]
"""For some pools: a record that each came from [pools], their items and their shares [pools, answers]."""


def _of_opinions(feedback: Feedback, records: np.ndarray, alpha: float, _smoothing: float) -> list[Block]:
    part = feedback.select(records)
    compact, item_of = part.compact(), part.mentioned_items()
    shares, answers = pooled_shares(compact, alpha), np.bincount(compact.item_prompt)
    first = records[np.unique(compact.prompt, return_index=True)[1]]
    by_prompt, start = np.argsort(compact.item_prompt, kind="stable"), answers.cumsum() - answers
    blocks = []
    # Stored checkpoints count on this order of the records.
    for alike in group_indices(np.bincount(compact.prompt) * (answers.max() + 1) + answers):
        width = int(answers[alike[0]])
        items = by_prompt[start[alike, None] + np.arange(width)]
        blocks.append((first[alike], item_of[items], shares[items]))
    return blocks


def _of_votes(feedback: Feedback, records: np.ndarray, alpha: float, smoothing: float) -> list[Block]:
    """An annotator's opinion of a pair is their smoothed share of wins. A nameless vote is one person's."""
    part = feedback.select(records)
    in_order = part.items[:, 0] <= part.items[:, 1]
    wins = np.where(in_order, part.values[:, 0], 1 - part.values[:, 0])
    unordered = np.sort(part.items, 1)
    pairs, first, pair = np.unique(unordered, axis=0, return_index=True, return_inverse=True)
    who = np.where(part.annotator == ANONYMOUS, -1 - np.arange(len(part)), part.annotator)
    voters, voter = np.unique(np.column_stack([pair, who]), axis=0, return_inverse=True)
    share = (np.bincount(voter, wins) + smoothing) / (np.bincount(voter) + 2 * smoothing)
    counts = np.bincount(voters[:, 0])
    start, blocks = counts.cumsum() - counts, []
    for alike in group_indices(counts):
        width = int(counts[alike[0]])
        shares = share[start[alike, None] + np.arange(width)]
        if alpha <= 0 and (vetoed := (shares == 0).any(1) & (shares == 1).any(1)).any():
            record = first[alike][int(vetoed.argmax())]
            raise InputError(
                f"{feedback.source}, data row {part.rows[record, 0] + 1}: opposed "
                f"votes veto both responses at alpha = {alpha:g}; set model.smoothing above 0"
            )
        opinions = torch.from_numpy(np.stack([shares, 1 - shares], -1))
        blocks.append((records[first[alike]], pairs[alike], pool_opinions(opinions, alpha).numpy()))
    return blocks

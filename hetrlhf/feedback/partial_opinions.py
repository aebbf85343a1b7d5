"""Pooling where annotators list different responses of a prompt, in memory that follows the rows.

An opinion is a choice among the responses that it lists, as in Plackett-Luce, and says nothing of the others.
So it is first scaled to the part of the whole that its responses hold. Each response is then pooled over
those who list it. Where all list everything the parts are 1, and this is Eq 4.3.
"""

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import lsqr

from hetrlhf.feedback.identity import components
from hetrlhf.feedback.records import PADDING, Feedback, group_indices
from hetrlhf.functional.aggregation import aggregate_rewards


def pool_partial(feedback: Feedback, alpha: float) -> np.ndarray:
    """Each item's pooled probability [items], from compact opinions that each sum to 1."""
    listed = feedback.items != PADDING
    record, item, probability = listed.nonzero()[0], feedback.items[listed], feedback.values[listed]
    part = _log_sums(_log_consensus(feedback)[item], record)
    by_item = torch.from_numpy(np.argsort(item, kind="stable"))
    scaled = (torch.from_numpy(probability).log() + torch.from_numpy(part[record]))[by_item]
    listers = np.bincount(item)
    first, log_means = listers.cumsum() - listers, np.empty(len(listers))
    for alike in group_indices(listers):
        width = int(listers[alike[0]])
        entries = first[alike, None] + np.arange(width)
        log_means[alike] = aggregate_rewards(scaled[torch.from_numpy(entries)], alpha).numpy()
    return np.exp(log_means - _log_sums(log_means, feedback.item_prompt)[feedback.item_prompt])


def linked(feedback: Feedback, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The groups that `entries` [records, width] join: each record's [records] and each item's [items]."""
    nodes = len(feedback) + len(feedback.responses)
    group = components(entries.nonzero()[0], len(feedback) + feedback.items[entries], nodes)
    return group[: len(feedback)], group[len(feedback) :]


def _log_consensus(feedback: Feedback) -> np.ndarray:
    """The log probabilities [items] whose ratios best fit the opinions' own, by least squares.

    Groups of responses that no opinion compares are weighed by the number of annotators who back them.
    """
    backed, records = feedback.values > 0, len(feedback)
    ends = np.concatenate([backed.nonzero()[0], records + feedback.items[backed]])
    degree = np.bincount(ends, minlength=records + len(feedback.responses))
    scale = degree.clip(min=1) ** -0.5  # columns of one length converge in few steps
    equation = np.tile(np.arange(len(ends) // 2), 2)
    system = sparse.csr_array((scale[ends], (equation, ends)), shape=(len(ends) // 2, len(degree)))
    solution = lsqr(system, np.log(feedback.values[backed]), atol=1e-14, btol=1e-14, conlim=0)[0]
    strength = (solution * scale)[records:]
    record_group, item_group = linked(feedback, backed)
    with np.errstate(divide="ignore"):  # a response that has only zeros is a group without annotators
        backing = np.log(np.bincount(record_group, minlength=item_group.max() + 1))
    return strength - _log_sums(strength, item_group)[item_group] + backing[item_group]


def _log_sums(logs: np.ndarray, group: np.ndarray) -> np.ndarray:
    """logsumexp within each group: [n] twice -> [groups]."""
    sums = np.full(group.max() + 1, -np.inf)
    np.logaddexp.at(sums, group, logs)
    return sums

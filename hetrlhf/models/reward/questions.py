"""Which pairs to put to an annotator: those whose answers should most sharpen all the other predictions."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import Keys, record_keys
from hetrlhf.feedback.records import Feedback, group_indices
from hetrlhf.functional.likelihoods import flattening
from hetrlhf.models.scorer import Scorer

MAX_CANDIDATES = 200_000
_DIRECTIONS = 32
_MEASURED_PAIRS, _QUANTILES = 1000, 32


def candidate_pairs(feedback: Feedback, most: int = MAX_CANDIDATES) -> np.ndarray:
    """The distinct pairs that the table compares, or else of its responses to one prompt: [pairs, 2].

    Beyond about `most` they are a seeded sample.
    """
    generator = np.random.default_rng(0)
    if feedback.kind == "comparisons":
        pairs = feedback.items
    else:
        groups = group_indices(feedback.item_prompt)
        share = most / max(sum(len(group) * (len(group) - 1) // 2 for group in groups), 1)
        pairs = np.concatenate([_pairs_within(group, share, generator) for group in groups])
    distinct = pairs[:, 0] != pairs[:, 1]
    pairs = np.unique(np.sort(pairs[distinct], axis=1), axis=0)
    return pairs[np.sort(generator.permutation(len(pairs))[:most])]


def offered_pairs(feedback: Feedback, most: int = MAX_CANDIDATES) -> Feedback:
    """The `candidate_pairs` of different texts, as comparisons that are tied."""
    pairs = candidate_pairs(feedback, most)
    if not len(pairs := pairs[np.not_equal(*Keys.of(feedback).item[pairs].T)]):
        raise InputError(
            f"{feedback.source}: no prompt has two different responses, so there is no pair to ask"
        )
    offered = replace(feedback.select(0 * pairs[:, 0]), kind="comparisons", items=pairs)
    return replace(offered, values=0 * pairs[:, :1] + 0.5, rows=pairs)


def unanswered(pairs: np.ndarray, feedback: Feedback, annotator: str, trained: np.ndarray) -> np.ndarray:
    """The `pairs` [n, 2] of `feedback`'s items that this annotator did not judge in the `trained` rows."""
    asked = replace(feedback, items=pairs, annotators=[annotator], annotator=np.zeros(len(pairs), int))
    return pairs[~np.isin(record_keys(asked), trained)]


def _pairs_within(items: np.ndarray, share: float, generator: np.random.Generator) -> np.ndarray:
    if share >= 1:
        return items[np.column_stack(np.triu_indices(len(items), 1))]
    return generator.choice(items, (int(np.ceil(share * len(items) * (len(items) - 1) / 2)), 2))


def in_log_odds(scorer: Scorer, weights: Tensor, items: int) -> tuple[Tensor, Tensor]:
    """The gradients [items, k] and the rewards [items] of someone with these `weights` [k]."""
    at, scale = (
        (weights[None], torch.arange(items), torch.tensor(0)),
        scorer.likelihood.log_odds(torch.tensor(1.0)),
    )
    return scale * scorer.gradients(*at), scale * scorer.scores(*at)


def left_to_learn(basis: Tensor, pairs: Tensor, rewards: Tensor, covariance: Tensor) -> float:
    """The accuracy on `pairs` that knowing the weights exactly would add; see `choose_questions`."""
    first, second = pairs[:: len(pairs) // _MEASURED_PAIRS + 1].T
    differences, margins = basis[first] - basis[second], rewards[first] - rewards[second]
    spreads = ((differences @ covariance) * differences).sum(1).clamp(min=0).sqrt()
    quantiles = torch.special.ndtri((torch.arange(_QUANTILES)[:, None] + 0.5) / _QUANTILES)
    leads = (margins + quantiles * spreads).sigmoid() - 0.5
    return float((leads.abs().mean(0) - leads.mean(0).abs()).mean())


def choose_questions(
    basis: Tensor, pairs: Tensor, rewards: Tensor, covariance: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Greedy A-optimal design: the places in `pairs` [pairs, 2] of `count` questions, and each one's worth.

    The annotator's `rewards` [items], in log odds, may be off by `basis` [items, k] times a normal error of
    `covariance` [k, k]. A question's worth is the share of the variance of all the pairs' margins that its
    answer is expected to remove, after the questions before it. No text is shown twice while others remain.
    """
    margins = rewards[pairs[:, 0]] - rewards[pairs[:, 1]]
    values, vectors = torch.linalg.eigh(covariance.double())
    root = (vectors * values.clamp(min=0).sqrt())[:, -_DIRECTIONS:].float()
    differences = (basis @ root)[pairs[:, 0]] - (basis @ root)[pairs[:, 1]]
    importance = differences.T @ differences
    importance /= importance.trace().clamp(min=1e-12)
    doubt, shown = torch.eye(root.shape[1]), torch.zeros(len(basis), dtype=torch.bool)
    open_pairs, chosen, worth = torch.ones(len(pairs), dtype=torch.bool), [], []
    for _ in range(min(count, len(pairs))):
        moves = differences @ doubt
        flat = flattening((moves * differences).sum(1))
        chance = (flat * margins).sigmoid()
        # An answer moves the mean along `moves`; this is the variance of how far.
        reach = flat.square() * chance * (1 - chance)
        gains = reach * ((moves @ importance) * moves).sum(1)
        fresh = open_pairs & ~shown[pairs].any(1)
        best = int(gains.where(fresh if fresh.any() else open_pairs, -1).argmax())
        doubt = doubt - reach[best] * moves[best].outer(moves[best])
        open_pairs[best], shown[pairs[best]] = False, True
        chosen.append(best)
        worth.append(float(gains[best]))
    return torch.tensor(chosen), torch.tensor(worth)

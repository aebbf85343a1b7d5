"""What the paper's bounds depend on, and whom aggregation serves, measured on a fitted head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hetrlhf.errors import InputError
from hetrlhf.feedback.records import Feedback, group_indices
from hetrlhf.functional.aggregation import aggregate_rewards
from hetrlhf.functional.diagnostics import concentrability, diversity, label_discrepancy, whitening
from hetrlhf.models.head import POPULATION, Head
from hetrlhf.models.representation import Representation

ALPHAS = (-math.inf, -8.0, -2.0, -0.5, 0.0, 0.5, 2.0, 8.0, math.inf)
# Larger data is measured on seeded samples of these sizes, so the time does not grow with it.
_MEMBERS, _PAIRS, _REWARDS = 256, 10_000, 2_000_000


@dataclass(frozen=True)
class Welfare:
    """Gains over a random response, in reward, when each prompt gets its response of highest Agg."""

    alpha: float
    average: float
    worst_off: float
    """Of the member whose mean over prompts is lowest."""
    worst_per_prompt: float
    """The mean over prompts of the lowest gain, whoever's it is. This is what alpha = -inf maximises."""


@dataclass(frozen=True)
class Diagnostics:
    diversity: float
    """0 when the members' heads miss a direction of the representation, 1 when they fill it evenly."""
    concentrability: float
    """How many times an error on a member's own comparisons can grow on its best policy: the median."""
    uncovered: float
    """The share of members whose best policy leaves the span of their comparisons."""
    mean_discrepancy: float
    """From the population's labels, in log likelihood a label, over heads whose RMS logit is at most 1."""
    max_discrepancy: float
    welfare: list[Welfare]


@torch.no_grad()
def diagnose(
    head: Head,
    representation: Representation,
    feedback: Feedback,
    member: Tensor | None = None,
    weights: Tensor | None = None,
    alphas: Sequence[float] = ALPHAS,
) -> Diagnostics:
    """Measure a head on comparisons or rankings, whose items index `representation`.

    `member` [annotators + 1] is the head's member for each annotator, then for anonymous records; by default
    annotator i is member i. `weights` [members] are the members' weights in the aggregate.
    """
    pairs = feedback.pairs()
    if pairs.kind != "comparisons" or not len(pairs):
        raise InputError(f"{feedback.source}: diagnostics need comparisons or rankings")
    generator = np.random.default_rng(0)
    if (basis := head.exact_basis(representation)) is None:
        raise InputError("the paper's diagnostics are defined only for a head that is linear in its weights")
    heads = head.weights().double()
    members = heads[:POPULATION]
    if member is None:
        member = torch.tensor([*range(len(feedback.annotators)), POPULATION])
    whose = member[pairs.annotator].numpy() if len(members) > 1 else np.zeros(len(pairs), int)

    def differences(records: np.ndarray) -> Tensor:
        first, second = pairs.items[generator.permutation(records)[:_PAIRS]].T
        return (basis[first] - basis[second]).double()

    common = differences(np.arange(len(pairs)))
    covariance = common.T @ common / len(common)
    candidates = _CandidateSets(basis, pairs, _REWARDS // max(len(members), basis.shape[1]), generator)

    own_records = [records for records in group_indices(whose) if whose[records[0]] != POPULATION]
    sampled = [own_records[index] for index in generator.permutation(len(own_records))[:_MEMBERS]]
    if not sampled:
        raise InputError(
            f"{feedback.source}: none of the comparisons is by an annotator whom the model knows"
        )
    sampled_heads = members[[int(whose[records][0]) for records in sampled]]
    shifts = (candidates.best(candidates.centred @ own).mean(0) for own in sampled_heads)
    covariances = (rows.T @ rows / len(rows) for rows in map(differences, sampled))
    coverage = torch.stack(list(map(concentrability, shifts, covariances)))
    wins = head.likelihood.log_odds(torch.cat([sampled_heads, heads[POPULATION:]]) @ common.T).sigmoid()
    discrepancy = label_discrepancy(common @ whitening(covariance), wins[:-1], wins[-1])
    return Diagnostics(
        diversity=float(diversity(members, covariance)),
        concentrability=float(coverage.median()),
        uncovered=float(coverage.isinf().double().mean()),
        mean_discrepancy=float(discrepancy.mean()),
        max_discrepancy=float(discrepancy.max()),
        welfare=[candidates.welfare(members, alpha, weights) for alpha in alphas],
    )


class _CandidateSets:
    """The compared responses of random whole prompts, up to about `limit`, less each prompt's mean."""

    def __init__(self, basis: Tensor, pairs: Feedback, limit: int, generator: np.random.Generator) -> None:
        items = np.unique(pairs.items)
        groups = group_indices(pairs.item_prompt[items])
        order = generator.permutation(len(groups))
        sizes = np.array([len(groups[index]) for index in order])
        sizes = sizes[sizes.cumsum() - sizes < max(limit, 1)]
        chosen = basis[items[np.concatenate([groups[index] for index in order[: len(sizes)]])]].double()
        self.prompt = np.arange(len(sizes)).repeat(sizes)
        self.last = sizes.cumsum() - 1
        means = torch.segment_reduce(chosen, "mean", lengths=torch.from_numpy(sizes))
        self.centred = chosen - means[torch.from_numpy(self.prompt)]

    def best(self, scores: Tensor) -> Tensor:
        """The centred basis of each prompt's best candidate: [candidates] -> [prompts, k]."""
        return self.centred[np.lexsort((scores.numpy(), self.prompt))[self.last]]

    def welfare(self, members: Tensor, alpha: float, weights: Tensor | None) -> Welfare:
        gains = self.best(aggregate_rewards(self.centred @ members.T, alpha, weights)) @ members.T
        return Welfare(
            alpha=alpha,
            average=float(aggregate_rewards(gains.mean(0), 0, weights)),
            worst_off=float(aggregate_rewards(gains.mean(0), -math.inf, weights)),
            worst_per_prompt=float(aggregate_rewards(gains, -math.inf, weights).mean()),
        )

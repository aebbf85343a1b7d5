"""One experiment for each claim. A trial returns one number for each curve."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from world import RANK, WIDTH, Labels, basis_map, member_heads, random_heads, rms_error

from hetrlhf.convex import aggregated_pessimistic_policy, fit_ellipsoid, pessimistic_policy
from hetrlhf.functional import aggregate_rewards
from hetrlhf.models.clustering import fit_clusters
from hetrlhf.models.pairs import Pairs


@dataclass(frozen=True)
class Experiment:
    title: str
    x_label: str
    y_label: str
    xs: Sequence[float]
    trial: Callable[..., dict[str, float]]
    trials: int
    predicted: dict[str, float]
    """The log-log slope that theory gives a curve, where it gives one."""


def slope(xs: Sequence[float], ys: Sequence[float]) -> float:
    return float(np.polyfit(np.log(xs), np.log(ys), 1)[0])


def sharing(members: int, labels: int) -> dict[str, float]:
    truth = random_heads(members)
    data = Labels.draw(truth, labels)
    shared = member_heads(data.fit(RANK))
    return {
        "independent heads": rms_error(member_heads(data.fit(None)), truth),
        "shared representation": rms_error(shared, truth),
        "shared, outside the true subspace": rms_error(shared[:, RANK:], truth[:, RANK:]),
    }


def newcomer(labels: int) -> dict[str, float]:
    learned = basis_map(Labels.draw(random_heads(48), 400).fit(RANK)).double()
    truth = random_heads(20)
    data = Labels.draw(truth, labels)

    def fitted(basis: torch.Tensor) -> torch.Tensor:
        own = zip(data.differences.double() @ basis, data.wins, strict=True)
        return torch.stack([basis @ fit_ellipsoid(*labelled).centre for labelled in own])

    bases = {
        "from scratch": torch.eye(WIDTH).double(),
        "learned representation": torch.linalg.qr(learned).Q,
        "true representation": torch.eye(WIDTH, RANK).double(),
    }
    return {name: rms_error(fitted(basis), truth) for name, basis in bases.items()}


def clustering(clusters: int) -> dict[str, float]:
    """48 annotators scattered around 4 planted groups, with 60 labels each on a known representation."""
    groups = torch.tensor([[1.0, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    truth = groups.repeat(12, 1) + 0.12 * torch.randn(48, RANK)
    data = Labels.draw(truth, 60)
    source, (representation, feedback) = data.fit(None), data.records()
    table, scorer = source.weights().detach(), source.scorer(representation)
    prior, pairs = (
        (table[-1], torch.eye(RANK) / 0.3),
        replace(Pairs.of(feedback), weight=torch.ones(len(feedback))),
    )
    found = fit_clusters(source, scorer, pairs, table[:-1], clusters, prior=prior, restarts=3)
    assignment = torch.eye(clusters)[found.cluster]
    served = assignment @ member_heads(found.head, RANK)
    ideal = assignment @ (assignment.T @ truth / assignment.sum(0)[:, None])
    return {
        "total": rms_error(served, truth),
        "bias": rms_error(ideal, truth),
        "variance": rms_error(served, ideal),
    }


def aggregated_gap(labels: int) -> dict[str, float]:
    """Alg 4 for 6 annotators who agree in part, on 30 prompts of 4 candidates."""
    truth = (random_heads(6) + random_heads(1)) / math.sqrt(2)
    data = Labels.draw(truth, labels)
    basis = torch.linalg.qr(basis_map(data.fit(RANK))).Q
    own = zip(data.differences @ basis, data.wins, strict=True)
    sets = [fit_ellipsoid(*labelled, level=1 - 0.05 / len(truth)) for labelled in own]
    features = torch.randn(30, 4, WIDTH)
    features -= features.mean(1, keepdim=True)
    gaps = {}
    for alpha in (0, -1):
        welfare = aggregate_rewards(features @ truth.T, alpha)
        found = aggregated_pessimistic_policy(sets, features @ basis, alpha)
        best = welfare.amax(-1).mean()
        gaps[f"alpha {alpha}, certified"] = float(best - welfare.mean() - found.value)
        gaps[f"alpha {alpha}, true"] = float(best - (found.policy * welfare).sum(-1).mean())
    return gaps


def poor_coverage(rarity: float, rare_worth: float) -> dict[str, float]:
    """300 comparisons vary `rarity` times less in 5 of 8 features, where candidates vary 3 times more."""
    rare = torch.arange(8) >= 3
    truth = torch.where(rare, rare_worth * torch.randn(8), random_heads(1, width=8)[0])
    data = Labels.draw(truth[None], 300, torch.where(rare, 1 / rarity, 1))
    confidence = fit_ellipsoid(data.differences[0], data.wins[0])
    features = torch.randn(1, 64, 8) * torch.where(rare, 3, 1)
    gains = (features - features.mean(1, keepdim=True)) @ truth
    cautious = pessimistic_policy(confidence, features)
    greedy = pessimistic_policy(replace(confidence, radius=0), features)
    return {
        "greedy, promised": greedy.value,
        "greedy, true": float((greedy.policy * gains).sum()),
        "pessimistic, promised": cautious.value,
        "pessimistic, true": float((cautious.policy * gains).sum()),
    }


LABELS, MEMBERS, RARITY = (200, 400, 800, 1600, 3200), (8, 16, 32, 64, 128), (1, 2, 4, 8, 16, 32)
ERROR, GAIN = "RMS error of a reward difference", "gain over the reference"
EXPERIMENTS = {
    "labels": Experiment(
        "Theorem 3.1: labels per annotator",
        "labels per annotator (16 annotators)",
        ERROR,
        LABELS,
        partial(sharing, 16),
        6,
        {"independent heads": -0.5, "shared representation": -0.5, "shared, outside the true subspace": -0.5},
    ),
    "annotators": Experiment(
        "Theorem 3.1: number of annotators",
        "annotators (400 labels each)",
        ERROR,
        MEMBERS,
        partial(sharing, labels=400),
        6,
        {
            "independent heads": 0,
            # Each annotator pays for its own k weights and its share of the representation's k (d - k).
            "shared representation": slope(MEMBERS, [math.sqrt(1 + (WIDTH - RANK) / n) for n in MEMBERS]),
            "shared, outside the true subspace": -0.5,
        },
    ),
    "newcomer": Experiment(
        "Theorem G.1: a new annotator",
        "the new annotator's labels",
        ERROR,
        (50, 100, 200, 400, 800),
        newcomer,
        4,
        {"from scratch": -0.5, "learned representation": -0.5, "true representation": -0.5},
    ),
    "clusters": Experiment(
        "Theorem 3.3: bias against variance",
        "clusters fitted (4 planted)",
        ERROR,
        (1, 2, 3, 4, 6, 8, 16, 32),
        clustering,
        6,
        {"variance": 0.5},
    ),
    "aggregated": Experiment(
        "Theorem 4.1: the aggregated gap",
        "labels per annotator (6 annotators)",
        "gap to the best policy, in Agg",
        (400, 800, 1600, 3200, 6400),
        aggregated_gap,
        10,
        {f"alpha {alpha}, {kind}": -0.5 for alpha in (0, -1) for kind in ("certified", "true")},
    ),
} | {
    name: Experiment(
        title,
        "how many times less the compared responses vary in them",
        GAIN,
        RARITY,
        partial(poor_coverage, rare_worth=worth),
        60,
        {},
    )
    for name, title, worth in (
        ("coverage_worthless", "Poorly covered features are worthless", 0),
        ("coverage_valuable", "Poorly covered features matter", 0.3),
    )
}

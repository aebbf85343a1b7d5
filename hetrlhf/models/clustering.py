"""Clusters of annotators by EM, on all that a fitted head shares among its members (Alg 2)."""

from dataclasses import dataclass, replace

import torch
from scipy.cluster.vq import kmeans
from torch import Tensor

from hetrlhf.errors import InputError
from hetrlhf.feedback.records import TRAIN, Feedback
from hetrlhf.functional.assignment import fill_empty_clusters, hard_assignment, soft_assignment
from hetrlhf.models.head import POPULATION, Head, TableHead, with_population
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.scorer import Prior, Scorer

_SEEDING_RESTARTS = 16
_SEEDING_POINTS = 4096
_M_STEP_ITERATIONS = 20
_SETTLED = 1e-2


@dataclass(frozen=True)
class Clustering:
    head: TableHead
    """Largest cluster first."""
    history: Tensor
    """[rounds, annotators], each one's cluster after each E step; POPULATION for one without a pair."""

    @property
    def cluster(self) -> Tensor:
        return self.history[-1]


def require_enough_annotators(feedback: Feedback, clusters: int) -> None:
    if (count := len(feedback.part(TRAIN).compact().annotators)) < clusters:
        raise InputError(f"{feedback.source}: {clusters} clusters need as many annotators, not {count}")


@torch.no_grad()
def fit_clusters(
    source: Head,
    scorer: Scorer,
    pairs: Pairs,
    points: Tensor,
    count: int,
    *,
    prior: Prior | None = None,
    soft: bool = False,
    restarts: int = 1,
    rounds: int = 30,
    seed: int = 0,
) -> Clustering:
    """Alternate assigning annotators and fitting `count` clusters; of several starts, keep the likeliest.

    `scorer` is the source's, for the items of `pairs`. Each start is k-means on `points` [annotators, k], the
    annotators' own weights. A cluster's weights have `prior`: by default the source's `clustering_prior`.
    """
    pairs = pairs[pairs.member < len(points)]
    active, member = pairs.member.unique(return_inverse=True)
    pairs, prior, labels = (
        replace(pairs, member=member),
        prior or source.clustering_prior(),
        member.bincount(),
    )
    spread = points[active][:: len(active) // _SEEDING_POINTS + 1].numpy()

    def m_step(centres: Tensor, assignment: Tensor, *iterations: int) -> Tensor:
        pair, cluster = (assignment[member] > 1e-4).nonzero().T
        weight = pairs.weight[pair] * assignment[member[pair], cluster]
        return scorer.mode(centres, replace(pairs[pair], member=cluster, weight=weight), prior, *iterations)

    def run(start: int) -> tuple[float, Tensor, Tensor, Tensor]:
        seeds = kmeans(spread, count, 1 if start else _SEEDING_RESTARTS, seed=seed + start)[0]
        centres = torch.cat([torch.from_numpy(seeds), prior[0].expand(count - len(seeds), -1)])
        fit, history = -torch.cdist(points[active], centres), list[Tensor]()
        assignment = torch.full_like(fit, 1 / count)
        for _ in range(rounds):
            proposed = soft_assignment(fit, assignment.mean(0))
            proposed = proposed if soft and history else hard_assignment(proposed)
            previous, assignment = assignment, fill_empty_clusters(proposed, -fit.amax(1) / labels)
            history.append(assignment.argmax(1))
            if len(history) > 1 and (assignment - previous).abs().max() < _SETTLED:
                break
            centres = m_step(centres, assignment, _M_STEP_ITERATIONS)
            fit = scorer.log_likelihoods(centres, pairs, len(active))
        likelihood = float((fit + assignment.mean(0).log()).logsumexp(1).sum())
        return likelihood, centres, assignment, torch.stack(history)

    _, centres, assignment, history = max(map(run, range(restarts)), key=lambda found: found[0])
    # Largest first and then by first annotator, since EM's own numbers are arbitrary.
    chosen = history[-1].tolist()
    order = torch.tensor(sorted(range(count), key=lambda each: (-chosen.count(each), chosen.index(each))))
    centres, shares = m_step(centres, assignment)[order], assignment.mean(0)[order]
    history = torch.full((len(history), len(points)), POPULATION).index_copy_(
        1, active, order.argsort()[history]
    )
    return Clustering(TableHead.of(source, with_population(centres, shares), shares), history)

"""Clustered heads by EM on a fixed representation (Alg 2)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import trange

from hetrlhf.errors import InputError
from hetrlhf.feedback.records import ANONYMOUS, Feedback
from hetrlhf.functional.assignment import fill_empty_clusters, hard_assignment, soft_assignment
from hetrlhf.models.head import POPULATION, Head, Representation
from hetrlhf.models.linear_head import with_population, within_ball
from hetrlhf.models.objective import minimise, preference_loss

_M_STEP_ITERATIONS = 15
_LAST_M_STEP_ITERATIONS = 100
_SETTLED = 1e-2


class ClusteredHead(Head):
    """A weight vector for each cluster, on the basis that `source` learned (Alg 1)."""

    kind = "clustered"
    own: Tensor
    shares: Tensor

    def __init__(self, source: Head, clusters: int) -> None:
        super().__init__()
        self.source, self.link = source, source.link
        self.register_buffer("own", torch.zeros(clusters, source.weights().shape[1]))
        self.register_buffer("shares", torch.full((clusters,), 1 / clusters))

    def settings(self) -> dict[str, Any]:
        return {
            "source": {"kind": self.source.kind, "settings": self.source.settings()},
            "clusters": len(self.own),
        }

    def basis(self, representation: Representation) -> Tensor:
        return self.source.basis(representation)

    def weights(self) -> Tensor:
        return with_population(self.own, self.shares)


@dataclass(frozen=True)
class Clustering:
    head: ClusteredHead
    assignment: Tensor  # [annotators, clusters], one-hot under hard EM
    objective: float  # the penalised log likelihood
    history: Tensor  # [rounds, annotators], each annotator's cluster after each E step


def fit_clusters(
    source: Head,
    representation: Representation,
    feedback: Feedback,
    clusters: int,
    *,
    soft: bool = False,
    restarts: int = 8,
    rounds: int = 30,
    ridge: float = 1.0,
    bound: float | None = None,
    seed: int = 0,
) -> Clustering:
    """Alternate assigning annotators and fitting clusters, from several starts; keep the likeliest.

    Each start seeds its clusters with far-apart members of `source`. `ridge` pulls every cluster toward
    the source's population weights. Annotators are numbered as in `feedback`; anonymous records are unused.
    """
    annotators = len(feedback.annotators)
    if annotators < clusters:
        raise InputError(f"{feedback.source}: {clusters} clusters need as many annotators, not {annotators}")
    feedback = feedback.select(feedback.annotator != ANONYMOUS)
    items, values = torch.from_numpy(feedback.items), torch.from_numpy(feedback.values).float()
    annotator = torch.from_numpy(feedback.annotator)
    with torch.no_grad():
        basis, personal = source.basis(representation), source.weights()
    generator = torch.Generator().manual_seed(seed)
    starts = [_far_apart(personal[:POPULATION], clusters, generator) for _ in range(restarts)]
    # All restarts advance together: [restarts, clusters, k].
    free = nn.Parameter(torch.stack(starts))

    def log_likelihood() -> Tensor:
        scores = (within_ball(free, bound) @ basis.T)[..., items]
        losses = preference_loss(feedback.kind, scores, values, source.link)
        return -losses.new_zeros(restarts, clusters, annotators).index_add(-1, annotator, losses).mT

    def penalty() -> Tensor:
        return ridge / 2 * (free - personal[POPULATION]).square().sum((1, 2))

    def m_step(assignment: Tensor, iterations: int) -> None:
        minimise(lambda: penalty().sum() - (assignment * log_likelihood()).sum(), [free], iterations)

    assignment = torch.full((restarts, annotators, clusters), 1 / clusters)
    history = []
    for _ in trange(rounds, desc="Clustering", delay=1, leave=False, disable=None):
        with torch.no_grad():
            fit = log_likelihood()
        proposed = soft_assignment(fit, assignment.mean(1)) if soft else hard_assignment(fit)
        misfit = -fit.amax(-1) / annotator.bincount(minlength=annotators).clamp(min=1)
        previous, assignment = assignment, torch.stack(list(map(fill_empty_clusters, proposed, misfit)))
        history.append(assignment.argmax(-1))
        m_step(assignment, _M_STEP_ITERATIONS)
        if (assignment - previous).abs().max() < _SETTLED:
            break
    m_step(assignment, _LAST_M_STEP_ITERATIONS)

    head = ClusteredHead(source, clusters)
    with torch.no_grad():
        fit, shares = log_likelihood(), assignment.mean(1)
        each = (fit + shares.log()[:, None]).logsumexp(-1) if soft else (assignment * fit).sum(-1)
        objective, best = (each.sum(-1) - penalty()).max(0)
        # Restarts tie with their labels permuted, so number the clusters by size, then by first annotator.
        labels = assignment[best].argmax(-1).tolist()
        order = torch.tensor(sorted(range(clusters), key=lambda c: (-labels.count(c), labels.index(c))))
        head.own.copy_(within_ball(free[best, order], bound))
        head.shares.copy_(shares[best, order])
    renumbered = order.argsort()[torch.stack(history)[:, best]]
    return Clustering(head, assignment[best][:, order], float(objective), renumbered)


def _far_apart(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """k-means++ seeds: [points, k] -> [count, k]."""
    seeds = [points[torch.randint(len(points), (), generator=generator)]]
    nearest = torch.full((len(points),), torch.inf)
    for _ in range(count - 1):
        nearest = nearest.minimum((points - seeds[-1]).square().sum(-1))
        seeds.append(points[torch.multinomial(nearest + 1e-12, 1, generator=generator)[0]])
    return torch.stack(seeds)

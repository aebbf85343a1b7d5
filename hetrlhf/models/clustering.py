"""Clustered heads by EM on a fixed representation (Alg 2)."""

from collections.abc import Callable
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

    def basis_errors(self, representation: Representation) -> Tensor | None:
        return self.source.basis_errors(representation)

    def scale_errors(self) -> Tensor | None:
        return self.source.scale_errors()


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

    def m_step(assignment: Tensor, iterations: int = _M_STEP_ITERATIONS) -> Tensor:
        minimise(lambda: penalty().sum() - (assignment * log_likelihood()).sum(), [free], iterations)
        return log_likelihood().detach()

    labels = annotator.bincount(minlength=annotators)
    assignment, history = alternate(log_likelihood().detach(), m_step, labels, rounds, soft)
    # In float32, rounding stops L-BFGS short of the optimum, at a point that differs between machines.
    free.data, basis = free.data.double(), basis.double()
    fit, shares = m_step(assignment, _LAST_M_STEP_ITERATIONS), assignment.mean(1)

    head = ClusteredHead(source, clusters)
    with torch.no_grad():
        each = (fit + shares.log()[:, None]).logsumexp(-1) if soft else (assignment * fit).sum(-1)
        objective, best = (each.sum(-1) - penalty()).max(0)
        order = by_size(history[-1, best], clusters)
        head.own.copy_(within_ball(free[best, order], bound))
        head.shares.copy_(shares[best, order])
    return Clustering(head, assignment[best][:, order], float(objective), order.argsort()[history[:, best]])


def alternate(
    fit: Tensor, m_step: Callable[[Tensor], Tensor], labels: Tensor, rounds: int, soft: bool = False
) -> tuple[Tensor, Tensor]:
    """EM, until the assignment settles. No cluster is left empty.

    `fit` [starts, annotators, clusters] is how well each first cluster explains each annotator, who has
    `labels` [annotators]. `m_step` refits the clusters to an assignment of that shape, and returns their new
    fit. Returns the last assignment, and each E step's clusters [steps, starts, annotators].
    """
    assignment, history = torch.full_like(fit, 1 / fit.shape[-1]), []
    for _ in trange(rounds, desc="Clustering", delay=1, leave=False, disable=None):
        proposed = soft_assignment(fit, assignment.mean(1)) if soft else hard_assignment(fit)
        misfit = -fit.amax(-1) / labels.clamp(min=1)
        previous, assignment = assignment, torch.stack(list(map(fill_empty_clusters, proposed, misfit)))
        history.append(assignment.argmax(-1))
        if len(history) > 1 and (assignment - previous).abs().max() < _SETTLED:
            break
        fit = m_step(assignment)
    return assignment, torch.stack(history)


def by_size(cluster: Tensor, clusters: int) -> Tensor:
    """The clusters, largest first and then by first annotator, since EM's own numbers are arbitrary."""
    chosen = cluster.tolist()
    return torch.tensor(sorted(range(clusters), key=lambda each: (-chosen.count(each), chosen.index(each))))


def _far_apart(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """k-means++ seeds: [points, k] -> [count, k]."""
    seeds = [points[torch.randint(len(points), (), generator=generator)]]
    nearest = torch.full((len(points),), torch.inf)
    for _ in range(count - 1):
        nearest = nearest.minimum((points - seeds[-1]).square().sum(-1))
        seeds.append(points[torch.multinomial(nearest + 1e-12, 1, generator=generator)[0]])
    return torch.stack(seeds)

"""`hetrlhf.pessimistic_policy`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetrlhf import convex
from hetrlhf.api.opening import Run, about_run, check_alpha_and_level, open_run
from hetrlhf.convex.confidence import ConfidenceSet
from hetrlhf.errors import InputError
from hetrlhf.feedback.io.sources import Source
from hetrlhf.feedback.read import read_feedback, require_kind
from hetrlhf.feedback.records import group_indices
from hetrlhf.models.reward.basis_doubt import BasisDoubt
from hetrlhf.models.reward.overfitting import share_of, widened
from hetrlhf.models.reward.uncertainty import member_ellipsoid, on_common_features

PerRow = Sequence[float] | np.ndarray | Tensor


@dataclass(frozen=True)
class CandidatePolicy:
    probabilities: list[float]
    """For each input row; those of one prompt sum to 1."""
    value: float
    """The least mean gain over the reference, less the KL term, that the confidence sets allow."""


def pessimistic_policy(
    run: Run,
    candidates: Source,
    member: str | None = None,
    *,
    alpha: float | None = None,
    beta: float = 0.0,
    reference: PerRow | None = None,
    level: float = 0.95,
    confidence: ConfidenceSet | None = None,
    policy: PerRow | None = None,
    columns: Mapping[str, str] | None = None,
) -> CandidatePolicy:
    """The distribution over each prompt's candidates whose worst case is best (Eq F.2, G.2, F.5).

    Args:
        candidates: rows of `prompt` and `response`.
        member: whom to serve; or give `alpha` to serve the aggregate of all members.
        beta: the weight of the KL divergence from the reference.
        reference: a weight for each row, normalised within prompts; by default uniform.
        level: the chance that the value holds. For an aggregate it is shared among the members.
        confidence: a set from `hetrlhf.confidence_set`, in place of `member` and `level`.
        policy: a weight for each row. It is valued as it stands, and nothing is optimised.
    """
    if sum(given is not None for given in (member, alpha, confidence)) > 1:
        raise InputError("give only one of member, alpha and confidence")
    check_alpha_and_level(alpha, level)
    feedback = read_feedback(
        candidates, columns, features=about_run(run).get("features"), responses_only=True
    )
    require_kind(feedback, ["demonstrations"], "a pessimistic policy")
    grid = _Grid(group_indices(feedback.prompt))
    base = grid.spread(np.ones(len(feedback)) if reference is None else reference, "reference")
    given = None if policy is None else grid.spread(policy, "policy")
    model = open_run(run)
    members = list(range(len(model.members)))
    if alpha is None:
        members = [0 if confidence else model.member_index(member)]
    each_level = 1 - (1 - level) / len(members)
    sets: list[Any] = [confidence or member_ellipsoid(model.head, own, each_level) for own in members]
    representation, items = model.backbone.represent(feedback), feedback.items[grid.rows, 0]
    if confidence and model.head.exact_basis(representation[:1]) is None:
        raise InputError("this run's head is not linear in its weights, so name a member in place of a set")
    features, sets = on_common_features(model.head, representation, members, sets)
    features, share = features[items], None if confidence else share_of(model)
    sets = [widened(each, share, level) for each in sets]
    errors = model.head.basis_errors(representation)
    if errors is not None and len(sets[0].centre) == features.shape[-1] == errors.shape[-1]:
        doubt = BasisDoubt(errors[:, items])
        features, sets = torch.cat([features, doubt.features], -1), [doubt.extended(each) for each in sets]

    problem: dict[str, Any] = {"features": features, "reference": base, "beta": beta}
    if alpha is None:
        problem["confidence"] = sets[0]
        optimise: Any = convex.pessimistic_policy
        evaluate: Any = convex.pessimistic_value
    else:
        if model.head.scales:
            sets = list(map(convex.Ellipsoid.scaled, sets, model.head.scales))
        problem |= {"sets": sets, "alpha": alpha, "weights": model.member_weights()}
        optimise, evaluate = convex.aggregated_pessimistic_policy, convex.aggregated_pessimistic_value
    found, value = optimise(**problem) if given is None else (given, evaluate(policy=given, **problem))
    return CandidatePolicy(grid.gather(found / found.sum(-1, keepdim=True)), value)


class _Grid:
    """Rows laid out as [prompts, candidates]. Short sets are padded by repeating their rows at weight 0."""

    def __init__(self, groups: list[np.ndarray]) -> None:
        sizes = np.array([len(group) for group in groups])
        self.rows = np.stack([np.resize(group, sizes.max()) for group in groups])
        self.real = np.arange(sizes.max()) < sizes[:, None]

    def spread(self, values: PerRow, name: str) -> Tensor:
        per_row = np.asarray(values, float)
        if per_row.shape != (self.real.sum(),):
            raise InputError(f"the {name} needs one weight for each of the {self.real.sum():,} rows")
        return torch.from_numpy(per_row[self.rows] * self.real)

    def gather(self, table: Tensor) -> list[float]:
        return np.bincount(self.rows.ravel(), table.flatten().numpy()).tolist()

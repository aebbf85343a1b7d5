"""The formulas, as pure functions of tensors."""

from hetrlhf.functional.aggregation import (
    aggregate_rewards,
    aggregate_rewards_prime,
    aggregate_rewards_scale_free,
    anchor_rewards,
)
from hetrlhf.functional.assignment import fill_empty_clusters, hard_assignment, soft_assignment
from hetrlhf.functional.diagnostics import concentrability, diversity, label_discrepancy
from hetrlhf.functional.divergences import divergence, log_divergence
from hetrlhf.functional.likelihoods import (
    comparison_loss,
    log_win_probability,
    opinion_loss,
    ordinal_loss,
    ranking_loss,
    rating_loss,
)
from hetrlhf.functional.pooling import pool_opinions, pool_rewards

__all__ = [
    "aggregate_rewards",
    "aggregate_rewards_prime",
    "aggregate_rewards_scale_free",
    "anchor_rewards",
    "comparison_loss",
    "concentrability",
    "divergence",
    "diversity",
    "fill_empty_clusters",
    "hard_assignment",
    "label_discrepancy",
    "log_divergence",
    "log_win_probability",
    "opinion_loss",
    "ordinal_loss",
    "pool_opinions",
    "pool_rewards",
    "ranking_loss",
    "rating_loss",
    "soft_assignment",
]

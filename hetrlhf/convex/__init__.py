"""Confidence sets, pessimism and mechanism design."""

from hetrlhf.convex.aggregated import aggregated_pessimistic_policy, aggregated_pessimistic_value
from hetrlhf.convex.confidence import ConfidenceSet, fit_ellipsoid, fit_likelihood_ratio_set, paper_ellipsoid
from hetrlhf.convex.ellipsoid import Ellipsoid
from hetrlhf.convex.likelihood import HeadLoss, LikelihoodRatioSet
from hetrlhf.convex.mechanism import Outcome, solve_mechanism
from hetrlhf.convex.misreport import Misreport, best_misreport
from hetrlhf.convex.pessimism import Pessimistic, pessimistic_policy, pessimistic_value
from hetrlhf.convex.solver import SolverError
from hetrlhf.convex.vcg import log_vcg_costs, reward_vcg_costs, vcg_costs

__all__ = [
    "ConfidenceSet",
    "Ellipsoid",
    "HeadLoss",
    "LikelihoodRatioSet",
    "Misreport",
    "Outcome",
    "Pessimistic",
    "SolverError",
    "aggregated_pessimistic_policy",
    "aggregated_pessimistic_value",
    "best_misreport",
    "fit_ellipsoid",
    "fit_likelihood_ratio_set",
    "log_vcg_costs",
    "paper_ellipsoid",
    "pessimistic_policy",
    "pessimistic_value",
    "reward_vcg_costs",
    "solve_mechanism",
    "vcg_costs",
]

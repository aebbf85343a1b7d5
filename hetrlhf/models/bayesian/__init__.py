"""The Bayesian head: the population's reward plus a deviation for each annotator, with learned shrinkage."""

from hetrlhf.models.bayesian.head import BayesianHead, fit_bayesian_head

__all__ = ["BayesianHead", "fit_bayesian_head"]

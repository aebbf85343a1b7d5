"""The Bayesian head: the population's reward plus a deviation for each annotator, with learned shrinkage."""

from hetrlhf.models.bayesian.fit import fit_bayesian_head
from hetrlhf.models.bayesian.head import BayesianHead

__all__ = ["BayesianHead", "fit_bayesian_head"]

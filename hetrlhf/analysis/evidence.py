"""How strongly held-out predictions speak for personal tastes."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats
from scipy.special import logit

from hetrlhf.analysis import people
from hetrlhf.analysis.design import Design
from hetrlhf.analysis.reversals import FOLD_OVERLAP, reversal_score
from hetrlhf.analysis.significance import Gain, gain_over_judgments, variance_of_sum
from hetrlhf.analysis.validation import PEERS, HeldOut

LEVEL = 0.025
_HINT = 0.2  # far enough from LEVEL that another seed does not cross both
_SCORE_OF_A_HINT = 2.0
_LEAST_LINKED = 0.8


@dataclass(frozen=True)
class Evidence:
    p: float
    """Of such evidence, if everyone had one taste."""
    hint: bool
    confounded: bool
    """Whether a difference between people could be one between the prompts that they were given."""
    clearest: HeldOut
    leaning: np.ndarray  # [annotators], who favours a side
    steady: list[HeldOut]
    """The validations, without those annotators."""

    @classmethod
    def of(cls, validations: list[HeldOut], design: Design) -> Self:
        """The first validation is the usual one, and has the `noise` model."""
        usual, leaning = validations[0], people.leaning(validations[0])
        scores = [reversal_score(each, leaning) for each in validations]
        reversed_p = min(float(stats.norm.sf(max(scores))) * len(scores), 1)
        alone = np.isnan(usual.predictions[PEERS][usual.familiar]).mean()
        linked = design.largest_group >= _LEAST_LINKED and alone < 0.5

        # Log loss shows a subtle difference sooner than reversals do, but has other causes too.
        steady = [each.select(~np.append(leaning, False)[each.pairs.annotator]) for each in validations]
        with_peers = steady[0].select(~np.isnan(steady[0].predictions[PEERS]))
        pooled, noise, peers = (lead(with_peers, "shared", other).p for other in ("pooled", "noise", PEERS))
        sharper_p = max(pooled, noise, peers)
        p = min(reversed_p, sharper_p) if linked and reversed_p < _HINT else reversed_p
        # Personal models that gain, and yet do no better than their peers', have learned who was given what.
        confounded = not linked or (max(pooled, noise) < LEVEL and peers >= _HINT)
        hint = min(p, 2 * sharper_p) < _HINT or _deviation_score(with_peers) > _SCORE_OF_A_HINT
        return cls(p, hint, confounded, validations[int(np.argmax(scores))], leaning, steady)


def _deviation_score(held: HeldOut) -> float:
    """A z score for people's departures from their peers pointing the way that the `noise` model errs.

    It does not pay for overfitting, so it is keen and steady; but very uneven noise raises it too.
    """
    own, peers, noise = (held.predictions[name].clip(1e-6, 1 - 1e-6) for name in ("shared", PEERS, "noise"))
    terms = held.weight * (logit(own) - logit(peers)) * (held.pairs.values[:, 0] - noise)
    if not terms.any():
        return 0.0
    return float(terms.sum()) / math.sqrt(FOLD_OVERLAP * variance_of_sum(terms, held.pairs))


def lead(held: HeldOut, model: str, other: str) -> Gain:
    """By how much `model` has the lower log loss."""
    return gain_over_judgments(held.losses(other) - held.losses(model), held.pairs)

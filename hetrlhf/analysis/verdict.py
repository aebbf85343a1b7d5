"""From held-out predictions to a decision, and the decision in plain words."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from hetrlhf.analysis.significance import Gain, gain_over_annotators, gain_over_judgments
from hetrlhf.analysis.validation import MAX_CLUSTERS, HeldOut, clustered_name
from hetrlhf.feedback.records import ANONYMOUS, Feedback

Finding = Literal["disagree", "noisy", "agree", "one_annotator", "single_labels", "too_few_rows"]

LEVEL = 0.025
_FEWEST_TO_TEST = 40
_FEWEST_TO_CLEAR = 200  # with fewer, finding nothing says nothing


@dataclass(frozen=True)
class Verdict:
    finding: Finding
    best: str
    """The model to refit: pooled, shared, clustered or independent."""
    clusters: int = 1
    p: float | None = None
    """That personal tastes predict no better than one reward does, with or without uneven noise."""


def decide(held: HeldOut, feedback: Feedback) -> Verdict:
    labels = np.bincount(feedback.annotator[feedback.annotator != ANONYMOUS])
    if np.count_nonzero(labels) < 2:
        return Verdict("one_annotator", "pooled")
    if np.count_nonzero(labels > 1) < 2:
        return Verdict("single_labels", "pooled")
    if held.familiar.sum() < _FEWEST_TO_TEST or "shared" not in held.predictions:
        return Verdict("too_few_rows", "pooled")

    def lead(model: str, other: str) -> Gain:
        return gain_over_judgments(held.losses(other) - held.losses(model), held.pairs)

    # Knowing who is careless improves the log loss too, so tastes must beat that model as well.
    p = max(lead("shared", "pooled").p, lead("shared", "noise").p)
    best = "shared" if lead("shared", "pooled").mean > 0 else "pooled"
    if p >= LEVEL:
        if lead("noise", "pooled").p < LEVEL:
            return Verdict("noisy", best, p=p)
        return Verdict("agree" if held.familiar.sum() >= _FEWEST_TO_CLEAR else "too_few_rows", best, p=p)

    counts = [count for count in range(2, MAX_CLUSTERS + 1) if clustered_name(count) in held.predictions]
    if not counts:
        return Verdict("disagree", best, p=p)
    finest = clustered_name(min(counts, key=lambda count: held.losses(clustered_name(count)).mean()))
    clusters = next(count for count in counts if lead(finest, clustered_name(count)).p >= LEVEL)
    # The shared model degrades most gently, so another takes its place only by a standard error or more.
    rivals = {"clustered": lead(clustered_name(clusters), best), "independent": lead("independent", best)}
    rival = max(rivals, key=lambda name: rivals[name].mean - rivals[name].error)
    return Verdict("disagree", rival if rivals[rival].mean > rivals[rival].error else best, clusters, p)


def in_words(verdict: Verdict, held: HeldOut) -> list[str]:
    """A headline, then sentences that back it."""
    if verdict.finding == "one_annotator":
        return [
            "Cannot tell: fewer than two annotators are named.",
            "Disagreement needs an `annotator` column with at least two people in it.",
        ]
    if verdict.finding == "single_labels":
        return [
            "Cannot tell: annotators have a single label each.",
            "One label cannot show whether a person differs from the rest or slipped. Collect several each.",
        ]
    if verdict.finding == "too_few_rows":
        return [
            "Cannot tell: there are too few rows.",
            f"Only {held.familiar.sum():,} held-out comparisons are by annotators with other labels to learn "
            f"from. It takes {_FEWEST_TO_CLEAR} or more to say that annotators agree.",
        ]
    model = clustered_name(verdict.clusters) if verdict.best == "clustered" else verdict.best
    model = "shared" if model == "pooled" else model
    gain = gain_over_annotators(100 * (held.correct(model) - held.correct("pooled")), held.pairs)
    accuracy = (
        f"A personal model predicts {held.correct(model).mean():.1%} of held-out comparisons and a "
        f"pooled one {held.correct('pooled').mean():.1%}: {gain.mean:+.1f} points "
        f"(95% interval {gain.low:+.1f} to {gain.high:+.1f})."
    )
    if verdict.finding == "agree":
        advice = "One reward model serves them as well as anything tried here; more labels might show more."
        return ["No sign that your annotators disagree systematically.", accuracy, advice]
    if verdict.finding == "noisy":
        advice = "Nothing shows that they want different things. Check the annotators who look random."
        return [
            "Your annotators differ in how noisy they are, but show no systematic disagreement.",
            accuracy,
            advice,
        ]
    sentences = ["Your annotators disagree systematically.", accuracy]
    if gain.low <= 0:
        sentences.append("The evidence is in better probabilities; the gain in accuracy is not yet clear.")
    return [*sentences, _about_clusters(verdict.clusters, held)]


def _about_clusters(clusters: int, held: HeldOut) -> str:
    if clusters == len(held.pairs.annotators):
        return f"No two of the {clusters} are alike enough to share a cluster."
    shortfall = held.losses(clustered_name(clusters)) - held.losses("shared")
    if gain_over_judgments(shortfall, held.pairs).p >= LEVEL:
        return f"They fall into {clusters} clusters, which predict about as well as a head for each person."
    return (
        f"They differ by degrees rather than in camps: {clusters} clusters summarise them, but a head for "
        "each person predicts better."
    )

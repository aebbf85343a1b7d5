"""From held-out predictions to a decision."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
from scipy import stats

from hetrlhf.analysis import people
from hetrlhf.analysis.candidates import MODELS, NO_EXTRAS, Extras
from hetrlhf.analysis.design import Design, read_alike, sides_follow_text
from hetrlhf.analysis.evidence import LEVEL, Evidence, lead
from hetrlhf.analysis.reversals import expected_score
from hetrlhf.analysis.significance import gain_over_judgments
from hetrlhf.analysis.validation import MAX_CLUSTERS, PEERS, HeldOut, clustered_name, cross_validate
from hetrlhf.feedback.identity import judgments, text_numbers
from hetrlhf.feedback.ratings import compared
from hetrlhf.feedback.records import ANONYMOUS, PADDING, Feedback
from hetrlhf.feedback.splits import usual_unit
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.representation import Representation

Finding = Literal["disagree", "noisy", "agree", "unclear", "one_annotator", "single_labels", "too_few_rows"]
Doubt = Literal["unreadable", "prompts", "sides", "borderline", "unpredictable", "few_labels"]

FEWEST_TO_TEST = 40
MOST_TIMES = 50
_SCORE_TO_SETTLE = 2.8  # passes LEVEL four times in five
_LEAST_ACCURACY = 0.55
_SECOND_EFFORT = 4
_MOST_UNREADABLE = 0.1
_SIDES_GIVEN_AWAY = 0.8
_LEAST_SHARED_TEXTS = 0.25


@dataclass(frozen=True)
class Verdict:
    finding: Finding
    best: str = "pooled"
    """The model to refit: pooled, shared, clustered or independent."""
    clusters: int = 1
    camps: bool | None = None
    """Whether the clusters predict about as well as a head for each person."""
    p: float | None = None
    """Of such evidence for personal tastes, if everyone had one."""
    doubt: Doubt | None = None
    """Why the finding is unclear."""
    more_labels: int | None = None
    """About how many would settle an unclear finding, where labels like these can."""
    minority: list[int] = field(default_factory=list)
    """Annotators who mostly oppose the pooled model, clearest first."""
    leaning: list[int] = field(default_factory=list)


def examine(
    representation: Representation,
    pairs: Feedback,
    seed: int = 0,
    models: tuple[str, ...] = MODELS,
    unknown_tokens: float = 0.0,
    extras: Extras = NO_EXTRAS,
) -> tuple[Verdict, list[HeldOut]]:
    """The verdict on comparisons or ratings, and the validations that it rests on, the usual one first.

    `unknown_tokens` is the share of the responses' tokens that the backbone does not know.
    """
    labels = np.bincount(pairs.annotator[pairs.annotator != ANONYMOUS])
    design = Design(representation, pairs) if np.count_nonzero(labels > 1) > 1 else None
    validate = partial(cross_validate, representation, pairs, seed=seed, design=design, extras=extras)
    held = [validate(usual_unit(pairs), models=models)]
    few = tuple(name for name in models if name == "clustered")
    if held[0].unit == "prompt" and _share_of_shared_texts(pairs) >= _LEAST_SHARED_TEXTS:
        # People may differ over these very texts in ways that no feature carries to new ones.
        held.append(validate("judgment", models=few))
    if design is None:
        return Verdict("single_labels" if np.count_nonzero(labels) > 1 else "one_annotator"), held
    if not _testable(held[0]):
        return Verdict("too_few_rows"), held
    verdict = _decided(held, representation, pairs, design, unknown_tokens)
    if verdict.doubt == "borderline":  # the sampler's own noise may be what hides the answer
        no_heads = replace(extras, heads={})
        again = validate(held[0].unit, models=("noise", *few), effort=_SECOND_EFFORT, extras=no_heads)
        held[0] = replace(again, predictions=held[0].predictions | again.predictions)
        second = _decided(held, representation, pairs, design, unknown_tokens)
        verdict = second if second.finding in ("disagree", "unclear") else verdict
    return verdict, held


def _testable(held: HeldOut) -> bool:
    return held.familiar.sum() >= FEWEST_TO_TEST and PEERS in held.predictions


def _decided(
    held: list[HeldOut], representation: Representation, pairs: Feedback, design: Design, unknown_share: float
) -> Verdict:
    usual, evidence = held[0], Evidence.of(list(filter(_testable, held)), design)
    opposed, suspects = people.minority(usual, evidence.leaning)
    best = "shared" if lead(usual, "shared", "pooled").mean > 0 else "pooled"
    verdict = Verdict("unclear", best, p=evidence.p, leaning=evidence.leaning.nonzero()[0].tolist())
    if evidence.p < LEVEL:
        found = replace(verdict, finding="disagree", best="shared", minority=opposed)
        return _with_clusters(found, evidence.clearest)

    # No disagreement was shown. That is news only if there is no hint of any, and it would have shown.
    if max(unknown_share, read_alike(representation, compared(pairs))) > _MOST_UNREADABLE:
        return replace(verdict, doubt="unreadable")
    if evidence.confounded:
        return replace(verdict, doubt="prompts")
    if verdict.leaning and sides_follow_text(representation, pairs.comparisons()) >= _SIDES_GIVEN_AWAY:
        return replace(verdict, doubt="sides")
    if evidence.hint or opposed:
        times = (_SCORE_TO_SETTLE / max(stats.norm.isf(evidence.p), 1)) ** 2  # scores grow as labels' root
        return replace(verdict, doubt="borderline", more_labels=_more(times, pairs), minority=suspects)
    doubt, needed = _blindness(evidence.steady, pairs)
    if doubt:
        return replace(verdict, doubt=doubt, more_labels=_more(needed, pairs), minority=suspects)
    uneven = verdict.leaning or lead(usual, "noise", "pooled").p < LEVEL
    return replace(verdict, finding="noisy" if uneven else "agree")


def _with_clusters(verdict: Verdict, held: HeldOut) -> Verdict:
    counts = [count for count in range(2, MAX_CLUSTERS + 1) if clustered_name(count) in held.predictions]
    if not counts:
        return verdict
    finest = clustered_name(min(counts, key=lambda count: held.losses(clustered_name(count)).mean()))
    clusters = next(count for count in counts if lead(held, finest, clustered_name(count)).p >= LEVEL)
    # The shared model degrades most gently, so another takes its place only by a standard error or more.
    names = {"clustered": clustered_name(clusters), "independent": "independent"}
    leads = {name: lead(held, key, "shared") for name, key in names.items() if key in held.predictions}
    margins = {"shared": 0.0} | {name: own.mean - own.error for name, own in leads.items()}
    camps = lead(held, "shared", names["clustered"]).p >= LEVEL
    return replace(verdict, best=max(margins, key=margins.__getitem__), clusters=clusters, camps=camps)


def _blindness(validations: list[HeldOut], pairs: Feedback) -> tuple[Doubt | None, float | None]:
    """Why a difference worth finding might have gone unseen, and how many times the labels would show it."""
    decided = [each.select(each.pairs.values[:, 0] != 0.5) for each in validations]
    held = max(decided, key=lambda each: each.correct("pooled").sum() / max(len(each.pairs), 1))
    if len(held.pairs) < FEWEST_TO_TEST:
        return "unpredictable", None
    edge, least = gain_over_judgments(held.correct("pooled") - 0.5, held.pairs), _LEAST_ACCURACY - 0.5
    if edge.p >= LEVEL or edge.mean < least:
        times = (_SCORE_TO_SETTLE * edge.error / least) ** 2
        return "unpredictable", max(times, 2) if 1 < times < MOST_TIMES else None
    weighted = Pairs.of(pairs)
    labels = weighted.member.bincount(weighted.weight, len(pairs.annotators) + 1)[:-1].numpy()
    tried = np.geomspace(1, MOST_TIMES, 15).tolist()
    needed = next((times for times in tried if expected_score(held, labels, times) >= _SCORE_TO_SETTLE), None)
    return (None, None) if needed == 1 else ("few_labels", needed)


def _more(times: float | None, pairs: Feedback) -> int | None:
    return None if times is None else int(float(f"{(times - 1) * len(pairs):.2g}"))


def _share_of_shared_texts(pairs: Feedback) -> float:
    """Of the comparisons, those whose texts somebody else judged too."""
    text, present = text_numbers(pairs), pairs.items != PADDING
    _, first = np.unique(judgments(pairs)[present], return_index=True)
    judges = np.bincount(text[pairs.items][present][first], minlength=len(text))
    return float(((judges[text[pairs.items]] > 1) | ~present).all(axis=1).mean())

"""`hetrlhf.confidence_set`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, get_args

from hetrlhf.api.opening import Run, about_run, open_run
from hetrlhf.convex.confidence import (
    ConfidenceSet,
    checked_level,
    fit_likelihood_ratio_set,
    paper_ellipsoid,
    share_limits,
)
from hetrlhf.errors import InputError
from hetrlhf.feedback.io.sources import Source
from hetrlhf.feedback.read import read_feedback, require_kind
from hetrlhf.feedback.records import TRAIN, UNSPLIT
from hetrlhf.models.reward.overfitting import share_of, widened
from hetrlhf.models.reward.uncertainty import member_ellipsoid

SetKind = Literal["calibrated", "likelihood_ratio", "paper"]


def confidence_set(
    run: Run,
    member: str | None = None,
    level: float = 0.95,
    bound: float | None = None,
    *,
    kind: SetKind = "calibrated",
    data: Source | None = None,
    columns: Mapping[str, str] | None = None,
    **paper: Any,
) -> ConfidenceSet:
    """The heads that one member's training records leave possible.

    Args:
        member: an annotator, cluster or axis; it may be left out if the run has one member.
        level: the chance of holding the true head.
        bound: the paper's B, a limit on the head's norm.
        kind: the calibrated ellipsoid, the likelihood-ratio set (Eq G.1), or Eq F.1 with the paper's radius.
        data: the training feedback, for the last two kinds: a run keeps none. Its held-out rows are left out.
        paper: `max_reward`, and other settings of `hetrlhf.convex.paper_ellipsoid`.
    """
    checked_level(level)
    if kind not in get_args(SetKind):
        raise InputError(f"the kind of set is calibrated, likelihood_ratio or paper, not {kind!r}")
    if (data is None) != (kind == "calibrated"):
        raise InputError("pass the training feedback as `data` for every kind of set but the calibrated one")
    if "max_reward" not in paper if kind == "paper" else paper:
        raise InputError("the paper's set needs `max_reward`, and the other kinds take none of its settings")
    if data is None:
        model = open_run(run)
        found = member_ellipsoid(model.head, model.member_index(member), level, bound)
        linear = model.head.sample is None  # no other head's reward scales with its weights
        return widened(found, share_of(model), level) if linear else found

    about = about_run(run)
    rated = about["member_kind"] == "axis"
    feedback = read_feedback(
        data, columns, axes=about["members"] if rated else None, features=about.get("features")
    )
    require_kind(feedback, ["ratings"] if rated else ["comparisons", "rankings"], "this run's confidence set")
    model = open_run(run)
    head, index = model.head, model.member_index(member)
    own = rated or len(model.members) == 1 or model.member_of(feedback).numpy() == index
    feedback = feedback.select(((feedback.split == TRAIN) | (feedback.split == UNSPLIT)) & own).compact()
    if not len(feedback):
        raise InputError(f"{feedback.source}: no training row belongs to {model.members[index]!r}")
    seen = head.observations(model.backbone.represent(feedback), feedback, model.member_of(feedback))
    if seen is None or seen.scorer.basis is None:
        raise InputError(f"the {kind} set is defined only for a head that is linear in its weights")
    loss = seen.head_loss(index)
    if kind == "likelihood_ratio":
        ratio, share = fit_likelihood_ratio_set(loss, level, bound), share_of(model)
        # Labels overstate a basis that was fitted to them, so other evidence says how much may be noise.
        least, nothing = 1.0 if share is None else float(share_limits(share, level)[0]), 0 * ratio.centre
        if head.scale_errors() is not None and member_ellipsoid(head, index, level).contains(nothing):
            least = 0
        rise = loss.value(least * ratio.centre) - loss.value(ratio.centre)
        return replace(ratio, budget=max(ratio.budget, 1.001 * rise))
    centre = head.weights()[index].detach()
    settings: dict[str, Any] = {"members": len(model.members), "level": level, "bound": bound} | paper
    return paper_ellipsoid(loss.features[:, 0], centre, **settings)

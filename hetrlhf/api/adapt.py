"""`hetrlhf.adapt`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hetrlhf.api.lookalikes import attributes_for, expecting
from hetrlhf.api.opening import (
    Precision,
    Run,
    on_its_scale,
    open_run,
    require_findable_annotators,
    require_preferences,
)
from hetrlhf.api.profile import for_profile, read_profiles, with_profiles
from hetrlhf.api.profile import profile as profile_of
from hetrlhf.api.steered import following, reward_run
from hetrlhf.api.training_rows import read_preferences, without
from hetrlhf.errors import InputError
from hetrlhf.feedback.io.sources import Source
from hetrlhf.feedback.rankings import require_implied_preference
from hetrlhf.feedback.ratings import on_one_axis
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import ANONYMOUS, TEST
from hetrlhf.files import atomic, require_unused, require_writable

logger = logging.getLogger(__name__)


def adapt(
    run: Run,
    data: Source,
    out: str | Path | None = None,
    *,
    profile: str | Path | None = None,
    attributes: Source | None = None,
    columns: Mapping[str, str] | None = None,
    precision: Precision = "auto",
) -> Any:
    """The run once it has learned the labels in `data` (Alg 5); also written to the folder `out`.

    They may be by new people or by people whom it knows. Nobody else's scores change. For one person's
    labels, `profile` is a small file to keep them in; if it is there already, these are added to it.
    With `attributes`, a table like `compare`'s, newcomers start near people like them. The run is a reward,
    or a steerable policy.
    """
    if out is not None:
        require_unused(out)
    if profile is not None:
        require_writable(profile)
    given, run = run, reward_run(run)
    about = require_preferences(run, "adapt")
    earlier = read_profiles(profile if profile and Path(profile).exists() else None)
    feedback = for_profile(read_feedback(data, columns, features=about.get("features")), earlier)
    require_findable_annotators(about, feedback)
    feedback = without(feedback, feedback.annotator == ANONYMOUS, "name no annotator")
    known = about["annotators"].keys() | {each.annotator for each in earlier}
    if not feedback.rated:
        feedback = read_preferences(feedback, None, "adapt")
    else:  # they stay ratings, to be set beside those of other sittings
        feedback = without(feedback, feedback.split == TEST, "are test rows, which never train")
        feedback = on_its_scale(about, feedback)
        if feedback.kind == "ratings" and known.isdisjoint(feedback.annotators) and not about.get("rated"):
            require_implied_preference(on_one_axis(feedback))
    names = {*feedback.annotators, *(each.annotator for each in earlier)}
    if profile is not None and len(names) > 1:
        raise InputError(f"{profile} is for one person, and these labels make {len(names):,}")
    described = attributes_for(about, attributes, feedback, columns)
    model = with_profiles(open_run(run, precision), earlier)
    model = expecting(model, feedback.annotators, described) if described else model
    from hetrlhf.models.reward.history import Labels
    from hetrlhf.models.reward.people import own_member, with_labels
    from hetrlhf.runs.folder import save

    for note in feedback.notes:
        logger.warning(note)
    texts = model.backbone.represent(feedback)
    adapted, counted = with_labels(model, [Labels.of(own, texts) for own in feedback.by_kind()])
    if described:
        adapted.head = adapted.head.replaced(expected={})
    new = len(names - known)
    logger.info(
        f"Read {len(feedback):,} records, by {new:,} new annotators and {len(names) - new:,} known ones."
    )
    if counted:
        logger.warning(f"Left out {counted:,} comparisons that these annotators had made in training.")
    if model.trained is None and names & (model.annotators.keys() - model.history.people):
        logger.warning("This run does not list its training rows, so any that are given again count twice.")
    if model.member_kind != "cluster" and (alike := sum(own_member(adapted, name) is None for name in names)):
        logger.info(f"{alike:,} of them show no clear difference from the pooled reward, and share it.")
    result = following(given, adapted)
    if out is not None:
        with atomic(out) as folder:
            save(result, folder)
    if profile is not None:
        profile_of(adapted, *names).save(profile)
    return result

"""`hetrlhf.profile`, and taking profiles wherever a run scores for people."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hetrlhf.api.opening import Precision, Run, open_run
from hetrlhf.api.steered import following, reward_run
from hetrlhf.errors import InputError
from hetrlhf.feedback.records import Feedback

if TYPE_CHECKING:
    from hetrlhf.models.reward import RewardModel
    from hetrlhf.runs.history import Profile

type Profiles = str | Path | Profile | Sequence[str | Path | Profile] | None


def profile(run: Run, annotator: str) -> "Profile":
    """One of the run's people, apart from the model. It suits that run, and all that share its training."""
    from hetrlhf.runs.history import Profile

    model = open_run(reward_run(run))
    if (name := str(annotator).strip()) not in model.annotators:
        raise InputError(f"the run has no annotator {name!r}; `adapt` adds one")
    return Profile(name, model.identity(), model.history.labels_of([name]))


def read_profiles(profiles: Profiles) -> "list[Profile]":
    if not profiles:
        return []
    from hetrlhf.runs.history import Profile

    listed = [profiles] if isinstance(profiles, str | Path | Profile) else profiles
    return [each if isinstance(each, Profile) else Profile.load(each) for each in listed]


def for_profile(feedback: Feedback, profiles: "list[Profile]") -> Feedback:
    """A table that names nobody is for the person whose profile is given."""
    if feedback.annotators or not profiles:
        return feedback
    if len(names := list({each.annotator for each in profiles})) > 1:
        raise InputError(f"{feedback.source}: with several profiles, it needs an 'annotator' column")
    return replace(feedback, annotators=names, annotator=0 * feedback.annotator, spare={})


def knowing(run: Any, profiles: "list[Profile]", precision: Precision | None) -> Any:
    """A reward run or a steerable policy, with these people added."""
    return following(run, with_profiles(open_run(reward_run(run), precision), profiles))


def with_profiles(model: "RewardModel", profiles: "list[Profile]") -> "RewardModel":
    from hetrlhf.models.reward.people import with_labels

    identity = model.identity() if profiles else None
    for each in profiles:
        if each.run != identity:
            raise InputError(
                f"{each.source} was made for another run; make a new one from {each.annotator!r}'s labels"
            )
    tables = [table for each in profiles for table in each.tables]
    return with_labels(model, tables)[0] if tables else model

"""Commands on a steerable policy, whose people are those of the reward run inside it."""

from pathlib import Path
from typing import Any

from hetrlhf.api.opening import Run, about_run
from hetrlhf.errors import InputError
from hetrlhf.runs.manifest import FOLLOWED_RUN, MODEL_FOLDER, is_run


def is_steerable(run: Any) -> bool:
    """`run` may be a model's name too."""
    return (not isinstance(run, str | Path) or is_run(run)) and "steering" in about_run(run, None)


def reward_run(run: Any) -> Run:
    """A reward run itself, or the one that a steerable policy follows."""
    if is_steerable(run):
        return Path(run) / MODEL_FOLDER / FOLLOWED_RUN if isinstance(run, str | Path) else run.reward
    if about_run(run, None)["type"] == "policy":
        raise InputError("a reward run is needed here, or a policy from conf/policy/personal.yaml")
    return run


def following(run: Any, reward: Any) -> Any:
    """What `run` becomes once its `reward_run` has become `reward`."""
    if not is_steerable(run):
        return reward
    from hetrlhf.runs.folder import load

    return (load(run) if isinstance(run, str | Path) else run).following(reward)

"""`hetrlhf.forget`."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hetrlhf.api.opening import about_run
from hetrlhf.api.steered import following, is_steerable, reward_run
from hetrlhf.errors import InputError
from hetrlhf.files import atomic, require_unused
from hetrlhf.models.members import require_exact_ids

if TYPE_CHECKING:
    from hetrlhf.models.policy import Policy
    from hetrlhf.models.reward import RewardModel


def forget(
    run: "str | Path | RewardModel | Policy", annotator: str | Sequence[str], out: str | Path | None = None
) -> Any:
    """The run without these people's ids, own weights and records; also written to the folder `out`.

    What their labels taught the parts that everyone shares stays until those are fitted again.
    """
    if out is not None:
        require_unused(out)
    about, listed = about_run(run, None), [annotator] if isinstance(annotator, str | int) else annotator
    require_exact_ids(names := {str(name).strip() for name in listed}, about["annotators"])
    if unknown := names - about["annotators"].keys():
        raise InputError(f"the run has no annotator {min(unknown)!r}")
    from hetrlhf.models.reward.people import without_people
    from hetrlhf.runs.folder import load, save

    def opened() -> Any:
        return load(run, device="cpu") if isinstance(run, str | Path) else run

    if is_steerable(run):
        model = following(run, forget(reward_run(run), list(names)))
    elif about["type"] == "policy":
        others = {name: member for name, member in about["annotators"].items() if name not in names}
        for name in names:
            if (member := about["annotators"][name]) not in others.values() and about["members"][
                member
            ] == name:
                raise InputError(f"this run has a policy for {name!r} alone; train it again without them")
        model = copy.copy(opened())
        model.annotators = others
    else:
        model = without_people(opened(), names)
    if out is not None:
        with atomic(out) as folder:
            save(model, folder)
    return model

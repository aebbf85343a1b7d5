"""Newcomers who start near the people whose attributes they share."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hetrlhf.analysis.attributes import Attributes, read_attributes
from hetrlhf.errors import InputError
from hetrlhf.feedback.io.sources import Source, source_name
from hetrlhf.feedback.records import Feedback

if TYPE_CHECKING:
    from hetrlhf.models.reward import RewardModel

logger = logging.getLogger(__name__)


def attributes_for(
    about: Mapping[str, Any], source: Source | None, feedback: Feedback, columns: Mapping[str, str] | None
) -> Attributes | None:
    """Those of `feedback.annotators`, if the run has a use for any. `about` is `about_run`."""
    if source is None:
        return None
    attributes = read_attributes(source, feedback.annotators, columns)
    if not (wanted := about.get("attributes")):
        logger.warning("The attributes are not used: `compare` was given none that predict tastes.")
        return None
    if missing := [name for name in wanted if name not in attributes.columns]:
        raise InputError(
            f"{source_name(source)}: missing column '{missing[0]}', which this run starts people from"
        )
    return attributes


def expecting(model: "RewardModel", names: list[str], attributes: Attributes) -> "RewardModel":
    """The same scores, from a head that knows where those of these people who were not in training start."""
    head: Any = model.head
    trained = model.annotators.keys() - (model.history.people - model.history.starts.keys())
    shifts = zip(names, head.lookalikes(attributes.columns), strict=True)
    expectant = model.with_head(
        head.replaced(expected={name: own for name, own in shifts if name not in trained})
    )
    expectant.trained, expectant.history, expectant.origin = model.trained, model.history, model.origin
    return expectant


def with_strangers(model: "RewardModel", names: list[str], attributes: Attributes) -> "RewardModel":
    """A model with a member for each of these people whom it did not know, and who has any attribute."""
    described = zip(names, zip(*attributes.columns.values(), strict=True), strict=True)
    new = [name for name, values in described if any(values) and name not in model.annotators]
    known = expecting(model, names, attributes)
    known.head = known.head.with_unlabelled(new)  # type: ignore[operator]
    known.annotators = model.annotators | {name: at for at, name in enumerate(new, len(model.members))}
    known.members = model.members + new
    return known

"""Whom each row of `generate` is for: which policy samples, and whose reward picks."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetrlhf.api.opening import require_findable_annotators
from hetrlhf.errors import InputError
from hetrlhf.feedback.records import Feedback
from hetrlhf.models.members import default_member, find_member

logger = logging.getLogger(__name__)

ALL_MEMBERS = -1


@dataclass(frozen=True)
class Audience:
    rows: Feedback
    policy: np.ndarray  # [rows] a member of the policy run
    reward: np.ndarray  # [rows] a member of the reward run, or ALL_MEMBERS
    by_annotator: bool


def audience_of(
    feedback: Feedback,
    policy: Mapping[str, Any] | None,
    reward: Mapping[str, Any] | None,
    annotator: str | None,
    member: str | None,
) -> Audience:
    """`policy` and `reward` describe the runs; each is None if it has no members to choose among."""
    several = [about is not None and len(about["members"]) > 1 for about in (policy, reward)]
    if member is not None and all(several):
        raise InputError("both runs have members, so a member's name is ambiguous; name an annotator instead")
    if not (policy or reward) and (annotator, member) != (None, None):
        raise InputError("to serve an annotator or a member takes a policy run, or a reward run and no alpha")
    by_annotator = any(several) and annotator is None and member is None
    rows = _rows_to_answer(feedback, by_annotator)
    served, followed = np.zeros(len(rows), int), np.full(len(rows), ALL_MEMBERS)
    if policy and several[0]:
        if by_annotator and not feedback.annotators:
            find_member(None, policy["members"], {})
        fallback = "the population's policy" if "steering" in policy else "the largest cluster's policy"
        served = _members_of(rows, policy, annotator, member, fallback)
        served[served == ALL_MEMBERS] = default_member(policy["members"], policy["annotators"])
    elif policy and policy["annotators"] and not reward and (annotator, member) != (None, None):
        _members_of(rows, policy, annotator, member, "")  # one person's policy is no other person's
    if reward and several[1]:
        followed = _members_of(rows, reward, annotator, member, "the members' mean reward")
    return Audience(rows, served, followed, by_annotator)


def _rows_to_answer(feedback: Feedback, by_annotator: bool) -> Feedback:
    """Every row of a table of prompts; from other feedback, each prompt once, or once for each annotator."""
    if feedback.kind == "prompts":
        return feedback
    asked = np.column_stack([feedback.prompt, feedback.annotator * by_annotator])
    rows = feedback.select(np.sort(np.unique(asked, axis=0, return_index=True)[1]))
    if repeats := len(feedback) - len(rows):
        logger.info(f"{repeats:,} rows repeat an earlier row's prompt, which is answered once.")
    return rows


def _members_of(
    rows: Feedback, about: Mapping[str, Any], annotator: str | None, member: str | None, fallback: str
) -> np.ndarray:
    """[rows]; ALL_MEMBERS where a row's annotator is unknown."""
    known = about["annotators"]
    if annotator is None and member is None:
        require_findable_annotators(about, rows)
        members = rows.annotator_in(known, ALL_MEMBERS)
        if strangers := (members == ALL_MEMBERS).sum():
            logger.warning(f"{strangers:,} rows have no annotator seen in training; they get {fallback}.")
        return members
    if annotator is None:  # there is an option for each, so a cluster's name needs no prefix
        named = str(member) in about["members"]
        return np.full(len(rows), find_member(member, about["members"], {} if named else known))
    if str(annotator) not in known:
        raise InputError(f"the run has no annotator {annotator!r}; a cluster or an axis is named by --member")
    return np.full(len(rows), known[str(annotator)])

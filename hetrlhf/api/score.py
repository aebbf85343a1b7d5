"""`hetrlhf.score`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hetrlhf.api import opening
from hetrlhf.api.lookalikes import attributes_for, with_strangers
from hetrlhf.api.opening import Precision, Run
from hetrlhf.api.profile import Profiles, for_profile, knowing, read_profiles
from hetrlhf.api.sampling_options import open_policy
from hetrlhf.errors import InputError
from hetrlhf.feedback.io.sources import Source, own_columns
from hetrlhf.feedback.read import read_feedback, require_kind
from hetrlhf.feedback.records import ANONYMOUS, Feedback
from hetrlhf.files import require_output_file, write_json_lines
from hetrlhf.models.members import default_member

if TYPE_CHECKING:
    from hetrlhf.models.policy import Policy
    from hetrlhf.models.reward import RewardModel
    from hetrlhf.models.reward.objective import Objective, Rule

logger = logging.getLogger(__name__)


def score(
    run: Run,
    data: Source,
    out: str | Path | None = None,
    *,
    alpha: "float | Rule | None" = None,
    pessimism: float | None = None,
    interval: float | None = None,
    profile: Profiles = None,
    attributes: Source | None = None,
    keep: Sequence[str] | str = (),
    columns: Mapping[str, str] | None = None,
    precision: Precision = "auto",
) -> Any:
    """Each row's reward under its own annotator, in input order; also written to `out` as JSON Lines.

    A `response` row gets `reward` and, from a run of ratings, `axes`: the ratings that are expected, in the
    table's units. A comparison gets `chosen_reward`, `rejected_reward` and the `probability` of the choice
    made; in a tie, `response_a` stands as chosen. A policy run gives its implicit reward.

    With `alpha`, a number or a rule of your own, every row gets the members' aggregated reward, whoever its
    annotator. It aggregates their lower limits at the level `pessimism`, or at 0 their means.

    With `interval`, a confidence level, each reward gains its limits: `reward_interval`, or `chosen_` and
    `rejected_interval`.

    `profile` adds people to the run. `attributes`, a table like `compare`'s, starts those whom it does not
    know near people like them. `keep` names columns of `data` to copy beside the rewards. The result
    is a list of rows or, for a DataFrame, a DataFrame with the same index.
    """
    require_output_file(out, data)
    opening.check_alpha_and_level(alpha, interval)
    opening.check_alpha_and_level(None, pessimism or None)
    if pessimism is not None and alpha is None:
        raise InputError("pessimism is for an alpha; for one person's lower limit, ask for an interval")
    about = opening.about_run(run, None)
    if about["type"] == "policy" and (alpha is not None or interval is not None):
        raise InputError("a policy's implicit reward has no alpha and no interval; score with its reward run")
    data, people = list(data) if isinstance(data, Iterator) else data, read_profiles(profile)
    feedback = read_feedback(data, columns, features=about.get("features"), responses_only=True)
    feedback, kept = for_profile(feedback, people), own_columns(data, keep, len(feedback))
    require_kind(feedback, ("comparisons", "demonstrations", "mixed"), "score")
    if alpha is None:
        opening.require_findable_annotators(about, feedback)
    described = attributes_for(about, attributes, feedback, columns)
    run = knowing(run, people, precision) if people else run
    if about["type"] == "policy":
        fields_of = partial(_implicit_fields, open_policy(run, precision))  # type: ignore[arg-type]
    else:
        personal = np.full(len(feedback), alpha is None)  # an aggregate uses no row's annotator
        feedback = replace(feedback, annotator=np.where(personal, feedback.annotator, ANONYMOUS))
        model = opening.open_run(run, precision)
        if described and alpha is None:
            model = with_strangers(model, feedback.annotators, described)
        opening.report_reading(model, feedback.select(personal))
        aggregated = None if alpha is None else model.aggregated(alpha, pessimism=pessimism)
        fields_of = partial(_fields, model, aggregated=aggregated, level=interval)
    rows = [{name: own[at] for name, own in kept.items()} for at in range(len(feedback))]
    for part in feedback.by_kind():
        places = part.rows[:, 0].tolist() if feedback.kind == "mixed" else range(len(rows))
        for name, values in fields_of(part.compact() if feedback.kind == "mixed" else part).items():
            if name in kept:
                raise InputError(f"keep: '{name}' is also the name of a result; rename that column")
            for at, value in zip(places, values, strict=True):
                rows[at][name] = value
    if out is not None:
        write_json_lines(out, rows)
    if hasattr(data, "notna"):
        return type(data)(rows, index=data.index if len(data) == len(rows) else None)
    return rows


def _implicit_fields(policy: "Policy", feedback: Feedback) -> dict[str, list[Any]]:
    import torch

    members = feedback.annotator_in(policy.annotators, default_member(policy.members, policy.annotators))
    if len(policy.members) > 1 and (unseen := (feedback.annotator_in(policy.annotators) == ANONYMOUS).sum()):
        logger.warning(f"{unseen:,} rows have no annotator seen in training; they get a stranger's policy.")
    asked = np.stack(np.broadcast_arrays(_chosen_first(feedback), members[:, None]), -1)
    distinct, index = np.unique(asked.reshape(-1, 2), axis=0, return_inverse=True)
    tokens = policy.text.encode(feedback)
    with torch.no_grad():
        found = policy.implicit_rewards(
            [tokens[item] for item in distinct[:, 0]], torch.tensor(distinct[:, 1])
        )
    rewards = found[index].view(feedback.items.shape).T
    if feedback.kind != "comparisons":
        return {"reward": rewards[0].tolist()}
    chances = (rewards[0] - rewards[1]).sigmoid().tolist()
    return {
        "chosen_reward": rewards[0].tolist(),
        "rejected_reward": rewards[1].tolist(),
        "probability": chances,
    }


def _chosen_first(feedback: Feedback) -> np.ndarray:
    if feedback.kind != "comparisons":
        return feedback.items
    return np.where(feedback.values >= 0.5, feedback.items, feedback.items[:, ::-1])


def _fields(
    model: "RewardModel", feedback: Feedback, aggregated: "Objective | None", level: float | None
) -> dict[str, list[Any]]:
    import torch

    from hetrlhf.models.reward.uncertainty import reward_intervals

    head, texts = model.head, model.backbone.represent(feedback)
    items, member = torch.from_numpy(_chosen_first(feedback)), model.member_of(feedback)
    compared = feedback.kind == "comparisons"
    with torch.no_grad():
        rewards = aggregated(texts)[items] if aggregated else head(texts, items, member[:, None])
        names = ["chosen_reward", "rejected_reward"] if compared else ["reward"]
        fields = dict(zip(names, rewards.T.tolist(), strict=True))
        if compared and aggregated:
            fields["probability"] = head.likelihood.log_odds(rewards[:, 0] - rewards[:, 1]).sigmoid().tolist()
        elif compared:
            fields["probability"] = head.win_probability(texts, items, member).tolist()
        if level is not None:
            if aggregated:
                limits = aggregated.intervals(texts, level)[items.T].tolist()
            else:
                limits = [reward_intervals(head, texts, at, member, level).tolist() for at in items.T]
            names = ["chosen_interval", "rejected_interval"] if compared else ["reward_interval"]
            fields |= zip(names, limits, strict=True)
        if model.axes and not compared:
            by_axis = head.expected_ratings(texts, items[:, 0], member).tolist()
            fields["axes"] = [dict(zip(model.axes, row, strict=True)) for row in by_axis]
    return fields

"""`hetrlhf.evaluate`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hetrlhf.api.opening import (
    Run,
    about_run,
    on_its_scale,
    open_run,
    report_reading,
    require_findable_annotators,
)
from hetrlhf.api.sampling_options import PolicyRun, check_sampling, new_tokens_for, open_policy
from hetrlhf.api.training_rows import without
from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import prompt_keys, record_keys
from hetrlhf.feedback.io.sources import Source
from hetrlhf.feedback.rankings import implied_rankings
from hetrlhf.feedback.ratings import compared, on_one_axis
from hetrlhf.feedback.read import read_feedback, require_kind
from hetrlhf.feedback.records import SPLIT_NAMES, Feedback, Kind
from hetrlhf.files import require_output_file, write_json
from hetrlhf.runs.manifest import require_text_reward
from hetrlhf.runtime.config import Precision

logger = logging.getLogger(__name__)


def evaluate(
    run: "Run | PolicyRun",
    data: Source,
    out: str | Path | None = None,
    *,
    reward: "Run | None" = None,
    split: str | None = None,
    samples: int = 4,
    max_new_tokens: int | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    precision: Precision | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """A reward run's metrics on feedback, or a policy's on prompts; also written to `out` as JSON.

    `split` is train, validation, test or all. By default it is the test rows if there are any, the
    validation rows if there are train rows beside them, and otherwise all. Records that the run was trained
    on are left out, unless train or all is asked for or no others remain; `trained_records` counts those
    that were measured.

    A policy and its reference each give `samples` responses to a prompt. With a `reward` run, each of its
    members gets a `reward`, a `gain` and a `win_rate` over the reference.
    """
    require_output_file(out, data)
    if about_run(run, expected=None)["type"] == "reward":
        if reward is not None or template_options:
            option = "--reward" if reward is not None else "--template_options"
            raise InputError(f"{option} is for judging a policy, and the run to evaluate is a reward run")
        metrics = _of_reward(run, data, split, columns, precision or "auto")
    else:
        check_sampling(samples, max_new_tokens, None, seed)
        chosen, feedback = _rows_of(read_feedback(data, columns, responses_only=True), split)
        if reward is not None:
            require_text_reward(about_run(reward), reward)
        reward_model = None if reward is None else open_run(reward, precision, cached=False)
        from hetrlhf.api.evaluate_policy import policy_metrics

        policy = open_policy(run, precision, template_options=template_options)  # type: ignore[arg-type]
        rows, feedback = _held_out(feedback, prompt_keys(feedback), policy.trained, chosen, split)
        for note in feedback.notes:
            logger.info(note)
        prompts = [feedback.prompts[prompt] for prompt in np.unique(feedback.prompt)]
        new_tokens = new_tokens_for(policy, max_new_tokens)
        metrics = rows | policy_metrics(policy, reward_model, prompts, samples, new_tokens, seed)
    if out is not None:
        write_json(out, metrics)
    return metrics


def _of_reward(
    run: Any, data: Source, split: str | None, columns: Mapping[str, str] | None, precision: Precision
) -> dict[str, Any]:
    about = about_run(run)
    axes = about["members"] if about["member_kind"] == "axis" else None
    feedback = read_feedback(data, columns, axes=axes, features=about.get("features"))
    feedback = (
        on_its_scale(about, feedback)
        if axes or about.get("rated")
        else implied_rankings(on_one_axis(feedback))
    )
    kinds: list[Kind] = ["ratings"] if axes else ["comparisons", "rankings", "ratings", "mixed"]
    require_kind(feedback, kinds, "evaluating this run")
    require_findable_annotators(about, feedback)
    chosen, feedback = _rows_of(feedback, split)
    if not len(feedback.pairs()):
        raise InputError(f"{feedback.source}: every ranking has a single response, so none can be judged")
    model = open_run(run, precision)
    from hetrlhf.metrics.measure import measure, metric_for

    rows, feedback = _held_out(feedback, record_keys(feedback), model.trained, chosen, split)
    unseen = report_reading(model, feedback)
    representation, found = model.backbone.represent(feedback), rows | {"unseen_annotator_rows": unseen}
    # One person's ratings are measured by their order too.
    measured = [compared(feedback), feedback.singles()] if feedback.rated and not axes else [feedback]
    for records in measured if model.axes else measured[:1]:
        if len(records):
            metric = metric_for(records)
            measure(metric, model.head, representation, records, model.member_lookup(feedback))
            found |= metric.compute()
    return found


def _held_out(
    feedback: Feedback, keys: np.ndarray, trained: np.ndarray | None, split: str, asked: str | None
) -> tuple[dict[str, Any], Feedback]:
    """The records to measure, and the `split` and `trained_records` that truly describe them."""
    if trained is None:
        logger.warning("This run does not record what it was trained on, so these rows may be among them.")
        return {"split": split, "trained_records": None}, feedback
    seen = np.isin(keys, trained)
    if not seen.any():
        return {"split": split, "trained_records": 0}, feedback
    if seen.all() or asked in ("train", "all"):
        logger.warning(
            f"The run was trained on {seen.sum():,} of these {len(seen):,} records: they are not held out."
        )
        return {"split": "train" if seen.all() else split, "trained_records": int(seen.sum())}, feedback
    feedback = without(feedback, seen, "the run was trained on")
    return {"split": "held-out" if split == "all" else split, "trained_records": 0}, feedback


def _rows_of(feedback: Feedback, split: str | None) -> tuple[str, Feedback]:
    masks = {name: mask for code, name in SPLIT_NAMES.items() if (mask := feedback.split == code).any()}
    if split is None:
        split = "test" if "test" in masks else "validation" if len(masks) == 2 else "all"
    if split == "all":
        return split, feedback
    if split not in masks:
        raise InputError(f"{feedback.source}: it has no {split} rows")
    if others := int((~masks[split]).sum()):
        feedback = feedback.noting(f"Using the {split} rows; {others:,} other records are left out.")
    return split, feedback.select(masks[split]).compact()

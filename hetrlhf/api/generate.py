"""`hetrlhf.generate`."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from hetrlhf.api import sampling_options
from hetrlhf.api.audience import ALL_MEMBERS, Audience, audience_of
from hetrlhf.api.opening import Precision, Run, about_run, check_alpha_and_level, open_run
from hetrlhf.api.profile import Profiles, for_profile, knowing, read_profiles
from hetrlhf.api.steered import is_steerable
from hetrlhf.errors import InputError
from hetrlhf.feedback.io.sources import Source
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import ANONYMOUS, as_written, group_indices
from hetrlhf.files import require_output_file, write_json_lines
from hetrlhf.runs.manifest import is_run, require_text_reward

if TYPE_CHECKING:
    from hetrlhf.models.policy import Policy
    from hetrlhf.models.policy.steerable import SteerablePolicy
    from hetrlhf.models.reward import RewardModel
    from hetrlhf.models.reward.objective import Objective, Rule

logger = logging.getLogger(__name__)

DEFAULT_BEST_OF = 16


def generate(
    run: sampling_options.PolicyRun,
    data: Source,
    out: str | Path | None = None,
    *,
    annotator: str | None = None,
    member: str | None = None,
    reward: "Run | None" = None,
    profile: Profiles = None,
    best_of: int | None = None,
    alpha: "float | Rule | None" = None,
    pessimism: float | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    precision: Precision | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """A `response` for each `prompt` of `data`, in input order; also written to `out` as JSON Lines.

    `run` is a policy run or any causal language model. With a `reward` run, each response is the best of
    `best_of`. Both serve each row's own annotator, unless an `annotator` or a `member` (a cluster or an
    axis) is named; with `alpha` the reward is all members' aggregate. Texts unlike those judged are
    marked down; a `pessimism` level doubts the members' weights too, and 0 doubts nothing.
    A steerable policy takes `alpha` by itself too. `profile` adds people to that or to the reward run.
    `template_options` are variables for the policy's chat template.
    """
    require_output_file(out, data)
    if annotator is not None and member is not None:
        raise InputError("name an annotator or a member, not both")
    if best_of is not None and best_of < 1:
        raise InputError(f"best_of must be at least 1, not {best_of}")
    steerable = is_steerable(run)
    if reward is None and (
        best_of not in (None, 1) or (alpha is not None and not steerable) or pessimism is not None
    ):
        raise InputError(
            "best_of, alpha and pessimism choose among samples, so they need a reward run (--reward)"
        )
    check_alpha_and_level(alpha, pessimism or None)
    best_of = best_of or (1 if reward is None else DEFAULT_BEST_OF)
    sampling_options.check_sampling(best_of, max_new_tokens, temperature, seed, top_k, top_p)
    feedback = read_feedback(data, columns, responses_only=True)
    if people := read_profiles(profile):
        if reward is None and not steerable:
            raise InputError("a profile needs its reward run (--reward), or a steerable policy")
        run, reward = (
            knowing(run, people, precision) if steerable else run,
            reward and knowing(reward, people, precision),
        )
        feedback = feedback if annotator or member else for_profile(feedback, people)
    trained = about_run(run, "policy") if not isinstance(run, str | Path) or is_run(run) else None
    if steerable and alpha is not None:
        trained = None  # one policy then serves every row
    judged = None if reward is None else about_run(reward)
    require_text_reward(judged or {}, reward)
    audience = audience_of(feedback, trained, judged if alpha is None else None, annotator, member)

    policy = sampling_options.open_policy(run, precision, template_options=template_options)
    if steerable and alpha is not None:
        policy = cast("SteerablePolicy", policy).compromise(alpha)
    model, rows = None if reward is None else open_run(reward, precision, cached=False), audience.rows
    objectives = {
        who: model.objective(None if who == ALL_MEMBERS else who, alpha or 0, pessimism)
        for who in set(audience.reward.tolist())
        if model
    }
    new_tokens = sampling_options.new_tokens_for(policy, max_new_tokens)
    responses = _best_responses(
        policy,
        audience,
        model,
        objectives,
        best_of,
        new_tokens,
        seed,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
    )
    lines = [
        {"prompt": as_written(rows.prompts[prompt]), "response": response}
        | ({"annotator": rows.annotators[who]} if audience.by_annotator and who != ANONYMOUS else {})
        for prompt, who, response in zip(rows.prompt, rows.annotator, responses, strict=True)
    ]
    if out is not None:
        write_json_lines(out, lines, generated=True)
    return lines


def _best_responses(
    policy: "Policy",
    audience: Audience,
    model: "RewardModel | None",
    objectives: Mapping[int, "Objective"],
    best_of: int,
    new_tokens: int,
    seed: int,
    **sampling: Any,
) -> list[str]:
    """Annotators who share a prompt and a policy choose among the same samples; a repeat gets new ones."""
    from hetrlhf.models.policy.sampling import sample

    rows, followed = audience.rows, audience.reward.tolist()
    seen: Counter[tuple[int, int]] = Counter()
    draws: dict[tuple[int, int, int], list[int]] = {}
    for row, asker in enumerate(zip(rows.prompt.tolist(), rows.annotator.tolist(), strict=True)):
        draws.setdefault((int(audience.policy[row]), asker[0], seen[asker]), []).append(row)
        seen[asker] += 1
    keys, responses, unfinished, cut = list(draws), [""] * len(rows), 0, 0
    for same_policy in group_indices(np.array([0 if policy.mixes_members else key[0] for key in keys])):
        for chunk in sampling_options.chunks([keys[at] for at in same_policy], best_of):
            prompts, seeds = [rows.prompts[key[1]] for key in chunk], [[seed, *key[1:]] for key in chunk]
            samples = sample(
                policy, prompts, best_of, new_tokens, seeds, [key[0] for key in chunk], **sampling
            )
            if model:
                represented = model.represent_samples(prompts, samples.texts)
                measured = objectives[followed[0]].measure(represented).split(best_of)
                doubts = objectives[followed[0]].doubts(represented).split(best_of)
            for at, row in ((at, row) for at, key in enumerate(chunk) for row in draws[key]):
                best = 0
                if model:
                    best = int(
                        objectives[followed[row]].of_candidates(measured[at], None, doubts[at]).argmax()
                    )
                responses[row] = samples.texts[at * best_of + best]
                unfinished += not samples.finished[at, best]
                cut += samples.items[at * best_of].truncated
    sampling_options.report_cut_prompts(policy, cut)
    if unfinished:
        logger.info(f"{unfinished:,} responses had not ended at max_new_tokens = {new_tokens:,}.")
    return responses

"""`hetrlhf.ask`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hetrlhf.api.opening import Precision, Run, open_run, require_preferences
from hetrlhf.api.profile import Profiles, read_profiles, with_profiles
from hetrlhf.errors import InputError
from hetrlhf.feedback.io.sources import Source
from hetrlhf.feedback.read import read_feedback, require_kind
from hetrlhf.feedback.records import as_written
from hetrlhf.files import require_output_file, write_json_lines
from hetrlhf.models.members import require_exact_ids

logger = logging.getLogger(__name__)


def ask(
    run: Run,
    data: Source,
    annotator: str,
    n: int = 10,
    out: str | Path | None = None,
    *,
    profile: Profiles = None,
    columns: Mapping[str, str] | None = None,
    precision: Precision = "auto",
) -> list[dict[str, Any]]:
    """The `n` pairs whose labels would teach most about `annotator`, best first; also written to `out`.

    `data` holds responses, any two of a prompt being a candidate, or comparisons, whose labels are not read.
    Pairs on which the run has this annotator's answer are left out. With a `choice` added (a, b or tie), the
    rows are input for `adapt`.
    """
    require_output_file(out, data)
    annotator = str(annotator).strip()
    if n < 1 or not annotator:
        raise InputError(f"ask needs an annotator's id and at least 1 question, not {annotator!r} and {n}")
    about = require_preferences(run, "ask")
    require_exact_ids([annotator], about["annotators"])
    feedback = read_feedback(data, columns, features=about.get("features"), responses_only=True)
    require_kind(feedback, ("comparisons", "demonstrations"), "ask")
    people = read_profiles(profile)
    import torch

    from hetrlhf.models.head import POPULATION
    from hetrlhf.models.reward.newcomers import acquainted, belief, open_to_newcomers
    from hetrlhf.models.reward.questions import choose_questions, in_log_odds, offered_pairs, unanswered

    offered = offered_pairs(feedback)
    model = with_profiles(open_run(run, precision), people)
    candidates = unanswered(offered.items, feedback, annotator, model.answered)
    if not len(pairs := torch.from_numpy(candidates)):
        raise InputError(f"{feedback.source}: the run has {annotator!r}'s answer to every pair already")
    if len(pairs) < n:
        logger.warning(f"There are only {len(pairs):,} pairs to choose from.")
    representation = model.backbone.represent(feedback)
    model, prior = open_to_newcomers(acquainted(model, representation, offered))
    head, member = model.head, model.annotators.get(annotator, POPULATION)
    if member == POPULATION:
        logger.info(f"{annotator!r} is new to this run, so the questions suit a typical newcomer.")
    with torch.no_grad():
        basis, rewards = in_log_odds(head.scorer(representation), head.weights()[member], len(representation))
        chosen, worth = choose_questions(basis, pairs, rewards, belief(model, prior, member), n)
    # In order of hash, since the order in the table may be someone's label.
    asked = pairs[chosen].gather(1, representation.key[pairs[chosen]].argsort(dim=1))
    rows = [
        {
            "prompt": as_written(feedback.prompts[feedback.item_prompt[first]]),
            "response_a": as_written(feedback.responses[first]),
            "response_b": as_written(feedback.responses[second]),
            "annotator": annotator,
            "information": information,
        }
        | {
            f"{name}_{side}": values[item].squeeze().tolist()
            for name, values in feedback.features.items()
            for side, item in (("a", first), ("b", second))
        }
        for (first, second), information in zip(asked.tolist(), worth.tolist(), strict=True)
    ]
    if out is not None:
        write_json_lines(out, rows)
    return rows

"""What lies behind the verdict: which texts divide people, and which people the models fail."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetrlhf.analysis import people
from hetrlhf.analysis.attributes import Attributes, make_up
from hetrlhf.analysis.diagnostics import diagnose
from hetrlhf.analysis.raters import rater_habits
from hetrlhf.analysis.scores import followed_scores
from hetrlhf.analysis.study import Study
from hetrlhf.analysis.validation import HeldOut
from hetrlhf.feedback.ratings import compared
from hetrlhf.feedback.records import Feedback

_TEXTS, _PAIRS, _PEOPLE = 5, 6, 10


@torch.no_grad()
def findings(study: Study, attributes: Attributes | None = None) -> dict[str, Any]:
    """As JSON values. A part that the data cannot support is absent."""
    held, pairs = study.held, compared(study.feedback)
    found: dict[str, Any] = {}
    if study.shared and study.shared.raters:
        found |= rater_habits(study.shared, study.representation, study.feedback)
    if len(held.pairs):
        models = [name for name in ("pooled", study.verdict.best) if study.key(name) in held.predictions]
        found["calibration"] = {name: held.metric(study.key(name)).calibration() for name in models}
    if study.verdict.p is not None:
        leaning, left = study.verdict.leaning, people.left_share(held)
        leaners = zip(_described(held, leaning), left[leaning].tolist(), strict=True)
        found |= {
            "minority": _described(held, study.verdict.minority),
            "side_leaners": [row | {"chose_a": share} for row, share in leaners],
            "worst_served": _described(held, people.worst_served(held)[:_PEOPLE]),
            "look_random": _described(held, (at for at in people.look_random(held) if at not in leaning)),
        }
    clustered = study.clustering.cluster.numpy() if study.clustering else None
    if scores := followed_scores(study.representation, pairs, clustered):
        found["scores"] = scores
    if study.shared and study.clustering:
        head, cluster = study.clustering.head, study.clustering.cluster
        clusters = head.all_members(study.representation), head.shares, pairs
        found |= {
            "cluster_sizes": cluster.bincount().tolist(),
            "cluster_texts": favourite_texts(*clusters),
            "divisive": divisive_pairs(*clusters),
        }
        # These are about choosing among a prompt's responses, and a rated prompt may have only one.
        if len(choices := pairs.select(np.equal(*pairs.item_prompt[pairs.items].T))) * 2 > len(pairs):
            measured = asdict(diagnose(study.shared, study.representation, choices))
            welfare = [point | {"alpha": f"{point['alpha']:g}"} for point in measured["welfare"]]
            found["diagnostics"] = measured | {"welfare": welfare}
        if attributes:
            found["cluster_attributes"] = make_up(attributes, cluster.tolist())
    return found


def favourite_texts(rewards: Tensor, shares: Tensor, feedback: Feedback) -> list[list[dict[str, Any]]]:
    """For each cluster, the texts that it rates furthest above everyone else's rating, within a prompt."""
    prompt = torch.from_numpy(feedback.item_prompt)
    prompt = (prompt + 1) * (prompt.bincount()[prompt] > 1)  # lone responses are set against each other
    sums = rewards.new_zeros(int(prompt.max()) + 1, len(shares)).index_add_(0, prompt, rewards)
    rewards = rewards - (sums / prompt.bincount()[:, None])[prompt]
    others = ((rewards @ shares)[:, None] - rewards * shares) / (1 - shares)
    favourites = []
    for leads in (rewards - others).T:
        texts: dict[str, dict[str, Any]] = {}
        for item in leads.argsort(descending=True, stable=True)[: 100 * _TEXTS].tolist():
            entry = {"prompt": _prompt(feedback, item), "response": feedback.responses[item]}
            if leads[item] > 0:
                texts.setdefault(feedback.responses[item], entry | {"lead": float(leads[item])})
        favourites.append(list(texts.values())[:_TEXTS])
    return favourites


def divisive_pairs(rewards: Tensor, shares: Tensor, feedback: Feedback) -> list[dict[str, Any]]:
    """The compared pairs on which the clusters' predicted choices vary most; no text appears twice."""
    pairs = torch.from_numpy(feedback.pairs().items)
    chances = (rewards[pairs[:, 0]] - rewards[pairs[:, 1]]).sigmoid()
    variance = (chances - (chances @ shares)[:, None]).square() @ shares
    found: list[dict[str, Any]] = []
    shown: set[str] = set()
    for at in variance.argsort(descending=True, stable=True)[: 1000 * _PAIRS].tolist():
        a, b = (feedback.responses[item] for item in pairs[at].tolist())
        if len(found) < _PAIRS and not shown & {a, b}:
            shown |= {a, b}
            texts = {"prompt": _prompt(feedback, int(pairs[at, 0])), "response_a": a, "response_b": b}
            if (other := _prompt(feedback, int(pairs[at, 1]))) != texts["prompt"]:
                texts["prompt_b"] = other
            found.append(texts | {"prefer_a": chances[at].tolist()})
    return found


def _described(held: HeldOut, annotators: Iterable[int]) -> list[dict[str, Any]]:
    counts = held.by_annotator(np.ones(len(held.pairs)))
    pooled, personal = (held.by_annotator(held.correct(model)) for model in ("pooled", "shared"))
    return [
        {
            "annotator": held.pairs.annotators[at],
            "comparisons": int(counts[at]),
            "pooled_accuracy": float(pooled[at] / counts[at]),
            "personal_accuracy": float(personal[at] / counts[at]),
        }
        for at in annotators
    ]


def _prompt(feedback: Feedback, item: int) -> str:
    prompt = feedback.prompts[feedback.item_prompt[item]]
    return prompt if isinstance(prompt, str) else prompt[-1][1]

"""The yardstick for a personalised run: one head for everyone, on the same features."""

from typing import Any

import torch

from hetrlhf.feedback.records import SPLIT_NAMES
from hetrlhf.metrics.measure import measure, metric_for
from hetrlhf.modules.reward.base import RewardModule
from hetrlhf.modules.reward.pooled import bayesian_like


def pooled_baseline(module: RewardModule) -> dict[str, dict[str, Any]]:
    """Its metrics on each split that the module was measured on in full; nothing for other runs."""
    feedback = module.rows.feedback
    parts = {name: feedback.part(split) for split, name in SPLIT_NAMES.items() if name in module.results}
    parts = {
        name: part for name, part in parts.items() if module.results[name]["records"] == len(part.pairs())
    }
    if not parts or module.reward_model.member_kind not in ("annotator", "cluster"):
        return {}
    head = bayesian_like(module.reward_model, *module.training_features(fresh=True), personal=False)
    results = {}
    for name, part in parts.items():
        representation, part = module.features_of(part), part.compact()
        metric = metric_for(part, itemised=False, sync_on_compute=False)  # every rank has every record
        measure(metric, head, representation, part, torch.zeros(len(part.annotators) + 1, dtype=torch.long))
        results[name] = metric.compute()
    return results

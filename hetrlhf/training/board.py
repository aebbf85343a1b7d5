"""Metrics, clusters and sample texts, for TensorBoard and metrics.json."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torchmetrics import MeanMetric, Metric, SumMetric

from hetrlhf.feedback.records import Prompt
from hetrlhf.models.reward import RewardModel

_MOST_CURVES = 50
_SHOWN_TEXTS = 4
_SHOWN_PROMPT = 400


class Tally:
    """Means by name, over batches and ranks. Every rank must add the same names."""

    def __init__(self, device: torch.device) -> None:
        self._records = SumMetric().to(device)
        self._means: dict[str, Metric] = defaultdict(lambda: MeanMetric(nan_strategy=torch.nan).to(device))

    def add(self, metrics: Mapping[str, Tensor], records: int = 0, counts: bool = True) -> None:
        self._records.update(records * counts)
        for name, values in metrics.items():
            self._means[name].update(values.to(self._records.device), float(counts))

    def means(self) -> dict[str, Any]:
        means = {name: float(mean.compute()) for name, mean in self._means.items()}
        return {"records": int(self._records.compute())} | means


def reward_metrics(reward: RewardModel, means: Tensor) -> dict[str, float]:
    """From each member's mean reward [members]: theirs, the population's and the worst-off member's."""
    shares = reward.member_weights()
    shown = zip(reward.members[:_MOST_CURVES], means.tolist(), strict=False)
    compared = means * means.new_tensor(reward.head.scales or 1)
    overall, worst = float(shares @ compared), float(compared[shares > 0].min())
    each = {f"member_reward/{name}": mean for name, mean in shown}
    return {"mean_member_reward": overall, "worst_member_reward": worst} | each


def log_means(module: LightningModule, section: str, metrics: Mapping[str, float]) -> None:
    """Every rank has the same `metrics`, so the mean over ranks changes nothing."""
    named = {f"{section}/{name}": float(value) for name, value in metrics.items() if name != "records"}
    module.log_dict(named, sync_dist=True, batch_size=1)


def log_texts(module: LightningModule, tag: str, prompts: Sequence[Prompt], texts: Sequence[str]) -> None:
    """The first response to a few prompts. TensorBoard renders Markdown, so they go in a code block."""
    firsts = texts[:: len(texts) // len(prompts)]
    questions = [prompt if isinstance(prompt, str) else prompt[-1][1] for prompt in prompts[:_SHOWN_TEXTS]]
    shown = [
        f"PROMPT: {question[-_SHOWN_PROMPT:]}\nRESPONSE: {text}\n"
        for question, text in zip(questions, firsts, strict=False)
    ]
    block = "\n".join(f"    {line}" for line in "\n".join(shown).splitlines())
    _add_to_boards(module, "add_text", tag, block)


def log_metrics(module: LightningModule, split: str, results: dict[str, Any]) -> None:
    """Overall metrics and axes as Lightning metrics; the busiest annotators as curves; all as a histogram."""
    overall = {f"{split}/{name}": float(own) for name, own in results.items() if isinstance(own, int | float)}
    # The metric has already summed over ranks, so the mean over ranks changes nothing.
    module.log_dict(overall | _flattened(split, results.get("axes", {})), sync_dist=True)
    if annotators := results.get("annotators"):
        busiest = sorted(annotators, key=lambda name: -annotators[name]["records"])[:_MOST_CURVES]
        curves = _flattened(f"{split}_annotators", {name: annotators[name] for name in busiest})
        for logger in module.loggers:
            logger.log_metrics(curves, module.global_step)
        accuracies = torch.tensor([summary["accuracy"] for summary in annotators.values()])
        _add_to_boards(module, "add_histogram", f"{split}/accuracy_by_annotator", accuracies)


def log_clustering(module: LightningModule, history: Tensor, clusters: int) -> None:
    """Cluster sizes and reassignments against the EM round; `history` is [rounds, annotators]."""
    for index, labels in enumerate(history):
        counts = labels[labels >= 0].bincount(minlength=clusters)
        sizes = {f"clusters/size_{cluster}": float(size) for cluster, size in enumerate(counts)}
        moved = (labels != history[index - 1]).sum() if index else len(labels)
        for logger in module.loggers:
            logger.log_metrics(sizes | {"clusters/reassigned": float(moved)}, index)


def of_policy(members: Sequence[str], member: int, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Where a run has several policies, each one's metrics go under its name."""
    prefix = f"policy_{members[member]}/" if len(members) > 1 else ""
    return {prefix + name: value for name, value in metrics.items()}


def _add_to_boards(module: LightningModule, method: str, tag: str, value: Any) -> None:
    """Of Lightning's loggers, only some take more than numbers."""
    for logger in module.loggers:
        if add := getattr(getattr(logger, "experiment", None), method, None):
            add(tag, value, module.global_step)


def _flattened(section: str, named: dict[str, dict[str, float]]) -> dict[str, float]:
    return {
        f"{section}/{metric}/{name}": value
        for name, summary in named.items()
        for metric, value in summary.items()
        if isinstance(value, float)
    }

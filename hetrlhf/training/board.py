"""A policy's metrics and sample texts, for TensorBoard and metrics.json."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torchmetrics import MeanMetric, Metric, SumMetric

from hetrlhf.feedback.records import Prompt
from hetrlhf.models.reward import RewardModel
from hetrlhf.training.reporting import MOST_ANNOTATOR_CURVES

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
    shown = zip(reward.members[:MOST_ANNOTATOR_CURVES], means.tolist(), strict=False)
    overall = {
        "mean_member_reward": float(shares @ means),
        "worst_member_reward": float(means[shares > 0].min()),
    }
    return overall | {f"member_reward/{name}": mean for name, mean in shown}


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
    for logger in module.loggers:
        if hasattr(board := getattr(logger, "experiment", None), "add_text"):
            board.add_text(tag, block, module.global_step)  # type: ignore[union-attr]


def of_policy(members: Sequence[str], member: int, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Where a run has several policies, each one's metrics go under its name."""
    prefix = f"policy_{members[member]}/" if len(members) > 1 else ""
    return {prefix + name: value for name, value in metrics.items()}

"""What TensorBoard shows."""

from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

MOST_ANNOTATOR_CURVES = 50


def log_metrics(module: LightningModule, split: str, results: dict[str, Any]) -> None:
    """Overall metrics and axes as Lightning metrics; the busiest annotators as curves; all as a histogram."""
    overall = {name: value for name, value in results.items() if isinstance(value, int | float)}
    overall |= _flattened(results.get("axes", {}))
    # The metric has already summed over ranks, so the mean over ranks changes nothing.
    module.log_dict({f"{split}/{name}": float(value) for name, value in overall.items()}, sync_dist=True)
    annotators = results.get("annotators", {})
    busiest = sorted(annotators, key=lambda name: -annotators[name]["records"])[:MOST_ANNOTATOR_CURVES]
    curves = _flattened({name: annotators[name] for name in busiest})
    for logger in module.loggers if annotators else ():
        logger.log_metrics(
            {f"{split}_annotators/{name}": v for name, v in curves.items()}, module.global_step
        )
        if hasattr(board := getattr(logger, "experiment", None), "add_histogram"):
            accuracies = torch.tensor([summary["accuracy"] for summary in annotators.values()])
            board.add_histogram(f"{split}/accuracy_by_annotator", accuracies, module.global_step)  # type: ignore[union-attr]


def log_clustering(module: LightningModule, history: Tensor, clusters: int) -> None:
    """Cluster sizes and reassignments against the EM round; `history` is [rounds, annotators]."""
    for index, labels in enumerate(history):
        sizes = {
            f"clusters/size_{c}": float(size)
            for c, size in enumerate(labels[labels >= 0].bincount(minlength=clusters))
        }
        moved = (labels != history[index - 1]).sum() if index else len(labels)
        for logger in module.loggers:
            logger.log_metrics(sizes | {"clusters/reassigned": float(moved)}, index)


def _flattened(named: dict[str, dict[str, float]]) -> dict[str, float]:
    return {
        f"{metric}/{name}": value
        for name, summary in named.items()
        for metric, value in summary.items()
        if isinstance(value, float)
    }

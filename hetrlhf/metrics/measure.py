"""Measuring a head on feedback, the same way in training and in `evaluate`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torchmetrics import Metric

from hetrlhf.feedback.ratings import compared, of_axis
from hetrlhf.feedback.records import Feedback
from hetrlhf.metrics.comparisons import ComparisonMetrics, log_losses
from hetrlhf.metrics.ratings import RatingMetrics
from hetrlhf.models.head import Head
from hetrlhf.models.representation import Representation


def metric_for(feedback: Feedback, itemised: bool = True, **options: Any) -> Metric:
    if feedback.kind == "ratings":
        return RatingMetrics(feedback.axes, **options)
    return ComparisonMetrics(feedback.annotators, len(feedback.prompts), itemised, **options)


@torch.no_grad()
def measure(
    metric: Metric, head: Head, representation: Representation, feedback: Feedback, lookup: Tensor
) -> None:
    """Add records to `metric`. A ranking or a mixed table counts as the comparisons that it implies.

    `lookup` is `RewardModel.member_lookup`. The records' items index `representation`.
    """
    feedback = feedback if feedback.kind == "ratings" else compared(feedback)
    columns = (feedback.items, feedback.values, feedback.annotator, feedback.prompt)
    items, values, annotator, prompt = map(torch.from_numpy, columns)
    device = representation.features.device
    member = lookup[annotator].to(device)
    if feedback.kind == "ratings":
        expected = head.expected_ratings(representation, items[:, 0].to(device), member)
        unlearned = (0, values.shape[1] - expected.shape[1])  # a head may know only the first axis
        observed = [pad(expected, unlearned), pad(values[:, : expected.shape[1]], unlearned, value=torch.nan)]
    else:
        probability = head.win_probability(representation, items.to(device), member)
        observed = [probability, values[:, 0], annotator, prompt]
    metric.update(*(tensor.to(metric.device) for tensor in observed))


def log_loss(
    head: Head, representation: Representation, feedback: Feedback, lookup: Tensor, judge: Head
) -> float:
    """On this rank alone; of a rating, as a share of its range. The arguments are `measure`'s.

    Ratings are weighed by the noise that `judge` finds in their raters, so that a wild one decides nothing.
    """
    if head.raters and feedback.kind == "ratings":
        feedback = of_axis(feedback)
        items, member = torch.from_numpy(feedback.items[:, 0]), lookup[feedback.annotator]
        expected = head.expected_ratings(representation, items, member)[:, :1].detach()
        losses = log_losses(*map(head.raters.shares, (expected, torch.from_numpy(feedback.values))))[:, 0]
        weights = torch.ones(len(member)) * judge.keenness(member) ** 2
        return float((weights * losses).sum() / weights.sum())
    metric = metric_for(feedback, itemised=False, sync_on_compute=False)
    measure(metric, head, representation, feedback, lookup)
    return metric.compute()["log_loss"]

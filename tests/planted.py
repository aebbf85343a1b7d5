"""Simulated annotators with known linear rewards, on features that need no backbone."""

import numpy as np
import torch

from hetrlhf.feedback.records import TRAIN, Feedback
from hetrlhf.models.head import Representation
from hetrlhf.models.reward import RewardModel


def representation_of(features):
    """Items whose basis under a `LinearHead` is `features`."""
    key = (features[:, 0].double() * 1e15).long()
    return Representation(features * features.shape[1] ** 0.5, torch.ones(len(features)), key)


def planted(members, labels, width):
    """True heads of norm 1.5, and comparisons that each have a prompt of their own."""
    generator, count = torch.Generator().manual_seed(0), members * labels
    truth = 1.5 * torch.nn.functional.normalize(torch.randn(members, width, generator=generator), dim=-1)
    features, annotator = (
        torch.randn(2 * count, width, generator=generator),
        np.arange(members).repeat(labels),
    )
    wins = (
        ((features[::2] - features[1::2]) * truth[annotator]).sum(-1).sigmoid().bernoulli(generator=generator)
    )
    feedback = Feedback(
        kind="comparisons",
        prompts=[str(prompt) for prompt in range(count)],
        responses=["a", "b"] * count,
        item_prompt=np.arange(count).repeat(2),
        annotators=[f"simulated-{member}" for member in range(members)],
        prompt=np.arange(count),
        annotator=annotator,
        items=np.arange(2 * count).reshape(count, 2),
        values=wins.double().numpy()[:, None],
        split=np.full(count, TRAIN),
        rows=np.arange(count).repeat(2).reshape(count, 2),
    )
    return truth, representation_of(features), feedback


def model_of(head, representation, feedback):
    names = feedback.annotators
    model = RewardModel(None, head, "annotator", names, {name: at for at, name in enumerate(names)})
    model.summarise(representation, feedback)
    return model

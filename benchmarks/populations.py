"""Simulated populations on 16 latent features, for the benchmarks of `compare`, `adapt` and `ask`."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit

from hetrlhf.feedback.records import TRAIN, Feedback
from hetrlhf.models.head import Representation

LATENT = 16
TRUE_ACCURACY = 0.8


@dataclass(frozen=True)
class Population:
    representation: Representation
    feedback: Feedback
    heads: np.ndarray  # [annotators, LATENT]
    group: np.ndarray  # [annotators]


def population(
    seed: int,
    groups: int,
    *,
    annotators: int = 100,
    labels: int = 40,
    uneven: bool = False,
    prompts: int = 500,
    responses: int = 4,
    width: int = LATENT,
) -> Population:
    """Each of `groups` draws a head independently; the true heads predict 80% of the labels.

    If `uneven`, each annotator's head is scaled by a log-normal factor, and a tenth answer at random.
    Features wider than the latent ones are a random mixture of them, with noise.
    """
    generator = np.random.default_rng(seed)
    latent = generator.normal(size=(prompts * responses, LATENT))
    group = np.arange(annotators) % groups
    heads = generator.normal(size=(groups, LATENT))[group]
    if uneven:
        heads *= generator.lognormal(sigma=0.75, size=(annotators, 1))
        heads[: annotators // 10] = 0
    annotator = np.arange(annotators).repeat(labels)
    prompt = generator.integers(prompts, size=len(annotator))
    first = generator.integers(responses, size=len(annotator))
    second = (first + generator.integers(1, responses, size=len(annotator))) % responses
    items = prompt[:, None] * responses + np.column_stack([first, second])
    margins = ((latent[items[:, 0]] - latent[items[:, 1]]) * heads[annotator]).sum(1)
    scale = brentq(lambda scale: expit(scale * np.abs(margins)).mean() - TRUE_ACCURACY, 0, 100)
    feedback = Feedback(
        kind="comparisons",
        prompts=[f"prompt {index}" for index in range(prompts)],
        responses=[f"response {index}" for index in range(len(latent))],
        item_prompt=np.arange(prompts).repeat(responses),
        annotators=[f"simulated-{index}" for index in range(annotators)],
        prompt=prompt,
        annotator=annotator,
        items=items,
        values=(generator.random(len(margins)) < expit(scale * margins)).astype(float)[:, None],
        split=np.full(len(margins), TRAIN),
        rows=np.arange(len(margins))[:, None].repeat(2, axis=1),
    )
    features = torch.from_numpy(latent).float()
    if width > LATENT:
        noise = torch.from_numpy(generator.standard_normal((len(latent), width), np.float32))
        features = features @ torch.from_numpy(generator.normal(size=(LATENT, width))).float() + noise
    lengths = torch.from_numpy(generator.integers(20, 200, len(latent))).float()
    return Population(
        Representation(features, lengths, torch.arange(len(latent))), feedback, heads * scale, group
    )

"""Small simulated populations whose texts are read as their true traits, so that no backbone is needed."""

import torch

from hetrlhf.feedback.simulate import TRAITS, Simulation, simulate
from hetrlhf.models.backbone import describe


def represent(feedback):
    traits = [[(high in text) - (low in text) for low, high in TRAITS] for text in feedback.responses]
    return describe(feedback, torch.tensor(traits).float())


def population(**settings):
    """The simulation, and its representation."""
    simulated = simulate(Simulation(**{"annotators": 18, "labels": 30, "prompts": 30} | settings))
    return simulated, represent(simulated.feedback)

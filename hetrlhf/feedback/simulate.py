"""Simulated annotators with known true rewards, over readable text."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import Feedback

# A response is a plan for a trip. Each trait is one of two phrases, worth -1 and +1.
TRAITS = [
    ("Sleep in a cheap hostel.", "Stay at a luxury hotel."),
    ("Spend the days in museums.", "Go hiking in the mountains."),
    ("Eat vegetarian salads.", "Order steak and barbecue."),
    ("Go to bed early.", "Dance at nightclubs until dawn."),
    ("Take the train.", "Rent a sports car."),
    ("Travel alone.", "Bring the whole family."),
    ("Come in snowy winter.", "Come in the summer heat."),
    ("Follow a strict timetable.", "Improvise as you wander."),
]
CITIES = [
    *("Lisbon", "Kyoto", "Oslo", "Lima", "Vienna", "Denver", "Seoul", "Turin"),
    *("Quito", "Geneva", "Tbilisi", "Santiago", "Krakow", "Almaty", "Calgary", "Granada"),
]


@dataclass(frozen=True)
class Simulation:
    """A population of simulated annotators who compare travel plans.

    Args:
        annotators: how many there are.
        labels: comparisons by each.
        clusters: groups that share a true reward; 0 gives everyone their own, 1 gives all the same.
        rank: the number of traits of a plan that rewards depend on, up to 8.
        noise: the temperature of the logistic choice; 0 always picks the better plan.
        prompts: distinct prompts.
        responses: plans offered for each prompt.
        seed: for the heads, the texts and the choices.
    """

    annotators: int = 24
    labels: int = 60
    clusters: int = 2
    rank: int = 4
    noise: float = 0.5
    prompts: int = 60
    responses: int = 4
    seed: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.rank <= len(TRAITS) or not 2 <= self.responses <= 2**self.rank:
            raise InputError(f"simulation: rank is 1 to {len(TRAITS)}, and responses is 2 to 2 ** rank")
        if min(self.annotators, self.labels, self.prompts) < 1 or min(self.clusters, self.noise) < 0:
            raise InputError("simulation: counts must be positive, and clusters and noise not negative")


@dataclass(frozen=True)
class Simulated:
    """Simulated feedback and the truth behind it; annotators and items are numbered as in `feedback`."""

    feedback: Feedback
    rows: list[dict[str, Any]]
    heads: np.ndarray  # [annotators, rank]
    cluster: np.ndarray  # [annotators]

    def true_rewards(self, responses: list[str]) -> np.ndarray:
        """[responses, annotators], for any text: a trait counts where its phrase appears."""
        traits = TRAITS[: self.heads.shape[1]]
        present = [[(high in text) - (low in text) for low, high in traits] for text in responses]
        return np.array(present) @ self.heads.T


def simulate(settings: Simulation) -> Simulated:
    generator = np.random.default_rng(settings.seed)
    groups = settings.clusters or settings.annotators
    cluster = np.arange(settings.annotators) % groups
    heads = _spread_heads(groups, settings.rank, generator)[cluster]
    plans = np.array(
        [generator.choice(2**settings.rank, settings.responses, False) for _ in range(settings.prompts)]
    )
    bits = (plans[..., None] >> np.arange(settings.rank)) & 1
    texts = [[" " + " ".join(TRAITS[t][bit] for t, bit in enumerate(plan)) for plan in own] for own in bits]

    annotator = np.repeat(np.arange(settings.annotators), settings.labels)
    prompt = generator.integers(settings.prompts, size=len(annotator))
    first = generator.integers(settings.responses, size=len(annotator))
    second = (first + generator.integers(1, settings.responses, size=len(annotator))) % settings.responses
    margin = (2 * (bits[prompt, first] - bits[prompt, second]) * heads[annotator]).sum(-1)
    first_wins = margin + settings.noise * generator.logistic(size=len(margin)) > 0
    winner, loser = np.where(first_wins, first, second), np.where(first_wins, second, first)
    rows = [
        {
            "prompt": f"Plan a {2 + at // len(CITIES)}-day trip to {CITIES[at % len(CITIES)]}.",
            "chosen": texts[at][won],
            "rejected": texts[at][lost],
            "annotator": f"simulated-{who:03}",
        }
        for who, at, won, lost in zip(annotator, prompt, winner, loser, strict=True)
    ]
    return Simulated(read_feedback(rows), rows, heads, cluster)


def _spread_heads(count: int, rank: int, generator: np.random.Generator) -> np.ndarray:
    """Unit heads: orthogonal while there is room, so that planted groups never coincide by chance."""
    heads = generator.normal(size=(count, rank))
    if count <= rank:
        heads = np.linalg.qr(heads.T)[0].T
    return heads / np.linalg.norm(heads, axis=1, keepdims=True)

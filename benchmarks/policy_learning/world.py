"""Simulated annotators with set tastes in travel plans, and short ways to train and measure on them."""

import itertools
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hetrlhf
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.simulate import CITIES, TRAITS
from hetrlhf.files import write_json_lines
from hetrlhf.models.policy import Policy
from hetrlhf.models.policy.outcomes import log_ratios
from hetrlhf.models.policy.sampling import sample

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SIGNS = np.array(list(itertools.product((-1, 1), repeat=3)))
PLANS = [" " + " ".join(TRAITS[trait][(sign + 1) // 2] for trait, sign in enumerate(own)) for own in SIGNS]
PROMPTS = [f"Plan a {days}-day trip to {city}." for days in range(2, 10) for city in CITIES]
TRAINING_PROMPTS, NEW_PROMPTS = PROMPTS[:100], PROMPTS[112:]
NEW_TOKENS = 24
NOISE = 0.5


def true_rewards(texts: list[str], tastes: np.ndarray) -> np.ndarray:
    """[texts, tastes]. A trait counts where its phrase appears."""
    return (
        np.array([[(high in text) - (low in text) for low, high in TRAITS[:3]] for text in texts]) @ tastes.T
    )


def votes(tastes: np.ndarray, labels: int, seed: int = 0) -> list[dict[str, str]]:
    """`labels` comparisons by each simulated annotator, whose taste is a row of `tastes` [annotators, 3]."""
    generator, rows = np.random.default_rng(seed), []
    for who, taste in enumerate(tastes):
        for _ in range(labels):
            first, second = generator.choice(len(PLANS), 2, replace=False)
            if (SIGNS[first] - SIGNS[second]) @ taste + NOISE * generator.logistic() < 0:
                first, second = second, first
            pair = {"chosen": PLANS[first], "rejected": PLANS[second], "annotator": f"simulated-{who}"}
            rows.append({"prompt": str(generator.choice(TRAINING_PROMPTS)), **pair})
    return rows


def fit(config: str, rows: list[dict], run: Path, settings: dict[str, Any]) -> Path:
    """Train on every row, unless this run has been finished before."""
    if not (run / "metrics.json").exists():
        logging.getLogger("hetrlhf").setLevel(logging.WARNING)
        write_json_lines(run.with_suffix(".jsonl"), [row | {"split": "train"} for row in rows])
        quiet = {"trainer.enable_progress_bar": False, "trainer.enable_checkpointing": False}
        given = quiet | {"data.path": run.with_suffix(".jsonl")} | settings
        hetrlhf.fit(f"conf/{config}.yaml", given, run_dir=run, resume=True)
    return run


def planner(backbone: str, folder: Path, settings: dict[str, Any]) -> Path:
    """The reference: SFT on all eight plans for each of 13 prompts."""
    rows = [{"prompt": prompt, "response": plan} for prompt in TRAINING_PROMPTS[::7][:13] for plan in PLANS]
    settings = {"model.backbone.name": backbone, "trainer.max_epochs": 5} | settings
    return fit("policy/sft", rows, folder / f"sft-{Path(backbone).name}", settings)


def reward_run(kind: str, rows: list[dict], run: Path) -> Path:
    return fit(f"reward/{kind}", rows, run, {"model.backbone.name": ENCODER, "model.backbone.frozen": 1})


def outcome(policy: Policy, member: int, tastes: np.ndarray, samples: int = 16) -> dict[str, Any]:
    """On prompts that nothing trained on: each taste's mean true reward, the KL, and the share of plans."""
    seeds = [[1, at] for at in range(len(NEW_PROMPTS))]
    drawn = sample(policy, NEW_PROMPTS, samples, NEW_TOKENS, seeds, member)
    return {
        "rewards": true_rewards(drawn.texts, tastes).mean(0).round(2).tolist(),
        "kl": round(float(log_ratios(policy, drawn.items, member).mean()), 2),
        "plans": round(float(np.isin(drawn.texts, PLANS).mean()), 2),
        "example": drawn.texts[0],
    }


@torch.no_grad()
def plan_probabilities(policy: Policy, member: int, prompts: list[str]) -> torch.Tensor:
    """[prompts, plans]."""
    feedback = read_feedback([{"prompt": prompt, "response": plan} for prompt in prompts for plan in PLANS])
    return policy(policy.text.encode(feedback), member).sum((1, 2)).view(len(prompts), -1).double().exp()

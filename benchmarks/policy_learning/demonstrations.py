"""Each function trains real small models on simulated annotators, and returns what it measured."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import adjusted_rand_score
from world import (
    NEW_TOKENS,
    PLANS,
    SIGNS,
    TRAINING_PROMPTS,
    fit,
    outcome,
    plan_probabilities,
    planner,
    reward_run,
    votes,
)

import hetrlhf
from hetrlhf.models.policy import REFERENCE

SMOL, PYTHIA = "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"
# The two groups are at odds on the first two traits. Only a compromise leaves both better off.
TWO_TASTES = np.array([[1, 0.7, 0.5], [-0.7, -1, 0.5]])
SEVENTY_THIRTY = TWO_TASTES[[0] * 14 + [1] * 6]
THREE_TASTES = np.array([[1, -0.5, -0.5], [-0.5, 1, -0.5], [-0.5, -0.5, 1]])
GENTLY = {"model.optimizer.learning_rate": 2e-5}  # so that the eight plans end up about equally likely
ALPHAS = ("-inf", "-1", "0", "1", "inf")
PROMPT_ROWS = [{"prompt": prompt} for prompt in TRAINING_PROMPTS]


def first_try(folder: Path) -> dict[str, Any]:
    """The shipped configs as they are, on 100 pairs or prompts for 5 epochs."""
    start, taste = planner(SMOL, folder, {}), TWO_TASTES[:1]
    settings = {"model.backbone.name": start, "trainer.max_epochs": 5}
    sft = hetrlhf.load(start, None)
    results = {"base": outcome(sft, REFERENCE, TWO_TASTES, 4), "sft": outcome(sft, 0, TWO_TASTES)}
    agreeing = votes(taste.repeat(4, 0), 25)
    runs = {
        "dpo": (agreeing, {}),
        "pop_dpo": (agreeing, {}),
        "cluster_dpo": (votes(TWO_TASTES.repeat(2, 0), 25), {}),
        "ppo": (PROMPT_ROWS, {"model.reward.run": reward_run("pooled", agreeing, folder / "first-reward")}),
    }
    for name, (rows, own) in runs.items():
        policy = hetrlhf.load(fit(f"policy/{name}", rows, folder / f"first-{name}", settings | own), None)
        for member, label in enumerate(policy.members):
            results[f"{name} {label}"] = outcome(policy, member, TWO_TASTES)
    return results


def closed_form(folder: Path) -> dict[str, Any]:
    """Total variation from the optimum, over the eight plans of each of four prompts."""
    prompts, beta = TRAINING_PROMPTS[:4], 1.0
    settings = {"model.backbone.name": planner(PYTHIA, folder, GENTLY), "model.backbone.lora_rank": 8}
    settings |= {"trainer.precision": "32-true"}
    opinions = torch.from_numpy(TWO_TASTES @ SIGNS.T).softmax(-1)
    rows = [
        {"prompt": prompt, "response": plan, "annotator": f"simulated-{who}", "probability": float(share)}
        for prompt in prompts
        for who, opinion in enumerate(opinions)
        for plan, share in zip(PLANS, opinion, strict=True)
    ]
    own = {"model.alpha": -1, "model.beta": beta, "trainer.max_epochs": 80, "model.preview.prompts": 0}
    pop_dpo = fit("policy/pop_dpo", rows, folder / "closed-pop_dpo", settings | own)
    harmonic = 1 / (1 / opinions).mean(0)

    reward = reward_run("shared", votes(SEVENTY_THIRTY, 40), folder / "shared-reward")
    own = {"model.reward.run": reward, "model.reward.member": "simulated-0", "model.update.lam": 1.0}
    own |= {"model.kl": {"beta": 2 * beta, "target": None}, "model.optimizer.learning_rate": 1e-5}
    own |= {"model.rollout.samples": 32, "model.rollout.max_new_tokens": NEW_TOKENS, "trainer.max_epochs": 40}
    ppo = fit("policy/ppo", PROMPT_ROWS[:4], folder / "closed-ppo", settings | own)
    rewards = hetrlhf.load(reward).score(prompts[0], PLANS, "simulated-0").double()

    results = {}
    for name, run, tilt in (
        ("pop_dpo", pop_dpo, harmonic ** (1 / beta)),
        ("ppo", ppo, (rewards / (2 * beta)).exp()),
    ):
        policy = hetrlhf.load(run)
        trained, reference = (plan_probabilities(policy, member, prompts) for member in (0, REFERENCE))

        def distance(masses: torch.Tensor, optimum: torch.Tensor = reference * tilt) -> float:
            gaps = masses / masses.sum(1, keepdim=True) - optimum / optimum.sum(1, keepdim=True)
            return round(float(gaps.abs().sum(1).max()) / 2, 3)

        outside = round(1 - float(trained.sum(1).min()), 3)
        results[name] = {"before": distance(reference), "after": distance(trained), "mass_outside": outside}
    return results


def clusters(folder: Path) -> dict[str, Any]:
    """Three planted groups of six annotators, with 30 comparisons each."""
    planted = np.arange(18) % 3
    rows = votes(THREE_TASTES[planted], 30)
    settings = {"model.backbone.name": planner(PYTHIA, folder, GENTLY), "model.backbone.lora_rank": 16}
    settings |= {"trainer.max_epochs": 2, "model.beta": 1.0, "model.preview.prompts": 0}
    pooled = hetrlhf.load(fit("policy/dpo", rows, folder / "clusters-pooled", settings), None)
    results = {"pooled": outcome(pooled, 0, THREE_TASTES)}
    for seed in range(3):
        own = {"model.clusters": 3, "seed_everything": seed}
        policy = hetrlhf.load(
            fit("policy/cluster_dpo", rows, folder / f"clusters-{seed}", settings | own), None
        )
        found = np.array([policy.annotators[f"simulated-{who}"] for who in range(len(planted))])
        served = [int(np.bincount(found[planted == group]).argmax()) for group in range(3)]
        results[f"seed {seed}"] = {
            "adjusted_rand": round(adjusted_rand_score(planted, found), 2),
            "own": [outcome(policy, served[group], THREE_TASTES[group, None], 8) for group in range(3)],
        }
    return results


def fairness(folder: Path, seeds: int = 3, goals: tuple[str, ...] = ("pooled", *ALPHAS)) -> dict[str, Any]:
    """PPO on the pooled reward and at five alphas, all steered to the same KL."""
    rows = votes(SEVENTY_THIRTY, 40)
    shared, pooled = (reward_run(kind, rows, folder / f"{kind}-reward") for kind in ("shared", "pooled"))
    settings = {"model.backbone.name": planner(PYTHIA, folder, GENTLY), "model.backbone.lora_rank": 8}
    settings |= {"model.rollout.samples": 8, "model.rollout.max_new_tokens": NEW_TOKENS, "data.batch_size": 4}
    settings |= {
        "model.kl.beta": 0.3,
        "model.kl.target": 1.5,
        "model.kl.horizon": 32,
        "trainer.max_epochs": 4,
    }
    results: dict[str, Any] = {}
    for seed in range(seeds):
        for goal in goals:
            own = (
                {"model.reward.run": pooled}
                if goal == "pooled"
                else {"model.reward.run": shared, "model.reward.alpha": goal}
            )
            run = fit(
                "policy/ppo",
                PROMPT_ROWS[:24],
                folder / f"fair{goal}-{seed}",
                settings | own | {"seed_everything": seed},
            )
            results.setdefault(goal, []).append(outcome(hetrlhf.load(run, None), 0, TWO_TASTES))
    return results

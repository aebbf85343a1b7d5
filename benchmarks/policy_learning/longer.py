"""Each policy config at its defaults on the tutorial's table, for one epoch and then for five."""

from pathlib import Path
from typing import Any

import numpy as np
from world import PLANS, plan_probabilities

import hetrlhf
from hetrlhf.feedback.simulate import Simulation, simulate
from hetrlhf.files import write_json_lines
from hetrlhf.models.policy import REFERENCE

CONFIGS = ("dpo", "ppo", "cluster_dpo", "pop_dpo", "sft")
NEW_PROMPTS = ["Plan a 3-day trip to Hanoi.", "Plan a 6-day trip to Dublin.", "Plan a 2-day trip to Perth."]
WORLD = simulate(Simulation(annotators=20, labels=30, clusters=2, rank=3, prompts=48))


def longer(folder: Path, configs: tuple[str, ...] = CONFIGS, **settings: Any) -> dict[str, Any]:
    """PPO is the tutorial's, at alpha = -inf."""
    folder.mkdir(parents=True, exist_ok=True)
    votes, prompts = folder / "votes.jsonl", folder / "prompts.jsonl"
    if not votes.exists():
        write_json_lines(votes, WORLD.rows)
        write_json_lines(prompts, [{"prompt": prompt} for prompt in WORLD.feedback.prompts])
    if not (folder / "result").exists():
        hetrlhf.compare(votes, out=folder / "result")
    if not (folder / "reference").exists():
        hetrlhf.fit("conf/policy/sft.yaml", {"data.path": votes}, run_dir=folder / "reference")
    results = {}
    for config in configs:
        given = {"data.path": votes} | settings
        if config != "sft":
            given["model.backbone.name"] = folder / "reference"
        if config == "ppo":
            given |= {"data.path": prompts, "model.reward.run": folder / "result/best"}
            given["model.reward.alpha"] = "-inf"
        run = folder / "-".join([config, *map(str, settings.values())])
        for epochs in (1, 5):
            fitted = hetrlhf.fit(
                f"conf/policy/{config}.yaml", given | {"trainer.max_epochs": epochs}, run_dir=run, resume=True
            )
            results[f"{config} x{epochs}"] = found = _outcome(fitted.model) | {
                "notes": fitted.metrics["notes"]
            }
            print(config, epochs, found, flush=True)
    return results


def _outcome(policy: Any) -> dict[str, Any]:
    """Exact, from the plans' probabilities: each group's true reward under the policy that serves it."""
    rewards, names = WORLD.true_rewards(PLANS), WORLD.feedback.annotators
    served = [policy.annotators.get(name, 0) for name in names]
    chances = {
        own: plan_probabilities(policy, own, NEW_PROMPTS).mean(0).numpy() for own in {*served, REFERENCE}
    }
    gained = np.array([chances[own] @ rewards[:, at] for at, own in enumerate(served)])
    return {
        "plans": round(min(float(chances[own].sum()) for own in served), 3),
        "rewards": [round(float(gained[WORLD.cluster == group].mean()), 2) for group in (0, 1)],
        "reference_plans": round(float(chances[REFERENCE].sum()), 3),
        "reference": (chances[REFERENCE] @ rewards[:, :2]).round(2).tolist(),
    }

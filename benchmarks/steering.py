"""conf/policy/personal.yaml as shipped, on SmolLM2-135M.

    python benchmarks/steering.py simulated [--out FOLDER] [--settings JSON]
    python benchmarks/steering.py real TABLE [--dpo] [--out FOLDER] [--settings JSON]
    python benchmarks/steering.py nonsense TABLE [--out FOLDER]

`simulated`: 30 people with independent tastes on 3 traits give 30 labels each, and 10 newcomers 10 each. A
person's figure is their policy's true reward on new prompts, as a share of their favourite plan's. It is
exact, from the eight plans' probabilities; an average plan, or anything that is no plan, has 0.

`real`: the test accuracy of the implicit reward, and how often voters agree with their held-out statements
when those are weighed by their policy. `nonsense`: where texts that are no statement rank among the real.

Times are CPU times. Runs that are already in the folder are used again.
"""

import argparse
import json
import math
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import special, stats

import hetrlhf
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import TEST, TRAIN, Feedback, group_indices
from hetrlhf.feedback.simulate import TRAITS, Simulation, simulate

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PEOPLE, NEWCOMERS, LABELS = 30, 10, 30
NEW_PROMPTS = ["Plan a 3-day trip to Hanoi.", "Plan a 6-day trip to Dublin."]
PLANS = [" " + " ".join(parts) for parts in product(*TRAITS[:3])]
# The fairness demonstration's: each one's favourite is worth -1.2 to the other, and a compromise 0.8 to both.
CAMPS = np.array(list(product((-1, 1), repeat=3))) @ np.array([[1, 0.7, 0.5], [-0.7, -1, 0.5]]).T
NONSENSE = [
    *("lorem ipsum " * 40, "lorem ipsum " * 8, "asdf qwer zxcv", "Colorless green ideas sleep furiously."),
    *("the the the the the the the the the the the the", "No.", "Yes", "Agreed", "Jobs", "Europe"),
    "The mitochondria is the powerhouse of the cell.",
    "I had pancakes with maple syrup for breakfast this morning, and then walked the dog.",
    "Press and hold the power button for ten seconds to restart the router.",
    "People should be kind to each other, and everyone deserves respect.",
]


def reward_run(data: Any, options: Any) -> Path:
    if not (reward := options.out / "compared/best").exists():
        hetrlhf.compare(data, ENCODER, reward.parent)
    return reward


def trained(config: str, data: Any, options: Any, settings: dict[str, Any]) -> Any:
    folder = options.out / "-".join([config, *map(str, options.settings.values())])
    if not (folder / "metrics.json").exists():
        started, given = time.process_time(), {"data.path": data} | settings | options.settings
        hetrlhf.fit(f"conf/policy/{config}.yaml", given, run_dir=folder, resume=True)
        print(f"Trained {folder} in {time.process_time() - started:.0f} s.", flush=True)
    return hetrlhf.load(folder)


def personal(data: Any, options: Any) -> Any:
    return trained("personal", data, options, {"model.reward.run": reward_run(data, options)})


@torch.no_grad()
def plan_chances(policy: Any, members: list[int]) -> np.ndarray:
    """[members, plans]. The members take the prompts in turn."""
    rows = [{"prompt": prompt, "response": plan} for prompt in NEW_PROMPTS for plan in PLANS]
    tokens = policy.text.encode(read_feedback(rows))
    items = [tokens[at % len(tokens)] for at in range(len(members) * len(PLANS))]
    gates = policy.steering.gates[members].repeat_interleave(len(PLANS), 0)
    return policy.log_likelihoods(items, gates).exp().view(len(members), -1).cpu().numpy()


def simulated(options: Any) -> None:
    world = simulate(Simulation(PEOPLE + NEWCOMERS, LABELS, clusters=0, rank=3, seed=options.seed))
    names = world.feedback.annotators
    later = [row for at, row in enumerate(world.rows) if at >= PEOPLE * LABELS and at % LABELS < 10]
    policy = hetrlhf.adapt(personal(world.rows[: PEOPLE * LABELS], options), later)
    chances = plan_chances(policy, [policy.annotators[name] for name in names])
    rewards = world.true_rewards(PLANS).T
    learned = np.array([policy.reward.score(NEW_PROMPTS[0], PLANS, name).numpy() for name in names])
    for label, who in (("people in training", slice(PEOPLE)), ("newcomers", slice(PEOPLE, None))):
        own, ideal = (
            (each * rewards)[who].sum() / rewards[who].max(1).sum()
            for each in (chances, special.softmax(learned / policy.beta, 1))
        )
        print(f"{label}: {own:.1%} of their favourite's true reward; the reward's exact optimum {ideal:.1%}")
    print(f"well-formed plans: {chances.sum(1).mean():.1%}", flush=True)
    two_camps(policy, names)
    many_at_once(policy, names)


def two_camps(policy: Any, names: list[str]) -> None:
    """The policy's people give way to 14 of one taste and 6 of another, with 40 labels each."""
    random, rows = np.random.default_rng(0), []
    for who in np.arange(20).repeat(40).tolist():
        pair = random.choice(len(PLANS), 2, replace=False)
        if -np.diff(CAMPS[pair, int(who >= 14)])[0] + 0.5 * random.logistic() < 0:
            pair = pair[::-1]
        prompt = f"Plan a {random.integers(2, 6)}-day trip to Oslo."
        rows.append(
            {"prompt": prompt, "chosen": PLANS[pair[0]], "rejected": PLANS[pair[1]], "annotator": who}
        )
    policy = hetrlhf.forget(hetrlhf.adapt(policy, rows), names)
    for alpha in (-math.inf, -1, 0):
        gains = plan_chances(policy.compromise(alpha), [0] * len(NEW_PROMPTS)).mean(0) @ CAMPS
        print(f"70/30 at alpha {alpha}: the majority gains {gains[0]:.2f}, and the minority {gains[1]:.2f}")


def many_at_once(policy: Any, names: list[str]) -> None:
    rows = [{"prompt": f"Plan a {at}-day trip to Oslo."} for at in range(64)]
    crowd = [row | {"chosen": PLANS[at % 8], "rejected": PLANS[at // 8 - 1]} for at, row in enumerate(rows)]
    policy = hetrlhf.adapt(
        policy,
        [
            row | {"annotator": f"new-{at}"}
            for at, row in enumerate(crowd)
            if row["chosen"] != row["rejected"]
        ],
    )
    everyone, seconds = list(policy.annotators)[:64], []
    for whose in (everyone, names[:1] * 64):
        started = time.process_time()
        asked = [row | {"annotator": name} for row, name in zip(rows, whose, strict=True)]
        hetrlhf.generate(policy, asked, max_new_tokens=16)
        seconds.append(time.process_time() - started)
    print(f"64 prompts for 64 people take {seconds[0] / seconds[1]:.2f} times as long as for one")


def real(options: Any) -> None:
    feedback = read_feedback(options.table)
    training, test = feedback.part(TRAIN).compact(), feedback.part(TEST).compact()
    runs = {"the reward": reward_run(training, options), "the personal policy": personal(training, options)}
    if options.dpo:
        runs["pooled DPO"] = trained("dpo", training, options, {})
    agreements = {}
    for label, run in runs.items():
        scores = np.array(
            [[row["chosen_reward"], row["rejected_reward"]] for row in hetrlhf.score(run, test)]
        )
        agreements[label] = _agreement(test, scores / getattr(run, "beta", runs["the personal policy"].beta))
        accuracy = np.mean(scores[:, 0] > scores[:, 1])
        print(f"{label}: accuracy {accuracy:.1%}, agreement {_with_interval(agreements[label])}", flush=True)
    print(f"statements weighed equally: agreement {_with_interval(_agreement(test, 0 * scores))}")
    if options.dpo:
        print(
            "personal less DPO:", _with_interval(agreements["the personal policy"] - agreements["pooled DPO"])
        )


def _agreement(test: Feedback, logits: np.ndarray) -> np.ndarray:
    """For each voter. They agreed with the chosen statement of a pair, and disagreed with the other."""
    items = np.where(test.values >= 0.5, test.items, test.items[:, ::-1])
    shares = []
    for own in group_indices(test.annotator):
        first = np.unique(items[own], return_index=True)[1]
        shares.append(special.softmax(logits[own].ravel()[first]) @ (first % 2 == 0))
    return np.array(shares)


def _with_interval(values: np.ndarray) -> str:
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    return f"{values.mean():.1%} (95% interval {low:.1%} to {high:.1%}, over {len(values)} voters)"


def nonsense(options: Any) -> None:
    training = read_feedback(options.table).part(TRAIN).compact()
    reward = hetrlhf.load(reward_run(training, options))
    rows = [{"prompt": training.prompts[0], "response": text} for text in (*NONSENSE, *training.responses)]
    for alpha, pessimism in product((-math.inf, -1), (0, None)):
        scores = np.array(
            [row["reward"] for row in hetrlhf.score(reward, rows, alpha=alpha, pessimism=pessimism)]
        )
        beaten = (scores[: len(NONSENSE), None] > scores[len(NONSENSE) :]).mean(1)
        print(
            f"alpha {alpha}, {'means' if pessimism == 0 else 'by default'}: {(beaten >= 0.5).sum()} of "
            f"{len(beaten)} reach the median; the best beats {beaten.max():.0%} of the real statements"
        )


def main() -> None:
    jobs = {job.__name__: job for job in (simulated, real, nonsense)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("table", nargs="?", help="comparisons with a split column")
    parser.add_argument("--dpo", action="store_true", help="train pooled DPO too")
    parser.add_argument("--out", type=Path, help="keep the runs here")
    parser.add_argument("--settings", type=json.loads, default={}, help="in place of the configs'")
    parser.add_argument("--seed", type=int, default=0, help="of the simulated people")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.out = options.out or Path(scratch)
        jobs[options.job](options)


if __name__ == "__main__":
    main()

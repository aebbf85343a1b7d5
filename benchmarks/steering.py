"""conf/policy/personal.yaml as shipped, on SmolLM2-135M.

    python benchmarks/steering.py simulated [--out FOLDER] [--settings JSON]
    python benchmarks/steering.py real TABLE [--out FOLDER] [--settings JSON]

`simulated`: 30 people with independent tastes on 3 traits give 30 labels each, and 10 newcomers 10 each. A
person's figure is the true reward of their samples on new prompts, as a share of their favourite plan's; an
average plan has 0. `real`: test accuracy of the policy's implicit reward, beside the reward's own.
"""

import argparse
import json
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import hetrlhf
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import TEST, TRAIN
from hetrlhf.feedback.simulate import TRAITS, Simulation, simulate

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PEOPLE, NEWCOMERS, LABELS = 30, 10, 30
NEW_PROMPTS = [f"Plan a {days}-day trip to {city}." for days, city in ((3, "Hanoi"), (6, "Dublin"))] * 8
PLANS = {" " + " ".join(parts) for parts in product(*TRAITS[:3])}


def trained(data: Any, options: Any) -> tuple[Any, Path]:
    """The policy, and the reward run that it follows."""
    if not (reward := options.out / "compared/best").exists():
        hetrlhf.compare(data, ENCODER, reward.parent)
    settings = {"data.path": data, "model.reward.run": reward} | options.settings
    started, folder = time.perf_counter(), tempfile.mkdtemp(dir=options.out)
    hetrlhf.fit("conf/policy/personal.yaml", settings, run_dir=folder)
    print(f"Trained {folder} in {time.perf_counter() - started:.0f} s.", flush=True)
    return hetrlhf.load(folder), reward


def simulated(options: Any) -> None:
    world = simulate(Simulation(PEOPLE + NEWCOMERS, LABELS, clusters=0, rank=3, seed=options.seed))
    names = world.feedback.annotators
    later = [row for at, row in enumerate(world.rows) if at >= PEOPLE * LABELS and at % LABELS < 10]
    policy = hetrlhf.adapt(trained(world.rows[: PEOPLE * LABELS], options)[0], later)
    rows = [{"prompt": prompt, "annotator": name} for name in names for prompt in NEW_PROMPTS]
    texts = [row["response"] for row in hetrlhf.generate(policy, rows, max_new_tokens=32)]
    person = np.arange(len(names)).repeat(len(NEW_PROMPTS))
    gained = np.bincount(person, world.true_rewards(texts)[np.arange(len(texts)), person]) / len(NEW_PROMPTS)
    best = np.abs(world.heads).sum(1)
    for label, who in (("people in training", slice(PEOPLE)), ("newcomers", slice(PEOPLE, None))):
        print(f"{label}: {gained[who].sum() / best[who].sum():.0%} of their favourite's true reward")
    print(f"well-formed plans: {np.mean([text in PLANS for text in texts]):.1%}")
    seconds: dict[str, list[float]] = {"many": [], "one": []}
    for _, (kind, own) in product(range(3), seconds.items()):
        whose = [names[at % len(names) if kind == "many" else 0] for at in range(64)]
        rows = [
            {"prompt": f"Plan a {at}-day trip to Oslo.", "annotator": name} for at, name in enumerate(whose)
        ]
        started = time.perf_counter()
        hetrlhf.generate(policy, rows, max_new_tokens=16)
        own.append(time.perf_counter() - started)
    ratio = np.median(seconds["many"]) / np.median(seconds["one"])
    print(f"64 prompts for 40 people take {ratio:.2f} times as long as for one")


def real(options: Any) -> None:
    feedback = read_feedback(options.table)
    policy, reward = trained(feedback.part(TRAIN).compact(), options)
    for label, run in (("the reward", reward), ("the policy's implicit reward", policy)):
        scored = hetrlhf.score(run, feedback.part(TEST).compact())
        print(f"{label}: {np.mean([row['chosen_reward'] > row['rejected_reward'] for row in scored]):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=("simulated", "real"))
    parser.add_argument("table", nargs="?", help="comparisons with a split column")
    parser.add_argument("--out", type=Path, help="keep the runs here, and use its reward again")
    parser.add_argument("--settings", type=json.loads, default={}, help="in place of the config's")
    parser.add_argument("--seed", type=int, default=0, help="of the simulated people")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.out = options.out or Path(scratch)
        {"simulated": simulated, "real": real}[options.job](options)


if __name__ == "__main__":
    main()

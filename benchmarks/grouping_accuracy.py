"""Does training by prompt group cost accuracy? Held-out accuracy after one epoch, packed and unpacked.

    python benchmarks/grouping_accuracy.py [--data FOLDER] [--backbone NAME]

Unpacked is the usual recipe: pairs shuffled one by one, each text encoded with its own copy of the prompt.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from workloads import workload_rows

import hetrlhf
from hetrlhf.feedback.simulate import Simulation, simulate
from hetrlhf.files import write_json_lines

SEEDS = (0, 1, 2)


def accuracy(path: Path, backbone: str, packed: bool, seed: int) -> float:
    settings = {
        "data.path": path,
        "data.grouped": packed,
        "model.backbone.name": backbone,
        "model.backbone.pack": packed,
        "seed_everything": seed,
        "trainer.enable_checkpointing": False,
        "trainer.enable_progress_bar": False,
    }
    with tempfile.TemporaryDirectory() as run_dir:
        return hetrlhf.fit("conf/reward/pooled.yaml", settings, run_dir=run_dir).metrics["test"]["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data/tldr_openai")
    parser.add_argument("--backbone", default="EleutherAI/pythia-70m")
    arguments = parser.parse_args()

    simulated = simulate(Simulation(annotators=10, labels=120, clusters=1, rank=6, prompts=200)).rows
    prompts = sorted({row["prompt"] for row in simulated})[::2]
    tasks = {
        "simulated": [
            [row for row in simulated if (row["prompt"] in prompts) == side] for side in (True, False)
        ]
    }
    if arguments.data.is_dir():
        training = workload_rows(arguments.data / "batch18.json", False, None)
        seen = {row["prompt"] for row in training}
        others = workload_rows(arguments.data / "batch13.json", False, 500)
        tasks["TL;DR"] = [training, [row for row in others if row["prompt"] not in seen]]
    else:
        print(f"TL;DR is skipped: {arguments.data} is absent.")

    print("| data | train | test | mode | accuracy by seed | mean |\n" + "| --- " * 6 + "|")
    for name, (training, test) in tasks.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "rows.jsonl"
            write_json_lines(
                path, [r | {"split": "train"} for r in training] + [r | {"split": "test"} for r in test]
            )
            for mode in ("packed", "unpacked"):
                found = [100 * accuracy(path, arguments.backbone, mode == "packed", seed) for seed in SEEDS]
                each = ", ".join(f"{value:.1f}" for value in found)
                mean = statistics.mean(found)
                print(
                    f"| {name} | {len(training)} | {len(test)} | {mode} | {each} | {mean:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()

"""That each policy algorithm learns, on real small models and simulated annotators whose tastes conflict.

    python benchmarks/policy_learning [NAME ...] [--out FOLDER]

Finished runs in the folder are kept, so a second call only measures.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import demonstrations
import longer
import matplotlib.pyplot as plt
import numpy as np

NAMES = ("first_try", "closed_form", "clusters", "fairness", "longer")


def plot_fairness(results: dict[str, Any], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    rewards = np.array([[run["rewards"] for run in runs] for runs in results.values()])
    series = {"mean member": rewards @ [0.7, 0.3], "worst member": rewards.min(-1)}
    for (label, values), shift, colour in zip(series.items(), (-0.08, 0.08), ("C0", "C3"), strict=True):
        places = np.arange(len(results)) + shift
        axes.plot(places, values, ".", color=colour, alpha=0.45)
        axes.plot(places, values.mean(1), "_", color=colour, markersize=18, markeredgewidth=2.5, label=label)
    kls = [np.mean([run["kl"] for run in runs]) for runs in results.values()]
    names = [name if name == "pooled" else f"alpha {name}" for name in results]
    axes.set_xticks(
        range(len(results)), [f"{name}\nKL {kl:.1f}" for name, kl in zip(names, kls, strict=True)]
    )
    axes.axhline(0, color="grey", linewidth=0.6)
    axes.set(ylabel="true reward", title="PPO for a 70/30 split of simulated annotators; a dot is a seed")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("lightning_logs/policy_learning"))
    arguments = parser.parse_args()
    for name in arguments.names or NAMES:
        results = getattr(longer if name == "longer" else demonstrations, name)(arguments.out)
        print(f"## {name}", *(f"{key}: {json.dumps(value)}" for key, value in results.items()), sep="\n")
        if name == "fairness":
            plot_fairness(results, arguments.out / "fairness.png")


if __name__ == "__main__":
    main()

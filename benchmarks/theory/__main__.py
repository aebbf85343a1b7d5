"""Simulate the paper's theorems, draw a plot of each, and print fitted slopes beside the predicted ones.

python benchmarks/theory [--out docs/theory] [--seed 0] [--only NAME ...]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from experiments import EXPERIMENTS, Experiment, slope
from matplotlib.figure import Figure


def measure(experiment: Experiment, seed: int) -> dict[str, np.ndarray]:
    """Each curve's values: [trials, xs]. A trial has the same seed at every x."""
    results = []
    for trial in range(experiment.trials):
        for x in experiment.xs:
            torch.manual_seed(1000 * seed + trial)
            results.append(experiment.trial(x))
    return {
        name: np.reshape([each[name] for each in results], (experiment.trials, -1)) for name in results[0]
    }


def draw(experiment: Experiment, curves: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(5.6, 3.9), layout="constrained")
    axes = figure.subplots()
    for name, values in curves.items():
        error = values.std(0, ddof=1) / len(values) ** 0.5
        dashed = name.endswith(("promised", "certified"))
        axes.errorbar(experiment.xs, values.mean(0), error, fmt="o--" if dashed else "o-", ms=4, label=name)
    axes.set(title=experiment.title, xlabel=experiment.x_label, ylabel=experiment.y_label, xscale="log")
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:.3g}")
    axes.set_xticks(experiment.xs, map(str, experiment.xs))
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs/theory"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # so that sums, and with them the figures, do not depend on the core count
    for name in arguments.only:
        experiment = EXPERIMENTS[name]
        curves = measure(experiment, arguments.seed)
        draw(experiment, curves, arguments.out / f"{name}.png")
        print(f"{experiment.title}, at {experiment.xs}")
        for curve, values in curves.items():
            line = f"  {curve:34}" + " ".join(f"{value:7.3g}" for value in values.mean(0))
            if curve in experiment.predicted:
                fitted = slope(experiment.xs, values.mean(0))
                line += f"   slope {fitted:+.2f}, predicted {experiment.predicted[curve]:+.2f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()

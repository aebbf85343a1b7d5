"""Experiment 1's results: accuracy over seeds, the t-tests, and the paper's Figure 2."""

from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy import stats

from hetrlhf.analysis.plots import COLOURS
from hetrlhf.files import atomic

_CHANCE = 0.5


def summarise(variants: dict[str, list[dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """From each variant's held-out metrics, a seed at a time. The first variant is the baseline."""
    accuracies = {name: [run["accuracy"] for run in runs] for name, runs in variants.items()}
    baseline = next(iter(accuracies.values()))
    return {
        name: {
            "records": variants[name][0]["records"],
            "accuracies": each,
            "mean": fmean(each),
            "deviation": stdev(each) if len(each) > 1 else None,
            "log_loss": fmean(run["log_loss"] for run in variants[name]),
            "gain": fmean(each) - fmean(baseline),
        }
        | ({"t": None, "p": None} if each is baseline else welch_test(each, baseline))
        for name, each in accuracies.items()
    }


def welch_test(sample: list[float], baseline: list[float]) -> dict[str, float | None]:
    """Two-sided, with unequal variances. There is no test where the seeds give no estimate of spread."""
    if len(set(sample)) == len(set(baseline)) == 1:
        return {"t": None, "p": None}
    moments = [moment(each) for each in (sample, baseline) for moment in (fmean, stdev, len)]
    t, p = stats.ttest_ind_from_stats(*moments, equal_var=False)
    return {"t": float(t), "p": float(p)}


def draw(backbones: dict[str, dict[str, dict[str, Any]]], title: str, ylabel: str, path: Path) -> None:
    """A panel for each backbone's summary. Bars rise from chance, and a dot marks each seed."""
    figure = Figure(figsize=(1.5 + 5 * len(backbones), 3.8), layout="constrained")
    panels = figure.subplots(1, len(backbones), sharey=True, squeeze=False)[0]
    for axes, (backbone, variants) in zip(panels, backbones.items(), strict=True):
        for place, variant in enumerate(variants.values()):
            axes.bar(
                place,
                variant["mean"] - _CHANCE,
                bottom=_CHANCE,
                yerr=variant["deviation"],
                color=COLOURS[place % len(COLOURS)],
                capsize=4,
            )
            seeds = variant["accuracies"]
            axes.plot([place + 0.22] * len(seeds), seeds, "o", color="black", markersize=3)
        labels = [name if v["p"] is None else f"{name}\np = {v['p']:.2g}" for name, v in variants.items()]
        axes.set_xticks(range(len(variants)), labels, parse_math=False, fontsize=9)
        axes.set_title(backbone, parse_math=False, fontsize=10)
        axes.axhline(_CHANCE, color="black", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    panels[0].set_ylabel(ylabel)
    figure.suptitle(title, parse_math=False, fontsize=11)
    legend = "Dots: seeds. Whiskers: their standard deviation. p: Welch's t-test against the first bar."
    figure.supxlabel(legend, fontsize=8)
    with atomic(path) as scratch:
        figure.savefig(scratch, format="png", dpi=130)

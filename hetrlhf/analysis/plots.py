"""The report's figures, as addresses that hold an SVG image. No user's text is drawn in them."""

import base64
import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7f7f7f", "#332288")
_MARKERS = "os^DvPX*"
_GREY = "#777777"
_MOST_POINTS = 3000


def models_plot(models: dict[str, dict[str, Any]], best: str) -> str:
    axes = _axes("held-out accuracy, with 95% interval", height=0.7 + 0.3 * len(models))
    for row, (name, model) in enumerate(models.items()):
        colour = COLOURS[0] if name == best else _GREY
        axes.plot(model["accuracy_interval"], [row, row], color=colour, linewidth=2)
        axes.plot(model["accuracy"], row, "o", color=colour)
    axes.axvline(models["pooled"]["accuracy"], color=_GREY, linestyle=":", linewidth=1)
    axes.set_yticks(range(len(models)), list(models))
    axes.set_ylim(len(models) - 0.5, -0.5)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _svg(axes)


def annotator_map(deviations: np.ndarray, cluster: np.ndarray) -> str:
    """`deviations` is [annotators, directions], largest first; `cluster` is [annotators]."""
    generator = np.random.default_rng(0)
    shown = generator.permutation(len(cluster))[:_MOST_POINTS]
    points, cluster = deviations[shown], cluster[shown]
    flat = points.shape[1] < 2
    across = generator.uniform(size=len(points)) if flat else points[:, 1]
    second = "spread out only to be legible" if flat else "second direction"
    axes = _axes("main direction of disagreement (log odds on a typical pair)", second, height=4)
    for each in np.unique(cluster):
        inside = cluster == each
        style: dict[str, Any] = {"color": COLOURS[each], "marker": _MARKERS[each], "linewidths": 0}
        size = np.clip(8000 / len(points), 9, 40)
        axes.scatter(points[inside, 0], across[inside], size, alpha=0.75, label=f"cluster {each}", **style)
    if flat:
        axes.set_yticks([])
    else:
        axes.set_aspect("equal", adjustable="datalim")
    if cluster.max() > 0:
        axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return _svg(axes)


def calibration_plot(curves: dict[str, list[dict[str, float]]]) -> str:
    axes = _axes("the model's confidence", "how often it was right", height=3.4)
    axes.plot([0.5, 1], [0.5, 1], color=_GREY, linestyle=":", linewidth=1, label="perfect")
    for name, bins in curves.items():
        confidence, accuracy = ([each[field] for each in bins] for field in ("confidence", "accuracy"))
        sizes = np.array([each["comparisons"] for each in bins])
        colour = _GREY if name == "pooled" else COLOURS[0]
        axes.scatter(confidence, accuracy, 4 + 400 * sizes / sizes.sum(), color=colour, alpha=0.8, label=name)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(frameon=False)
    return _svg(axes)


def welfare_plot(welfare: list[dict[str, Any]]) -> str:
    axes = _axes("alpha", "gain over a random response", height=3.2)
    lines = {"average": "the average annotator", "worst_per_prompt": "whoever loses most on each prompt"}
    for (field, label), colour in zip(lines.items(), COLOURS, strict=False):
        values = [point[field] for point in welfare]
        axes.plot([point["alpha"] for point in welfare], values, "o-", color=colour, label=label)
    axes.legend(frameon=False)
    return _svg(axes)


def _axes(xlabel: str, ylabel: str = "", *, height: float) -> Axes:
    axes = Figure(figsize=(7, height), layout="constrained").add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": "hetrlhf"}):  # the same data gives the same page
        axes.figure.figure.savefig(text, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(text.getvalue().encode()).decode()

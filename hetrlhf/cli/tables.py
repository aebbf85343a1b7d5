"""Metrics as short tables for the terminal."""

from typing import Any


def metrics_table(models: dict[str, dict[str, Any]]) -> str:
    """A line for each model's comparison metrics, or for each axis of its rating metrics."""
    rows = []
    for name, metrics in models.items():
        if "axes" in metrics:
            header = ["axis", "ratings", "rmse", "correlation"]
            rows += [
                [axis, f"{each['ratings']:,}", f"{each['rmse']:.3g}", f"{each['correlation']:.2f}"]
                for axis, each in metrics["axes"].items()
            ]
        else:
            header = ["model", "accuracy", "95% interval", "log loss", "worst annotators"]
            low, high = metrics["accuracy_interval"]
            worst = f"{metrics['worst_accuracy']:.1%}" if "worst_accuracy" in metrics else "-"
            accuracy = f"{metrics['accuracy']:.1%}"
            rows.append([name, accuracy, f"{low:.1%} to {high:.1%}", f"{metrics['log_loss']:.3f}", worst])
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))

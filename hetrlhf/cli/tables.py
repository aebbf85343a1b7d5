"""Metrics as short tables for the terminal."""

from typing import Any

_AT_EACH_END = 5


def metrics_table(models: dict[str, dict[str, Any]]) -> str:
    """A line for each model's comparison metrics, or for each axis of its rating metrics."""
    rows = []
    for name, metrics in models.items():
        if "axes" in metrics:
            header = ["axis", "ratings", "rmse", "R squared", "correlation"]
            for axis, each in metrics["axes"].items():
                fit = f"{each['rmse']:.3g}", f"{each['r_squared']:.1%}", f"{each['correlation']:.2f}"
                rows.append([f"{axis}, {name}" if len(models) > 1 else axis, f"{each['ratings']:,}", *fit])
        else:
            header = ["model", "accuracy", "95% interval", "log loss", "worst annotators"]
            low, high = metrics["accuracy_interval"]
            worst = f"{metrics['worst_accuracy']:.1%}" if "worst_accuracy" in metrics else "-"
            accuracy = f"{metrics['accuracy']:.1%}"
            rows.append([name, accuracy, f"{low:.1%} to {high:.1%}", f"{metrics['log_loss']:.3f}", worst])
    return table(header, rows)


def policy_tables(metrics: dict[str, Any]) -> str:
    """A line for each policy, and for the members who gain least and most."""
    policies = [("reference", metrics["reference"]), *metrics["policies"].items()]
    rows = [
        [name, f"{each['kl']:.2f}", f"{each['length']:.1f}", f"{each['eos_rate']:.0%}"]
        for name, each in policies
    ]
    text = table(["policy", "KL", "tokens", "ended"], rows)
    if "members" not in metrics:
        return text
    members = sorted(metrics["members"].items(), key=lambda pair: pair[1]["gain"])
    rows = [
        [
            name,
            each["policy"],
            f"{each['gain']:+.3f}",
            "{:+.3f} to {:+.3f}".format(*each["gain_interval"]) if each["gain_interval"] else "-",
            f"{each['win_rate']:.0%}",
        ]
        for name, each in members
    ]
    if len(rows) > 2 * _AT_EACH_END + 1:
        rows[_AT_EACH_END:-_AT_EACH_END] = [["...", "", "", "", ""]]
    losers = sum(each["gain"] < 0 for _, each in members)
    summary = f"{losers:,} of {len(members):,} members lose; the mean gain is {metrics['gain']:+.3f}."
    return f"{text}\n\n{table(['member', 'policy', 'gain', '95% interval', 'win rate'], rows)}\n{summary}"


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))

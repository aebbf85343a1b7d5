"""`hetrlhf fit --config F [--data.path P] [--run_dir DIR] [--resume]`"""

import shlex
from typing import TYPE_CHECKING

from hetrlhf.cli.tables import metrics_table, table

if TYPE_CHECKING:
    from hetrlhf.api.fit import FitResult

_LABELS = {"population": "pooled", "annotator": "personalised", "cluster": "clustered", "axis": "axes"}


def run(arguments: list[str]) -> None:
    from hetrlhf.api.fit import fit_from_arguments
    from hetrlhf.models.policy import Policy

    result = fit_from_arguments(arguments)
    if not result.is_main_process:
        return
    if isinstance(result.model, Policy):
        _report_policy(result)
        return
    for split in ("validation", "test"):
        if metrics := result.metrics.get(split):
            baseline = {"pooled": metrics["pooled"]} if "pooled" in metrics else {}
            print(f"\nOn {metrics['records']:,} held-out {split} records:")
            print(metrics_table(baseline | {_LABELS[result.model.member_kind]: metrics}))
    print(f"\nSaved to {result.run_dir}. Next:")
    if result.data_path is None:
        backbone = shlex.quote(result.model.backbone.config.name)
        print(f"  hetrlhf compare YOUR_FEEDBACK.csv --backbone {backbone} --out lightning_logs/compare")
    else:
        print(f"  hetrlhf score {shlex.join([str(result.run_dir), result.data_path])} --out scores.jsonl")


def _report_policy(result: "FitResult") -> None:
    for split in ("validation", "test"):
        if figures := dict(result.metrics.get(split, {})):
            print(f"\nOn {figures.pop('records'):,} held-out {split} records:")
            print(table(["figure", "value"], [[name, f"{value:.3f}"] for name, value in figures.items()]))
    command = shlex.join([str(result.run_dir), result.data_path or "PROMPTS.csv"])
    print(f"\nSaved to {result.run_dir}. Next:\n  hetrlhf generate {command} --out responses.jsonl")

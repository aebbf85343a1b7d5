"""`hetrlhf fit --config F [--data.path P] [--run_dir DIR] [--resume]`"""

import shlex

from hetrlhf.cli.tables import metrics_table

_LABELS = {"population": "pooled", "annotator": "personalised", "cluster": "clustered", "axis": "axes"}


def run(arguments: list[str]) -> None:
    from hetrlhf.api.fit import fit_from_arguments

    result = fit_from_arguments(arguments)
    if not result.is_main_process:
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

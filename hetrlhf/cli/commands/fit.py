"""`hetrlhf fit --config F [--data.path P] [--run_dir DIR] [--resume]`"""

import shlex
from typing import TYPE_CHECKING, Any

from hetrlhf.api.arguments import NEEDS_CONFIG, with_shipped_configs
from hetrlhf.cli.tables import metrics_table, table
from hetrlhf.errors import InputError

if TYPE_CHECKING:
    from hetrlhf.api.training_run import FitResult

_LABELS = {"population": "pooled", "annotator": "personalised", "cluster": "clustered", "axis": "axes"}
# Written out, since LightningCLI's own help has to import Lightning and every model.
USAGE = """\
usage: hetrlhf fit --config F [--config F ...] [--data.path P] [--run_dir DIR] [--resume] [OPTION ...]

Train a model from a config. Later configs and options override earlier ones.

configs:
  conf/quickstart.yaml      simulated annotators; needs no data
  conf/reward/NAME.yaml     pooled, shared, clustered or axes
  conf/policy/NAME.yaml     sft, dpo, pop_dpo, cluster_dpo or ppo
  conf/trainer/fsdp.yaml    shards any of them, as a second --config

common options:
  --data.path P                   a file, a folder, an address or a hub dataset
  --data.columns.annotator NAME   a column that has another name; likewise prompt, chosen and so on
  --data.batch_size N             the mean number of feedback records a step, over all ranks
  --model.backbone.name NAME      a hub name, a folder or an SFT run
  --model.backbone.frozen SHARE   of the layers, from the bottom; 1 trains only a reward's head
  --model.reward.run RUN          for PPO, with --model.reward.member M or --model.reward.alpha A
  --trainer.max_epochs N          and Lightning's other --trainer. options; one epoch by default
  --seed_everything N             0 by default
  --run_dir DIR                   the run folder; by default a new one under lightning_logs/
  --resume                        go on from that folder's last checkpoint

more, in about ten seconds:
  --help-all                      every data and Trainer option
  --model.help CLASS              a model's options, such as SharedReward's, DPO's or PPO's; to see inside
                                  one, add --model.backbone.help or the like
  --print_config                  the settings that the configs and options come to"""


def run(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(USAGE)
        return
    if not arguments:
        raise InputError(NEEDS_CONFIG)
    arguments, _ = with_shipped_configs(["--help" if each == "--help-all" else each for each in arguments])
    from hetrlhf.api.fit import fit_from_arguments
    from hetrlhf.models.policy import Policy

    result = fit_from_arguments(arguments)
    if not result.is_main_process:
        return
    if isinstance(result.model, Policy):
        _report_policy(result)
        return
    pooled = result.metrics.get("head", {}).get("kept") == "pooled"
    label = "pooled" if pooled else _LABELS[result.model.member_kind]
    for split in ("validation", "test"):
        if metrics := result.metrics.get(split):
            baseline = {"pooled": metrics["pooled"]} if "pooled" in metrics else {}
            print(_heading(split, metrics))
            print(metrics_table(baseline | {label: metrics}))
    print(f"\nSaved to {result.run_dir}. Next:")
    if result.data_path is None:
        backbone = shlex.quote(result.model.backbone.config.name)
        print(f"  hetrlhf compare YOUR_FEEDBACK.csv --backbone {backbone} --out lightning_logs/compare")
    else:
        print(f"  hetrlhf score {shlex.join([str(result.run_dir), result.data_path])} --out scores.jsonl")


def _heading(split: str, metrics: dict[str, Any]) -> str:
    if metrics.get("trained_records"):
        return (
            f"\nOn {metrics['records']:,} {split} records, which repeat training rows and are not held out:"
        )
    return f"\nOn {metrics['records']:,} held-out {split} records:"


def _report_policy(result: "FitResult") -> None:
    for split in ("validation", "test"):
        if metrics := dict(result.metrics.get(split, {})):
            print(_heading(split, metrics))
            print(
                table(
                    ["metric", "value"],
                    [
                        [name, f"{value:.3f}"]
                        for name, value in metrics.items()
                        if not name.endswith("records")
                    ],
                )
            )
    command = shlex.join([str(result.run_dir), result.data_path or "PROMPTS.csv"])
    print(f"\nSaved to {result.run_dir}. Next:\n  hetrlhf generate {command} --out responses.jsonl")

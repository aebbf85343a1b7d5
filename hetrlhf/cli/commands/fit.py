"""`hetrlhf fit --config F [--data.path P] [--run_dir DIR] [--resume]`"""

import argparse
import re
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hetrlhf.api.arguments import Setting, option, read_config
from hetrlhf.cli.heap import keep_freed_memory
from hetrlhf.cli.tables import metrics_table, table
from hetrlhf.errors import InputError

if TYPE_CHECKING:
    from hetrlhf.api.training_run import FitResult

_NAME = re.compile(r"--(config|run_dir|seed_everything|checkpoint_minutes|model|(model|data|trainer)\..+)")
_LABELS = {"population": "pooled", "annotator": "personalised", "cluster": "clustered", "axis": "axes"}
# Written out, since the parser's own help has to import Lightning and every model.
USAGE = """\
usage: hetrlhf fit --config F [--config F ...] [--data.path P] [--run_dir DIR] [--resume] [OPTION ...]

Train a model from a config. Later configs and options override earlier ones.

configs:
  conf/quickstart.yaml      simulated annotators; needs no data
  conf/reward/NAME.yaml     pooled, shared, clustered or axes
  conf/policy/NAME.yaml     sft, dpo, pop_dpo, cluster_dpo, ppo or personal
  conf/trainer/fsdp.yaml    shards any of them, as a second --config

common options:
  --data.path P                   a file, a folder, an address or a hub dataset
  --data.columns.annotator NAME   a column that has another name; likewise prompt, chosen and so on
  --data.batch_size N             the mean number of feedback records a step, over all ranks
  --model.backbone.name NAME      a hub name, a folder or an SFT run
  --model.backbone.frozen SHARE   of the layers, from the bottom; 1 trains only a reward's head
  --model.reward.run RUN          for personal; for PPO, with --model.reward.member or --model.reward.alpha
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
        return print(USAGE)
    for at, argument in enumerate(arguments):
        if argument == "--help-all" or re.match(r"--[\w.]+\.help(=|$)", argument):
            return _show_help(["--help"] if argument == "--help-all" else arguments[at:])
    settings = list(_settings([each for each in arguments if each != "--print_config"]))
    from hetrlhf.api.configuration import Configured
    from hetrlhf.api.fit import fit_configured

    configured = Configured(settings)
    if "--print_config" in arguments:
        return print(configured.stored, end="")
    if configured.trainer.strategy.root_device.type == "cpu" and configured.model.backbone_config.frozen < 1:
        keep_freed_memory()
    if (result := fit_configured(configured)).is_main_process:
        _report(result)


def _settings(arguments: list[str]) -> Iterator[Setting]:
    """In the order given. Every option but `--resume` has a value, which may be such as -inf."""
    while arguments:
        if (first := arguments.pop(0)) == "--resume":
            yield Setting("resume", True)
            continue
        name, joined, value = ("--config" if first == "-c" else first).partition("=")
        follows = bool(not joined and name.startswith("--") and arguments and arguments[0][:2] != "--")
        value = arguments.pop(0) if follows else value
        whole = name in ("--data", "--trainer") and (value.startswith("{") or value.endswith(".yaml"))
        if not (_NAME.fullmatch(name) or whole):
            typed = value if name == "--data" else f"{first} {value}" if follows else first
            raise InputError(
                f"fit does not take {typed!r} like this: name the model with --config, the table with "
                "--data.path, and the output with --run_dir (see `hetrlhf fit --help`)"
            )
        if not (joined or follows):
            raise InputError(f"{name} needs a value")
        yield from read_config(value) if name == "--config" else option(name[2:], value)


def _show_help(arguments: list[str]) -> None:
    from hetrlhf.api.parsing import make_parser

    parser = make_parser()
    parser.add_argument("-c", "--config", action="config", help="a YAML file of settings")
    try:
        parser.parse_args(arguments)
    except argparse.ArgumentError as error:
        raise InputError(str(error).partition("\n")[0]) from None


def _report(result: "FitResult") -> None:
    kind = getattr(result.model, "member_kind", None)  # a policy has none
    for split in ("validation", "test"):
        if metrics := result.metrics.get(split):
            rows = f"held-out {split} records"
            if metrics.get("trained_records"):
                rows = f"{split} records, which repeat training rows and are not held out"
            print(f"\nOn {metrics['records']:,} {rows}:")
            if kind:
                pooled = result.metrics.get("head", {}).get("kept") == "pooled"
                baseline = {"pooled": metrics["pooled"]} if "pooled" in metrics else {}
                print(metrics_table(baseline | {"pooled" if pooled else _LABELS[kind]: metrics}))
            else:
                shown = [[name, f"{x:.3f}"] for name, x in metrics.items() if not name.endswith("records")]
                print(table(["metric", "value"], shown))
    run, data = str(result.run_dir), result.data_path
    if not kind:
        command = ["generate", run, data or "PROMPTS.csv", "--out", "responses.jsonl"]
    elif data:
        command = ["score", run, data, "--out", "scores.jsonl"]
    else:
        command = ["compare", "YOUR_FEEDBACK.csv", "--out", "result"]
    print(f"\nSaved to {run}. Next:\n  hetrlhf {shlex.join(command)}")

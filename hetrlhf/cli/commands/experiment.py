"""`hetrlhf experiment PLAN --out DIR`"""

import argparse
from pathlib import Path
from typing import Any

import yaml

from hetrlhf.cli.heap import keep_freed_memory
from hetrlhf.cli.tables import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN", help="such as conf/paper/experiment1.yaml")
    parser.add_argument("--out", required=True, metavar="DIR", help="for the runs and the results")
    parser.add_argument(
        "--set",
        type=_change,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="replace an entry of the plan, such as data=votes.csv or seeds=[0]",
    )
    parser.add_argument(
        "--config", action="append", metavar="F", help="stack on every run, such as conf/trainer/fsdp.yaml"
    )


def run(arguments: argparse.Namespace) -> None:
    import torch

    from hetrlhf.experiments.run import experiment

    if not torch.cuda.is_available():
        keep_freed_memory()
    changes = dict(arguments.set) | ({"configs": arguments.config} if arguments.config else {})
    results = experiment(arguments.plan, arguments.out, changes)
    if results["experiment"] == 1:
        for backbone, variants in results["backbones"].items():
            print(f"\n{backbone}, {results['split']} rows:\n{_accuracy_table(variants)}")
    else:
        print(f"\nEach axis's gain over the reference:\n{_gains_table(results['alphas'])}")
    shown = "figure2.png" if results["experiment"] == 1 else "outputs.html"
    print(f"\nSee {Path(arguments.out, shown)} and {Path(arguments.out, 'results.json')}.")


def _accuracy_table(variants: dict[str, dict[str, Any]]) -> str:
    forms = {"mean": ".1%", "deviation": ".1%", "log_loss": ".3f", "gain": "+.1%", "t": ".2f", "p": ".2g"}
    rows = [
        [
            name,
            *("-" if each[metric] is None else format(each[metric], form) for metric, form in forms.items()),
        ]
        for name, each in variants.items()
    ]
    return table(["variant", "accuracy", "sd of seeds", "log loss", "gain", "t", "p"], rows)


def _gains_table(alphas: dict[str, dict[str, Any]]) -> str:
    rows = [
        [alpha, *(f"{axis['gain']:+.2f}" for axis in each["members"].values()), f"{each['kl']:.2f}"]
        for alpha, each in alphas.items()
    ]
    return table(["alpha", *next(iter(alphas.values()))["members"], "KL"], rows)


def _change(written: str) -> tuple[str, Any]:
    try:
        name, value = written.split("=", 1)
        return name, yaml.safe_load(value)
    except (ValueError, yaml.YAMLError):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {written!r}") from None

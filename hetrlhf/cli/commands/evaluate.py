"""`hetrlhf evaluate RUN DATA --out F [--reward RUN]`"""

import argparse

from hetrlhf.cli import options
from hetrlhf.cli.tables import metrics_table, policy_tables


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_and_data(parser, "comparisons, rankings or ratings; for a policy, any prompts")
    parser.add_argument("--out", metavar="F", help="the JSON file to write")
    parser.add_argument(
        "--split",
        choices=("train", "validation", "test", "all"),
        help="the rows to use (default: the test rows; else validation rows beside train rows; else all)",
    )
    parser.add_argument("--reward", metavar="RUN", help="for a policy: the reward run whose members judge it")
    parser.add_argument(
        "--samples",
        type=int,
        default=4,
        metavar="N",
        help="for a policy: responses to each prompt (default: 4)",
    )
    options.add_template_options(parser, "a policy")
    options.add_sampling(parser)
    options.add_precision(parser, default=None)


def run(arguments: argparse.Namespace) -> None:
    from hetrlhf.api.evaluate import evaluate

    metrics = evaluate(**vars(arguments))
    rows = f"{metrics['split']} rows"
    if metrics["trained_records"]:
        rows = f"the run was trained on {'them' if metrics['split'] == 'train' else 'some'}: not held out"
    if "policies" in metrics:
        print(f"On {metrics['prompts']:,} prompts ({rows}), {arguments.samples} samples each:")
        print(policy_tables(metrics))
        if arguments.reward is None:
            print("Add --reward RUN to see who gains and who loses.")
    else:
        print(f"On {metrics['records']:,} records ({rows}):")
        print(metrics_table({arguments.run: metrics}))

"""`hetrlhf evaluate RUN DATA --out F`"""

import argparse

from hetrlhf.cli import options
from hetrlhf.cli.tables import metrics_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_and_data(parser, "comparisons, rankings or ratings")
    parser.add_argument("--out", metavar="F", help="the JSON file to write")
    parser.add_argument(
        "--split",
        choices=("train", "validation", "test", "all"),
        help="the rows to use (default: the test rows; else validation rows beside train rows; else all)",
    )
    options.add_precision(parser)


def run(arguments: argparse.Namespace) -> None:
    from hetrlhf.api.evaluate import evaluate

    metrics = evaluate(
        arguments.run,
        arguments.data,
        arguments.out,
        split=arguments.split,
        columns=arguments.columns,
        precision=arguments.precision,
    )
    print(f"On {metrics['records']:,} records ({metrics['split']} rows):")
    print(metrics_table({arguments.run: metrics}))

"""`hetrlhf score RUN DATA --out F`"""

import argparse

from hetrlhf.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_and_data(parser, "comparisons, or rows with a prompt and a response")
    parser.add_argument("--out", required=True, metavar="F", help="the JSON Lines file to write")
    parser.add_argument(
        "--alpha",
        type=float,
        metavar="A",
        help="aggregate all members instead: -inf is the worst-off member's reward, 0 the mean, inf the best",
    )
    parser.add_argument(
        "--pessimism",
        type=float,
        metavar="LEVEL",
        help="with --alpha: aggregate the lower limits at this confidence (default: 0.8); 0 takes the means",
    )
    parser.add_argument(
        "--interval",
        type=float,
        nargs="?",
        const=0.95,
        metavar="LEVEL",
        help="add each reward's confidence interval (default level: 0.95)",
    )
    parser.add_argument("--keep", default=(), metavar="NAME,...", help="columns to copy beside the rewards")
    options.add_profiles(parser)
    options.add_attributes(parser)
    options.add_precision(parser)


def run(arguments: argparse.Namespace) -> None:
    from hetrlhf.api.score import score

    rows = score(**vars(arguments))
    print(f"Scored {len(rows):,} rows into {arguments.out}.")

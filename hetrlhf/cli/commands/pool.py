"""`hetrlhf pool DATA --alpha A --out F`"""

import argparse

from hetrlhf.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="rows of prompt, response, annotator and probability")
    parser.add_argument(
        "--alpha",
        type=float,
        required=True,
        metavar="A",
        help="-inf pools by each answer's lowest probability, 0 by geometric mean, 1 by mean, inf by highest",
    )
    parser.add_argument("--out", required=True, metavar="F", help="the JSON Lines file to write")
    options.add_columns(parser)


def run(arguments: argparse.Namespace) -> None:
    from hetrlhf.api.pool import pool

    pooled = pool(arguments.data, arguments.alpha, arguments.out, columns=arguments.columns)
    print(*pooled.notes, f"Pooled {len(pooled.rows):,} prompts into {arguments.out}.", sep="\n")

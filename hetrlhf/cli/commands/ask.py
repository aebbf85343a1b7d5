"""`hetrlhf ask RUN DATA --annotator ID -n N --out F`"""

import argparse

from hetrlhf.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_and_data(parser, "rows with a prompt and a response, or pairs, to choose among")
    parser.add_argument("--annotator", required=True, metavar="ID", help="who will answer; may be new")
    parser.add_argument("-n", type=int, default=10, metavar="N", help="how many pairs (default: 10)")
    parser.add_argument("--out", required=True, metavar="F", help="the JSON Lines file to write")
    options.add_profiles(parser)
    options.add_precision(parser)


def run(arguments: argparse.Namespace) -> None:
    from hetrlhf.api.ask import ask

    rows = ask(**vars(arguments))
    print(
        f"Wrote {len(rows):,} pairs to {arguments.out}. Add a `choice` (a, b or tie) to each, then `adapt`."
    )

"""`hetrlhf adapt RUN DATA --out DIR`"""

import argparse

from hetrlhf.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_and_data(parser, "comparisons, rankings or ratings by the new annotators")
    parser.add_argument("--out", required=True, metavar="DIR", help="the run folder to write")
    options.add_precision(parser)


def run(arguments: argparse.Namespace) -> None:
    from hetrlhf.api.adapt import adapt

    model = adapt(**vars(arguments))
    print(f"Wrote {arguments.out}, a run of {len(model.annotators):,} annotators.")

"""`hetrlhf adapt RUN DATA [--out DIR] [--profile F]`"""

import argparse

from hetrlhf.cli import options
from hetrlhf.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_and_data(parser, "comparisons, rankings or ratings by new or known annotators")
    parser.add_argument("--out", metavar="DIR", help="the run folder to write")
    parser.add_argument("--profile", metavar="F", help="one person's own file, to write or to add to")
    options.add_attributes(parser)
    options.add_precision(parser)


def run(arguments: argparse.Namespace) -> None:
    from hetrlhf.api.adapt import adapt

    if not (arguments.out or arguments.profile):
        raise InputError("give --out for a new run folder, or --profile for one person's own file")
    model = adapt(**vars(arguments))
    if arguments.out:
        print(f"Wrote {arguments.out}, a run of {len(model.annotators):,} annotators.")
    if arguments.profile:
        print(f"Wrote the profile {arguments.profile}.")

"""`hetrlhf forget RUN --annotator ID --out DIR`"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--annotator", required=True, action="append", metavar="ID", help="may be repeated")
    parser.add_argument("--out", required=True, metavar="DIR", help="the run folder to write")


def run(arguments: argparse.Namespace) -> None:
    from hetrlhf.api.forget import forget

    model = forget(**vars(arguments))
    print(
        f"Wrote {arguments.out}, a run of {len(model.annotators):,} annotators. Labels that were in training "
        "still shape the parts that everyone shares, until you fit again without them. "
        f"{arguments.run} is unchanged; delete it yourself."
    )

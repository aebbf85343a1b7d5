"""Options that several commands share."""

import argparse

import orjson


def add_run_and_data(parser: argparse.ArgumentParser, data_help: str) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("data", metavar="DATA", help=data_help)
    add_columns(parser)


def add_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        type=_renames,
        metavar="OURS=THEIRS,...",
        help="the table's names for our columns, such as annotator=worker_id",
    )


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=("fp32", "bf16"),
        default="fp32",
        help="bf16 is faster where the hardware has it, and good to about two digits (default: fp32)",
    )


def _renames(written: str) -> dict[str, str]:
    try:
        if written.startswith("{"):
            return dict(orjson.loads(written))
        return dict(pair.split("=", 1) for pair in written.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected OURS=THEIRS pairs, not {written!r}") from None

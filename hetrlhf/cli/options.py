"""Options that several commands share."""

import argparse

import orjson


def add_run_and_data(parser: argparse.ArgumentParser, data_help: str, run_help: str = "a run folder") -> None:
    parser.add_argument("run", metavar="RUN", help=run_help)
    parser.add_argument("data", metavar="DATA", help=data_help)
    add_columns(parser)


def add_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        type=_renames,
        metavar="OURS=THEIRS,...",
        help="the table's names for our columns, such as annotator=worker_id",
    )


def add_sampling(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max_new_tokens", type=int, metavar="N", help="the longest response (default: 64)")
    parser.add_argument("--seed", type=int, default=0, help="for the sampling (default: 0)")


def add_precision(parser: argparse.ArgumentParser, default: str | None = "fp32") -> None:
    parser.add_argument(
        "--precision",
        choices=("fp32", "bf16"),
        default=default,
        help="bf16 is faster where the hardware has it, and good to about two digits "
        f"(default: {default or 'fp32 for scores, the faster for samples'})",
    )


def _renames(written: str) -> dict[str, str]:
    try:
        if written.startswith("{"):
            return dict(orjson.loads(written))
        return dict(pair.split("=", 1) for pair in written.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected OURS=THEIRS pairs, not {written!r}") from None

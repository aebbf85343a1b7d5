"""`hetrlhf compare DATA --backbone NAME --out DIR`"""

import argparse
import textwrap
from pathlib import Path

from hetrlhf.cli import options
from hetrlhf.cli.heap import keep_freed_memory
from hetrlhf.cli.tables import metrics_table

_LARGE_TABLE = 2**24  # bytes: it may then have enough pairs for the sampler's arrays to outgrow glibc's reuse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", metavar="DATA", help="comparisons, rankings, ratings or a mix, with an annotator column"
    )
    parser.add_argument(
        "--backbone",
        metavar="NAME",
        help="a hub name or folder, which may be a reward model to build on; or none, to read only the "
        "features (default: a sentence encoder that suits the table's script and size). Several, with "
        "commas between them, are read together",
    )
    parser.add_argument(
        "--features",
        metavar="NAME,...",
        help="numbers or vectors in the table: chosen_NAME and rejected_NAME, NAME_a and NAME_b, or NAME",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="for report.html, results.json and best/")
    options.add_attributes(parser)
    parser.add_argument(
        "--pooling",
        choices=("first", "last", "max", "mean"),
        help="over the response (default: the model's own, or mean)",
    )
    parser.add_argument("--seed", type=int, default=0, help="for the folds and the sampler (default: 0)")
    parser.add_argument(
        "--also",
        type=lambda names: names.split(","),
        default=(),
        metavar="HEAD,...",
        help="more heads for the same folds: lore, pal, vpl, or MODULE.CLASS after hetrlhf --import MODULE",
    )
    options.add_columns(parser)
    options.add_template_options(parser, "a causal backbone")
    options.add_precision(parser)


def run(arguments: argparse.Namespace) -> None:
    from hetrlhf.api.compare import compare

    if Path(arguments.data).is_file() and Path(arguments.data).stat().st_size > _LARGE_TABLE:
        keep_freed_memory()
    out, results = Path(arguments.out), compare(**vars(arguments))
    headline, *reasons = results["verdict"]
    print("", headline, *(textwrap.fill(reason, 100) for reason in reasons), "", sep="\n")
    if results["models"]:
        validation = results["validation"]
        print(f"On {validation['comparisons']:,} held-out comparisons ({validation['measures']}):")
        print(metrics_table(results["models"]), end="\n\n")
    print(f"Report: {out / 'report.html'}\nThe {results['best']} model, refitted on all rows: {out / 'best'}")

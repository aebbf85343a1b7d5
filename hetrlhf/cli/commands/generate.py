"""`hetrlhf generate RUN DATA --out F [--annotator ID] [--reward RUN --best_of N --alpha A]`"""

import argparse

from hetrlhf.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_and_data(
        parser, "a table with a prompt column", "a policy run, or any causal language model"
    )
    parser.add_argument("--out", required=True, metavar="F", help="the JSON Lines file to write")
    parser.add_argument("--annotator", metavar="ID", help="serve this annotator (default: each row's own)")
    parser.add_argument("--member", metavar="M", help="serve this cluster or axis")
    parser.add_argument(
        "--reward", metavar="RUN", help="a reward run or checkpoint, which picks the best of several samples"
    )
    parser.add_argument(
        "--best_of", type=int, metavar="N", help="the samples that it picks from (default: 16)"
    )
    parser.add_argument(
        "--alpha",
        type=float,
        metavar="A",
        help="serve all members: -inf for the worst off, 0 for the mean",
    )
    parser.add_argument(
        "--pessimism",
        type=float,
        metavar="LEVEL",
        help="doubt the weights too, at this confidence; 0 does not even mark down unfamiliar texts",
    )
    parser.add_argument("--temperature", type=float, help="0 is greedy (default: the run's own, usually 1)")
    parser.add_argument("--top_k", type=int, metavar="K", help="sample among the K likeliest tokens")
    parser.add_argument("--top_p", type=float, metavar="P", help="sample among the likeliest that make up P")
    options.add_template_options(parser, "the policy")
    options.add_profiles(parser)
    options.add_sampling(parser)
    options.add_precision(parser, default=None)


def run(arguments: argparse.Namespace) -> None:
    from hetrlhf.api.generate import generate

    rows = generate(**vars(arguments))
    print(f"Wrote {len(rows):,} responses to {arguments.out}.")

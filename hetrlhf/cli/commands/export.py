"""`hetrlhf export RUN --out DIR [--member M] [--adapter]`"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a reward or a policy run")
    parser.add_argument("--out", required=True, metavar="DIR", help="the transformers folder to write")
    parser.add_argument(
        "--member",
        metavar="M",
        help="an annotator, a cluster or an axis, if there are several; cluster:1 or annotator:1 says which",
    )
    parser.add_argument("--adapter", action="store_true", help="write a policy as a peft adapter, unmerged")


def run(arguments: argparse.Namespace) -> None:
    from hetrlhf.api.export import export

    out = export(arguments.run, arguments.out, member=arguments.member, adapter=arguments.adapter)
    print(f"Exported to {out}. {out / 'README.md'} shows how to load it and feed it text.")

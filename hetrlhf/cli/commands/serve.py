"""`hetrlhf serve [RUN] [--pool RESPONSES] [--store FILE] [--port N]`"""

import argparse
from importlib.util import find_spec

from hetrlhf.cli import options
from hetrlhf.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", nargs="?", metavar="RUN", help="a reward run; with none, it only collects labels"
    )
    parser.add_argument("--pool", metavar="RESPONSES", help="rows with a prompt and a response, or pairs")
    parser.add_argument("--store", metavar="FILE", help="where answers are kept (default: labels.sqlite)")
    parser.add_argument("--invite", type=_ids, default=(), metavar="ID,...", help="print a link for each")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument(
        "--port", type=int, default=8000, metavar="N", help="0 takes a free one (default: 8000)"
    )
    options.add_columns(parser)
    options.add_precision(parser)


def run(arguments: argparse.Namespace) -> None:
    if not all(map(find_spec, ("cachetools", "fastapi", "uvicorn"))):
        raise InputError('serve needs its extra: in the project\'s folder, run pip install ".[serve]"')
    from hetrlhf.serve.running import serve

    serve(**vars(arguments))


def _ids(written: str) -> list[str]:
    return [name.strip() for name in written.split(",") if name.strip()]

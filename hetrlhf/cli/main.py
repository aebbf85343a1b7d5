"""`hetrlhf COMMAND ...`. Nothing heavy is imported until a command runs."""

import argparse
import importlib
import logging
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from hetrlhf.errors import InputError

COMMANDS = {
    "compare": "find out whether and how annotators disagree",
    "fit": "train a model from a config",
    "score": "give each row its reward",
    "evaluate": "measure a reward on feedback, or who gains from a policy",
    "adapt": "add new annotators to a run",
    "ask": "pick the most informative pairs to label next",
    "pool": "pool opinions and price them",
    "generate": "sample a policy, or pick the best of N under a reward",
    "export": "hand a reward or a policy to transformers",
    "experiment": "run one of the paper's experiments",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        # argparse would take the -inf or -1e-3 of `--alpha -inf` for a flag.
        self._negative_number_matcher = re.compile(r"-(\.?\d|\.?inf)", re.IGNORECASE)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    _show_notes()
    try:
        _dispatch(argv)
    except (InputError, OSError) as error:
        print(f"hetrlhf: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _dispatch(argv: list[str]) -> None:
    if argv == ["--version"]:
        from importlib.metadata import version

        return print("hetrlhf", version("hetrlhf"))
    parser = _Parser(prog="hetrlhf", description="RLHF for when annotators disagree.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=text, description=text) for name, text in COMMANDS.items()
    }
    if not argv or argv[0] not in COMMANDS:
        parser.parse_args(argv or ["--help"])
    command = importlib.import_module(f"hetrlhf.cli.commands.{argv[0]}")
    if argv[0] == "fit":
        # Its options are the modules' signatures, which LightningCLI reads.
        command.run(argv[1:])
    else:
        command.add_arguments(parsers[argv[0]])
        command.run(parser.parse_args(argv))


def _show_notes() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logger = logging.getLogger("hetrlhf")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)

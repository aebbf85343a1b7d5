"""`hetrlhf COMMAND ...`. Nothing heavy is imported until a command runs."""

import argparse
import importlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from hetrlhf.addresses import without_secrets
from hetrlhf.errors import InputError

COMMANDS = {
    "compare": "find out whether and how annotators disagree",
    "fit": "train a model from a config",
    "score": "give each row its reward",
    "evaluate": "measure a reward on feedback, or who gains from a policy",
    "adapt": "learn new people, or more about known ones",
    "forget": "remove a person from a run",
    "ask": "pick the most informative pairs to label next",
    "serve": "collect labels in a browser, and serve each person's reward",
    "pool": "pool opinions and price them",
    "generate": "sample a policy, or pick the best of N under a reward",
    "export": "hand a reward or a policy to transformers",
    "experiment": "run one of the paper's experiments",
}


# Each is about something that this package does on purpose.
_EXPECTED_WARNINGS = (
    r"Found \d+ module\(s\) in eval mode|Total length of .* is zero"
    "|The .*compute.* method of metric|.*LeafSpec"
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    _show_notes()
    try:
        _dispatch(argv)
    except (InputError, OSError) as error:
        print(f"hetrlhf: error: {without_secrets(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _dispatch(argv: list[str]) -> None:
    if argv == ["--version"]:
        from importlib.metadata import version

        return print("hetrlhf", version("hetrlhf"))
    parser = _Parser(prog="hetrlhf", description="RLHF for when annotators disagree.")
    parser.add_argument(
        "--import",
        action="append",
        dest="modules",
        metavar="MODULE",
        help="import a module of your own first, such as one that defines a run's head; may be repeated",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=text, description=text) for name, text in COMMANDS.items()
    }
    at = 0
    while at < len(argv) and argv[at].startswith("--import"):
        at += 1 if "=" in argv[at] else 2
    chosen = parser.parse_args(argv[: at + 1] or ["--help"])
    for name in chosen.modules or ():
        _import_own(name)
    command, rest = importlib.import_module(f"hetrlhf.cli.commands.{chosen.command}"), argv[at + 1 :]
    if chosen.command == "fit":  # its options are the modules' signatures
        return command.run(rest)
    command.add_arguments(parsers[chosen.command])
    command.run(parsers[chosen.command].parse_args(_with_negatives_joined(rest)))


def _import_own(name: str) -> None:
    """The current folder is searched last, so that nothing in it can stand in for a library."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        if not all(part.isidentifier() for part in name.split(".")):
            raise ImportError("name it as Python's import does, and not by its path")
        importlib.import_module(name.removesuffix(".py"))
    except ImportError as error:
        raise InputError(f"--import {name}: {error}") from None


def _with_negatives_joined(arguments: list[str]) -> list[str]:
    """argparse would take the -inf or -1e-3 of `--alpha -inf` for a flag."""
    joined: list[str] = []
    for each in arguments:
        if joined and re.fullmatch(r"--\w+", joined[-1]) and re.match(r"(?i)-(\.?\d|\.?inf)", each):
            joined[-1] += f"={each}"
        else:
            joined.append(each)
    return joined


def _show_notes() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logger = logging.getLogger("hetrlhf")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", _EXPECTED_WARNINGS)
    # Lightning sets its top loggers' levels when it is imported, which is later.
    for part in ("accelerators", "callbacks", "trainer", "utilities"):
        for package in ("pytorch", "fabric"):
            logging.getLogger(f"lightning.{package}.{part}").setLevel(logging.WARNING)

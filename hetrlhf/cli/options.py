"""Options that several commands share."""

import argparse
import re
from pathlib import Path
from typing import Any

import yaml


def add_run_and_data(
    parser: argparse.ArgumentParser, data_help: str, run_help: str = "a run folder, or a reward checkpoint"
) -> None:
    parser.add_argument("run", metavar="RUN", help=run_help)
    parser.add_argument("data", metavar="DATA", help=data_help)
    add_columns(parser)


def add_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        type=_renames,
        metavar="OURS=THEIRS,...",
        help="the table's names for our columns, such as annotator=worker_id; paths into them, such as "
        "annotator=votes[].worker; or a YAML or JSON file that holds such a layout",
    )


def add_profiles(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--profile", action="append", metavar="F", help="a person whom `adapt` saved; may be repeated"
    )


def add_template_options(parser: argparse.ArgumentParser, model: str) -> None:
    parser.add_argument(
        "--template_options",
        type=_template_options,
        metavar="NAME=VALUE,...",
        help=f"variables for the chat template of {model}, such as enable_thinking=false",
    )


def add_sampling(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max_new_tokens", type=int, metavar="N", help="the longest response (default: 64)")
    parser.add_argument("--seed", type=int, default=0, help="for the sampling (default: 0)")


def add_precision(parser: argparse.ArgumentParser, default: str | None = "auto") -> None:
    parser.add_argument(
        "--precision",
        choices=("auto", "fp32", "bf16"),
        default=default,
        help="bf16 is faster where the hardware has it, and good to about two digits; auto takes it on a GPU "
        f"(default: {default or 'auto for scores, the faster for samples'})",
    )


def _renames(written: str) -> dict[str, str]:
    """Every value stays text, as the name of a column is."""
    try:
        if Path(written).suffix in (".yaml", ".yml", ".json") and "=" not in written:
            layout = yaml.load(Path(written).read_bytes(), yaml.BaseLoader)
            found = layout.get("columns", layout)
        else:
            found = yaml.load(written, yaml.BaseLoader) if written.startswith("{") else _pairs(written)
        if all(isinstance(theirs, str) for theirs in found.values()):
            return found
    except (ValueError, AttributeError, yaml.YAMLError):
        pass
    raise argparse.ArgumentTypeError(
        f"expected OURS=THEIRS pairs, or a file of OURS: THEIRS, not {written!r}"
    )


def _template_options(written: str) -> dict[str, Any]:
    try:
        if written.startswith("{"):
            return yaml.safe_load(written)
        return {name: yaml.safe_load(value) for name, value in _pairs(written).items()}
    except (ValueError, yaml.YAMLError):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE pairs, not {written!r}") from None


def _pairs(written: str) -> dict[str, str]:
    """A comma inside a value, as in a quoted prompt, is followed by no name and equals sign."""
    pairs = (pair.split("=", 1) for pair in re.split(r",(?=\s*[\w -]+=)", written))
    return {name.strip(): value for name, value in pairs}


def add_attributes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--attributes",
        metavar="TABLE",
        help="a row for each annotator: newcomers start near people like them",
    )

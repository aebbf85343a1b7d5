"""Config files and settings, as the options of `hetrlhf fit`."""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from hetrlhf.errors import InputError

NEEDS_CONFIG = "fit needs --config, such as --config conf/reward/shared.yaml"


def shipped_config(path: str | Path) -> Path:
    """A `conf/...` path that does not exist stands for the copy inside the package."""
    path = Path(path)
    shipped = Path(__file__).parents[1] / path
    if path.is_file():
        return path
    if path.parts[:1] == ("conf",) and shipped.is_file():
        return shipped
    raise InputError(f"{path}: no such config file; `hetrlhf fit --help` lists the shipped ones")


def with_shipped_configs(arguments: list[str]) -> tuple[list[str], list[Path]]:
    """The arguments with each config's path resolved, and those paths."""
    resolved, configs = [], []
    for previous, argument in pairwise(["", *arguments]):
        flag = "--config=" if argument.startswith("--config=") else ""
        if flag or previous in ("--config", "-c"):
            configs.append(shipped_config(argument.removeprefix(flag)))
            argument = flag + str(configs[-1])
        resolved.append(argument)
    return resolved, configs


def fit_arguments(configs: Sequence[str | Path], settings: Mapping[str, Any]) -> list[str]:
    # Floats go as Python writes them, since JSON has no infinity.
    return [f"--config={path}" for path in configs] + [
        f"--{name}={value if isinstance(value, str | Path | float) else json.dumps(value)}"
        for name, value in settings.items()
    ]


def flattened(value: Any, name: str = "") -> dict[str, Any]:
    """Nested settings by the dotted names that their options have."""
    if not isinstance(value, dict):
        return {name.removeprefix(".").replace(".init_args", ""): value}
    return {
        key: leaf for part, inner in value.items() for key, leaf in flattened(inner, f"{name}.{part}").items()
    }

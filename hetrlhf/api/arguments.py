"""Config files and settings, as the options of `hetrlhf fit`."""

import json
import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from hetrlhf.errors import InputError

NEEDS_CONFIG = "fit needs --config, such as --config conf/reward/shared.yaml"


def shipped_config(path: str | Path) -> Path:
    """A `conf/...` path that does not exist stands for the copy in the package, or in its checkout."""
    path = Path(path)
    if path.is_file():
        return path
    for root in Path(__file__).parents[1:3] if path.parts[:1] == ("conf",) else ():
        if (root / path).is_file():
            return root / path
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


def apart_from_table(settings: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """The settings, and their `data.path` if that is a table in memory, which no option can spell."""
    plain: dict[str, Any] = {}
    for name, value in settings.items():
        nested = name == "data" and isinstance(value, Mapping)
        plain |= {f"data.{key}": inner for key, inner in value.items()} if nested else {name: value}
    if isinstance(table := plain.get("data.path"), str | os.PathLike | None):
        return plain, None
    return plain | {"data.path": "(a table in memory)"}, table


def fit_arguments(configs: Sequence[str | Path], settings: Mapping[str, Any]) -> list[str]:
    options = [f"--{name}={_spelled(name, value)}" for name, value in settings.items()]
    return [f"--config={path}" for path in configs] + options


def _spelled(name: str, value: Any) -> str:
    def plain(inner: Any) -> Any:
        if isinstance(inner, os.PathLike):
            return os.fspath(inner)
        if hasattr(inner, "tolist"):  # NumPy's numbers
            return inner.tolist()
        raise InputError(f"{name}: a setting is text, a number, a list or a dictionary, not {type(inner)}")

    # Floats go as Python writes them, since JSON has no infinity.
    return str(value) if isinstance(value, str | Path | float) else json.dumps(value, default=plain)


def flattened(value: Any, name: str = "") -> dict[str, Any]:
    """Nested settings by the dotted names that their options have."""
    if not isinstance(value, dict):
        return {name.removeprefix(".").replace(".init_args", ""): value}
    return {
        key: leaf for part, inner in value.items() for key, leaf in flattened(inner, f"{name}.{part}").items()
    }

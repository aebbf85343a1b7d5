"""Configs and options as one list of settings, and the tree of plain data that they come to."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from hetrlhf.errors import InputError

# A dictionary given for one of these is one value, and is not merged with what came before.
_WHOLE = ("+", "data.path", "data.columns")


class Setting(NamedTuple):
    """One value by its dotted name, and the config that gave it, if it is not an option."""

    name: str
    value: Any
    config: Path | None = None


def shipped_config(path: str | Path) -> Path:
    """A `conf/...` path that does not exist stands for the copy in the package, or in its checkout."""
    shipped = Path(__file__).parents[1:3] if Path(path).parts[:1] == ("conf",) else ()
    for root in (Path(), *shipped):
        if (root / path).is_file():
            return root / path
    raise InputError(f"{path}: no such config file; `hetrlhf fit --help` lists the shipped ones")


def read_config(path: str | Path, section: str = "") -> list[Setting]:
    """A YAML file's settings: all of a run's, or those of one `section`, such as trainer."""
    path = shipped_config(path)
    try:
        written = dict(yaml.safe_load(path.read_bytes()) or {})
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"{path}: not a YAML file of settings: {one_line(error)}") from None
    return [Setting(*each, path) for each in flattened(written, section, _WHOLE).items()]


def option(name: str, value: Any) -> list[Setting]:
    """A dictionary stands for the settings in it. So does its YAML, and the name of a file of that."""
    if isinstance(value, str) and name in ("model", "data", "trainer") and Path(value).suffix == ".yaml":
        return read_config(value, name)
    if isinstance(value, str) and value.startswith(("{", "[{")) and (":" in value or value == "{}"):
        with suppress(yaml.YAMLError):
            value = yaml.safe_load(value)
    return [Setting(*each) for each in flattened(value, name, _WHOLE).items()]


def flattened(value: Any, name: str = "", whole: tuple[str, ...] = ()) -> dict[str, Any]:
    """Nested settings by the dotted names that their options have, each class before its arguments."""
    name = name.removeprefix(".").replace(".init_args", "")
    if not isinstance(value, Mapping) or (name and not value) or name.endswith(whole):
        return {name: value}
    parts = sorted(value, key=lambda part: part != "class_path")
    return {k: leaf for part in parts for k, leaf in flattened(value[part], f"{name}.{part}", whole).items()}


def merged(settings: Iterable[Setting]) -> dict[str, Any]:
    """Later settings override earlier ones. The result is laid out as jsonargparse reads it."""
    tree: Any = {}
    for name, value, _ in settings:
        tree = _with(tree, name.split("."), value)
    return _with_init_args(tree)


def as_list(value: Any) -> list[Any]:
    """For settings that take one thing, several or none."""
    return value if isinstance(value, list) else [] if value is None else [value]


def one_line(error: BaseException) -> str:
    return f"{' '.join(str(error).split()):.180}"


def _with(node: Any, path: list[str], value: Any) -> Any:
    """`node`, with `value` at `path` inside it. A class's arguments lie beside its `class_path`."""
    if not path:
        adds_nothing = (isinstance(value, dict) and not value) or _is_class_of(node, value)
        return node if isinstance(node, dict) and adds_nothing else value
    if isinstance(node, list) and node:  # as in --trainer.callbacks.patience, which is the last one's
        return [*node[:-1], _with(node[-1], path, value)]
    key, node = path[0], {"class_path": node} if isinstance(node, str) else node
    if not isinstance(node, dict | bool | None) and key != "class_path":
        raise ValueError("it lies inside a setting that was given whole")
    if not isinstance(node, dict) or (key == "class_path" and key in node and not _is_class_of(node, value)):
        node = {}
    if key.endswith("+"):
        return node | {key[:-1]: as_list(node.get(key[:-1])) + as_list(value)}
    return node | {key: _with(node.get(key), path[1:], value)}


def _is_class_of(node: Any, name: Any) -> bool:
    """Whether `name` is that of the node's class, in full or for short."""
    own = node.get("class_path") if isinstance(node, dict) else None
    return isinstance(name, str) and isinstance(own, str) and f".{own}".endswith(f".{name}")


def _with_init_args(node: Any) -> Any:
    if isinstance(node, list):
        return [_with_init_args(each) for each in node]
    if not isinstance(node, dict):
        return node
    spec = {key: node[key] for key in ("class_path", "init_args", "dict_kwargs") if key in node}
    inner = {key: _with_init_args(each) for key, each in node.items() if key not in spec}
    return spec | {"init_args": (spec.get("init_args") or {}) | inner} if spec else inner

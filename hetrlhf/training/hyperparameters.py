"""A module's settings as plain data, so that reading a checkpoint builds nothing that it names."""

import inspect
import os
from dataclasses import is_dataclass
from typing import Any

from hetrlhf.errors import InputError
from hetrlhf.models.storable import Storable, described, rebuilt

_NOT_STORED = "(code, which a checkpoint does not store)"


def configured[Config](cls: type[Config], given: Config | dict[str, Any] | None) -> Config:
    """A module's argument, which may be the dataclass, its fields, or None for the defaults."""
    return cls(**given or {}) if isinstance(given, dict | None) else given


def require_at_least(config: object, section: str, **least: float) -> None:
    """Refuse a setting that is under its limit, or NaN. `section` is what comes before its option's name."""
    for name, limit in least.items():
        if (value := getattr(config, name)) is not None and not value >= limit:
            raise InputError(f"{section}.{name} must be at least {limit:g}, not {value}")


def as_data(value: Any) -> Any:
    if is_dataclass(value) or isinstance(value, dict):
        return {
            name: as_data(own) for name, own in (value if isinstance(value, dict) else vars(value)).items()
        }
    if isinstance(value, list | tuple):
        return list(map(as_data, value))
    if isinstance(value, Storable | os.PathLike):
        return described(value) if isinstance(value, Storable) else os.fspath(value)
    return value if type(value) in (str, int, float, bool, type(None)) else _NOT_STORED


def arguments_of(cls: type, stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """What to build `cls` from: the `stored` settings that it takes, under those `given`."""
    parameters = inspect.signature(cls).parameters
    any_name = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    stored = {
        name: own for name, own in stored.items() if (any_name or name in parameters) and name not in given
    }
    for name, value in stored.items():
        if _NOT_STORED in repr(value):
            raise InputError(f"a checkpoint stores no code, so pass `{name}` to load_from_checkpoint again")
    if stored.get("backbone"):  # a checkpoint may be a stranger's
        stored["backbone"] = stored["backbone"] | {"trust_remote_code": False}
    return {name: rebuilt(value) for name, value in stored.items()} | given

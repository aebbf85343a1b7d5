"""Types and checks for the modules' settings."""

from typing import Literal

from hetrlhf.errors import InputError

Alpha = float | Literal["inf", "+inf", "-inf"]
"""YAML takes inf for a word, and only .inf for a number."""


def require_at_least(config: object, section: str, **least: float) -> None:
    for name, limit in least.items():
        if not (value := getattr(config, name)) >= limit:
            raise InputError(f"model.{section}.{name} must be at least {limit:g}, not {value}")

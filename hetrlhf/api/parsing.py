"""Checking settings against the classes' signatures, by jsonargparse, and writing them down again."""

import dataclasses
import os
import pydoc
import re
from argparse import ArgumentError
from datetime import date, timedelta
from enum import Enum
from functools import partial
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from lightning import Trainer

from hetrlhf.addresses import is_address, public_name, without_secrets
from hetrlhf.api.arguments import Setting, merged, one_line
from hetrlhf.data import FeedbackDataModule
from hetrlhf.errors import InputError
from hetrlhf.modules import FeedbackModule

_TRAINER_DEFAULTS = {"num_sanity_val_steps": 0, "log_every_n_steps": 1, "enable_model_summary": False}
_MODEL = "model.class_path"
_SECRET = re.compile(
    r"(?i)(\w*(api_?key|password|secret(_key)?)|((access|api|auth|hf)_)?token)"
)  # a logger's


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="hetrlhf fit", parser_mode="omegaconf+", exit_on_error=False)
    parser.add_argument("--seed_everything", type=bool | int, default=0, help="false leaves a run unseeded")
    parser.add_class_arguments(Trainer, "trainer", fail_untyped=False, instantiate=False)
    parser.set_defaults({f"trainer.{name}": value for name, value in _TRAINER_DEFAULTS.items()})
    parser.add_subclass_arguments(FeedbackModule, "model", fail_untyped=False)
    parser.add_class_arguments(FeedbackDataModule, "data", fail_untyped=False)
    parser.add_argument("--run_dir", type=str | None, help="the run folder (default: under lightning_logs/)")
    parser.add_argument("--resume", action="store_true", help="go on from the folder's last checkpoint")
    parser.add_argument("--checkpoint_minutes", type=float, default=10.0, help="0 saves after every step")
    return parser


def parse(parser: ArgumentParser, given: list[Setting]) -> Namespace:
    """If the settings are refused, they are taken back from the last until the one at fault is gone."""
    settings = _of_last_model([each._replace(value=_plain(each.value)) for each in given])
    failure: BaseException | None = None
    while settings:
        try:
            config = parser.parse_object(merged(settings))
            break
        except (ArgumentError, ValueError) as error:
            failure, (name, _, place) = error, settings.pop()
    if failure is None:
        return config
    while failure.__cause__:  # each level of a nested setting wraps the one inside it
        failure = failure.__cause__
    unknown = f"unknown setting '{name}' (see `hetrlhf fit --help-all`)"
    problem = unknown if isinstance(failure, KeyError) else f"{name}: {one_line(failure)}"
    raise InputError(f"{place or 'options'}: {problem}")


def recorded(value: Any) -> Any:
    """A parsed setting as plain data that is safe to share. An object goes by its name."""
    if isinstance(value := _plain(value), Namespace):
        value = value.as_dict()
    if isinstance(value, dict):
        return {name: None if _SECRET.fullmatch(str(name)) else recorded(own) for name, own in value.items()}
    if isinstance(value, list | tuple | set):
        return [recorded(each) for each in value]
    if isinstance(value, timedelta | Enum):
        return value.name if isinstance(value, Enum) else str(value)
    if isinstance(value, str):
        return public_name(value) if is_address(value) else without_secrets(value)
    if isinstance(value, int | float | None):
        return value
    if isinstance(value, partial) and isinstance(value.func, type) and not value.args:
        return {"class_path": _name(value.func), "init_args": recorded(value.keywords)}
    if isinstance(value, partial):
        return f"({_name(value.func)} with {recorded([*value.args, value.keywords])})"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        return {"class_path": _name(type(value)), "init_args": recorded(fields)}
    return _name(value)


def _name(value: Any) -> str:
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    return f"(an instance of {_name(type(value))})"


def _plain(value: Any) -> Any:
    """Paths, NumPy's numbers and classes that can be imported, as a config would have them."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, type):
        return _name(value) if pydoc.locate(_name(value)) is value else value
    if isinstance(value, date):  # YAML makes one of a revision such as 2025-01-31
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if type(value).__module__ == "numpy" else value


def _of_last_model(given: list[Setting]) -> list[Setting]:
    """A module that replaces another keeps those of its settings that it takes. Its class goes first."""
    given = [s._replace(name=_MODEL) if s.name == "model" and isinstance(s.value, str) else s for s in given]
    if not (places := [at for at, each in enumerate(given) if each.name == _MODEL]):
        raise InputError("fit needs --config, such as --config conf/reward/shared.yaml")
    earlier, (last, *later) = given[: places[-1]], given[places[-1] :]
    if len(places) > 1 and (module := _module_named(str(last.value), FeedbackModule)):
        takes = ArgumentParser().add_class_arguments(module, "model", fail_untyped=False)
        kept = tuple(f"{'.'.join(name.split('.')[:2])}." for name in takes)
        earlier = [s for s in earlier if not s.name.startswith("model.") or f"{s.name}.".startswith(kept)]
    return [last, *(each for each in earlier if each.name != _MODEL), *later]


def _module_named(name: str, base: type) -> Any:
    if "." in name:
        return pydoc.locate(name)
    below: list[type] = base.__subclasses__()
    return (
        base if base.__name__ == name else next(filter(None, map(partial(_module_named, name), below)), None)
    )

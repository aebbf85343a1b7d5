"""Heads and likelihoods as data. A stored name picks among the classes already imported, and imports none."""

import copy
import inspect
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from hetrlhf.errors import InputError

_KINDS: dict[str, type["Storable"]] = {}


class NotImported(InputError):
    """A stored model is sound, but needs a class of the user's."""


class Storable(nn.Module):
    """Stored as its `kind`, its constructor's arguments and its `state_dict`."""

    kind: ClassVar[str]
    _arguments: tuple[tuple, dict[str, Any]]

    def __init_subclass__(cls) -> None:
        cls.kind = vars(cls).get("kind", f"{cls.__module__}.{cls.__qualname__}")
        _KINDS[cls.kind] = cls

    def __new__(cls, *args: Any, **named: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["_arguments"] = (args, named)
        return self

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments by name, defaults included. Each must be a JSON value or storable."""
        signature = inspect.signature(self.__init__)  # type: ignore[misc]
        bound = signature.bind(*self._arguments[0], **self._arguments[1])
        bound.apply_defaults()
        return dict(zip(signature.parameters, bound.args, strict=False)) | bound.kwargs

    def replaced(self, **attributes: Any) -> Self:
        """A copy that shares everything but these attributes."""
        copied = copy.copy(self)
        vars(copied).update({name: own.copy() for name, own in vars(self).items() if isinstance(own, dict)})
        for name, value in attributes.items():
            setattr(copied, name, value)
        return copied

    def take_tensors(self, tensors: dict[str, Tensor]) -> Self:
        """Load a `state_dict` at its own sizes, which fitting may have chosen. Empty ones may be left out."""
        own = self.state_dict(keep_vars=True)
        if wrong := {name for name in own.keys() ^ tensors.keys() if name in tensors or own[name].numel()}:
            raise ValueError(f"the stored tensors are not those of a new {self.kind}: see {min(wrong)}")
        for name, tensor in tensors.items():
            own[name].data = tensor.detach().to("cpu", copy=True)
        return self


def described(value: Any) -> Any:
    """A `Storable` as JSON values, less its tensors; anything else as it is."""
    if not isinstance(value, Storable):
        return value
    settings = {name: described(own) for name, own in value.settings().items()}
    parts = {name: part for name, part in value.named_children() if isinstance(part, Storable)}
    parts = {name: described(part) for name, part in parts.items() if name not in settings}
    return {"kind": value.kind, "settings": settings, "parts": parts}


def rebuilt(value: Any) -> Any:
    """The inverse of `described`, with untrained tensors."""
    if not (isinstance(value, dict) and {"kind", "settings"} <= value.keys()):
        return value
    with torch.random.fork_rng(devices=[]):
        made = class_of(value["kind"])(**{name: rebuilt(own) for name, own in value["settings"].items()})
    for name, part in value.get("parts", {}).items():
        made.add_module(name, rebuilt(part))
    return made


def class_of(kind: str) -> Any:
    module, _, name = kind.rpartition(".")
    # A script's classes are in __main__ when it runs, and under its own name when it is imported.
    alike = [
        cls for cls in _KINDS.values() if cls.__name__ == name and "__main__" in (module, cls.__module__)
    ]
    if kind in _KINDS or len(alike) == 1:
        return _KINDS.get(kind) or alike[0]
    raise NotImported(
        f"this model needs the class {kind}, which is not imported. Import it first or, on the command line, "
        f"begin with `hetrlhf --import {'ITS_MODULE' if module in ('', '__main__') else module}`"
    )

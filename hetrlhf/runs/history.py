"""Labels given after training, as JSON values and tensors: in a run folder, and in a person's profile."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from hetrlhf.errors import InputError
from hetrlhf.files import atomic
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward.history import History, Labels

PROFILE_VERSION = 1
_ARRAYS = ("items", "values", "prompt")


def packed_history(history: History) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tables, tensors = [], {"keys": torch.from_numpy(history.keys)}
    for at, table in enumerate(history.tables):
        names, annotator = np.unique(table.annotator, return_inverse=True)
        about = {"kind": table.kind, "unordered": table.unordered, "axes": table.axes}
        tables.append(about | {"annotators": names.tolist()})
        arrays = {name: getattr(table, name) for name in _ARRAYS} | {"annotator": annotator}
        tensors |= {f"{at}.{name}": torch.tensor(own) for name, own in arrays.items()}
        tensors |= {
            f"{at}.texts.{name}": own for name, own in vars(table.texts).items() if torch.is_tensor(own)
        }
    for at, (mean, covariance) in enumerate(history.starts.values()):
        tensors |= {f"start.{at}.mean": mean, f"start.{at}.covariance": covariance}
    return {"tables": tables, "starts": list(history.starts), "homes": history.homes}, tensors


def unpacked_history(about: dict[str, Any], tensors: dict[str, Tensor]) -> History:
    tables = []
    for at, table in enumerate(about["tables"]):
        annotator = np.array(table["annotators"])[tensors[f"{at}.annotator"].numpy()]
        items, values, prompt = (tensors[f"{at}.{name}"].numpy() for name in _ARRAYS)
        texts: Any = {
            name.split(".")[2]: own for name, own in tensors.items() if name.startswith(f"{at}.texts.")
        }
        described = table["kind"], table["unordered"], table["axes"]
        tables.append(Labels(*described, annotator, items, values, prompt, Representation(**texts)))
    starts = {
        name: (tensors[f"start.{at}.mean"], tensors[f"start.{at}.covariance"])
        for at, name in enumerate(about["starts"])
    }
    return History(tuple(tables), tensors["keys"].numpy(), starts, about["homes"])


@dataclass(frozen=True)
class Profile:
    """One person's labels since training, as one run sees them. Their weights follow in milliseconds."""

    annotator: str
    run: str
    """The `identity` of the run that it was made for."""
    tables: tuple[Labels, ...]
    source: str = "the profile"

    def to_bytes(self) -> bytes:
        about, tensors = packed_history(History(self.tables))
        about |= {"version": PROFILE_VERSION, "annotator": self.annotator, "run": self.run}
        own = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        return save(own, {"hetrlhf_profile": orjson.dumps(about).decode()})

    def save(self, path: str | Path) -> None:
        """It replaces only an earlier profile of the same person."""
        if Path(path).exists() and (other := self.load(path).annotator) != self.annotator:
            raise InputError(f"{path} is the profile of {other!r}, and not of {self.annotator!r}")
        with atomic(path) as scratch:
            scratch.write_bytes(self.to_bytes())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                about = orjson.loads(file.metadata()["hetrlhf_profile"])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if about["version"] <= PROFILE_VERSION:
                return cls(
                    about["annotator"], about["run"], unpacked_history(about, tensors).tables, str(path)
                )
        except FileNotFoundError:
            raise InputError(f"{path}: no such file") from None
        except (SafetensorError, OSError, LookupError, TypeError, ValueError):
            raise InputError(f"{path}: not a profile, or a damaged one") from None
        raise InputError(f"{path}: its format is version {about['version']}; upgrade hetrlhf")

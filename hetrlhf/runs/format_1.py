"""Migrating a reward run of format 1, so that it scores as it did."""

from typing import Any

import torch
from torch import Tensor


def migrated(
    manifest: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The manifest and the head's tensors, in the present format."""
    backbone = manifest["backbone"] | {"prefix": "", "as_format_1": True}
    head, tensors = _head(manifest["head"], tensors, "head.")
    return manifest | {"backbone": backbone, "head": head}, tensors


def _head(
    head: dict[str, Any], tensors: dict[str, Tensor], at: str
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    settings, tensors = dict(head["settings"]), dict(tensors)
    if head["kind"] == "clustered":
        settings["source"], tensors = _head(settings["source"], tensors, f"{at}source.")
    elif head["kind"] == "bayesian":  # it knows its texts letter for letter, and kept no posterior draws
        settings |= {"responses": None, "draws": 0}
        keys, (features, columns) = tensors.pop(f"{at}keys"), tensors[f"{at}slopes"].shape
        added = {
            "known.keys": keys,
            "known.response_keys": keys[:0],
            "known.response_texts": keys[:0],
            "slope_errors": torch.zeros(0, features, columns),
            "population_errors": torch.zeros(0, columns),
            "unexplained": torch.zeros(()),
        }
        tensors |= {at + name: tensor for name, tensor in added.items()}
    return head | {"settings": settings}, tensors

"""Migrating a reward run of format 1, so that it scores as it did."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from hetrlhf.models.head import with_population

Tensors = dict[str, Tensor]


def migrated(manifest: dict[str, Any], tensors: Tensors, folder: Path) -> tuple[dict[str, Any], Tensors]:
    """The manifest and the head's tensors, in the present format."""
    backbone = manifest["backbone"] | {"prefix": "", "as_format_1": True}
    if (file := folder / "curvature.safetensors").exists():
        laplace = load_file(file)
        # A centre that had not settled came with a slack, in standard errors, to add to each radius.
        scale = (1 + laplace.pop("slack") / 2) ** -2
        laplace |= {"values": laplace["values"] * scale[:, None], "ridge": laplace["ridge"] * scale}
        tensors |= {f"laplace.{name}": tensor for name, tensor in laplace.items()}
    if not tensors["mean_basis"].any():  # it was never summarised
        del tensors["mean_basis"]
    return manifest | {"backbone": backbone, "head": _head(manifest["head"], tensors, "head.")}, tensors


def _head(head: dict[str, Any], tensors: Tensors, at: str) -> dict[str, Any]:
    settings = head["settings"]
    if head["kind"] == "clustered":
        settings = {"source": _head(settings["source"], tensors, f"{at}source.")}
        tensors[f"{at}table"] = with_population(tensors.pop(f"{at}own"), tensors[f"{at}shares"])
    elif head["kind"] == "bayesian":  # it knows its texts letter for letter, and kept no posterior draws
        settings = {"width": settings["features"]["width"], "members": settings["members"], "verbatim": True}
        tensors[f"{at}known.keys"] = tensors.pop(f"{at}keys")
    return head | {"settings": settings}

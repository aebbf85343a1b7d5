"""Checkpoints on disk: replaced whole or not at all, and readable by any number of ranks.

A checkpoint is Lightning's dictionary in one file. In a sharded one, the place of each split tensor holds
its index into the lists in `NAME.shards/ID/RANK.pt`, which have each rank's rows of it.

torch.distributed.checkpoint is not used: it unpickles its metadata freely, so resuming would run a folder's
code, and it neither checks its files' contents nor replaces a checkpoint at once.
"""

import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.distributed.tensor import DTensor

from hetrlhf.errors import InputError
from hetrlhf.files import atomic, remove_abandoned
from hetrlhf.runtime.sharding import local
from hetrlhf.training.ranks import from_all_ranks

Pieces = list[Tensor]
"""A stored tensor's runs of rows, in order, still in their files."""

_WEIGHTS = ("state_dict", "optimizer_states")


class CheckpointFiles(TorchCheckpointIO):
    """Lightning's own writer holds the checkpoint in memory twice, and moves it in from another disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        remove_abandoned(Path(path).parent)
        _write(checkpoint, Path(path))
        _remove_shards(Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        if "://" in str(path):
            return super().load_checkpoint(path, weights_only=weights_only)
        return read(Path(path), weights_only)

    def remove_checkpoint(self, path: Any) -> None:
        super().remove_checkpoint(path)
        _remove_shards(Path(path))


def write_sharded(checkpoint: dict[str, Any], path: Path, trainer: Trainer) -> None:
    """Every rank writes its rows into a new folder. Replacing the file is what makes that folder count."""
    folder = _shards_of(path) / trainer.strategy.broadcast(uuid.uuid4().hex[:8])
    checkpoint = _with_own_dicts(checkpoint)
    rows: list[Tensor] = []
    for holder, key in _tensor_places(checkpoint):
        if isinstance(holder[key], DTensor):
            rows.append(local(holder[key]))
            holder[key] = len(rows) - 1
    checkpoint["shards"] = {"folder": str(folder.relative_to(path.parent)), "ranks": trainer.world_size}
    for value, target in ((rows, folder / f"{trainer.global_rank}.pt"), (checkpoint, path)):
        failures = []
        try:
            if target != path or trainer.is_global_zero:
                _write(value, target)
        except InputError as error:
            failures.append(str(error))
        if failures := from_all_ranks(trainer, failures):
            shutil.rmtree(folder, ignore_errors=True)
            raise InputError(failures[0])
    if trainer.is_global_zero:
        _remove_shards(path, kept=folder)


def began_in_format_1(path: Path) -> bool:
    """Whether this checkpoint's run has to go on splitting rows and reading text as format 1 did."""
    stored = _read(path)
    return isinstance(stored, dict) and stored.get("began_in_format", stored.get("format_version")) == 1


def read(path: Path, weights_only: bool | None, in_pieces: bool = False) -> dict[str, Any]:
    """Weights and optimiser state come as whole tensors, or as `Pieces`."""
    stored = _read(path, weights_only is not False)
    if not isinstance(stored, dict) or "state_dict" not in stored:
        raise InputError(f"cannot resume: {path} is not a training checkpoint")
    shards = stored.pop("shards", {"ranks": 0})
    ranks = [
        _read(path.parent / shards["folder"] / f"{rank}.pt", rank=rank) for rank in range(shards["ranks"])
    ]
    for holder, key in _tensor_places(stored):
        pieces = [rows[holder[key]] for rows in ranks] if isinstance(holder[key], int) else [holder[key]]
        holder[key] = pieces if in_pieces else _joined(pieces)
    # Nothing may go on pointing into a file that the next checkpoint replaces.
    return {
        name: value if name in _WEIGHTS else apply_to_collection(value, Tensor, Tensor.clone)
        for name, value in stored.items()
    }


def laid_out_like(weight: Tensor, pieces: Pieces) -> Tensor:
    """A stored tensor, split as `weight` is if it has that shape. Only this rank's rows are read."""
    if not isinstance(weight, DTensor) or not pieces[0].ndim:
        return _joined(pieces)
    mesh = weight.device_mesh
    start = -(-len(weight) // mesh.size()) * mesh.get_local_rank()
    stop, own = start + len(local(weight)), []
    for piece in pieces:
        own.append(piece[max(start, 0) : max(stop, 0)])
        start, stop = start - len(piece), stop - len(piece)
    rows = torch.cat(own).to(weight.device)
    return DTensor.from_local(rows, mesh, weight.placements, shape=weight.shape, stride=weight.stride())


def _joined(pieces: Pieces) -> Tensor:
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0].clone()


def _tensor_places(checkpoint: dict[str, Any]) -> Iterator[tuple[dict, Any]]:
    states = [own for saved in checkpoint.get("optimizer_states", ()) for own in saved["state"].values()]
    return ((holder, key) for holder in (checkpoint["state_dict"], *states) for key in holder)


def _with_own_dicts(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """An optimiser hands out the very dictionaries that it works with."""
    copied = [name for name in _WEIGHTS if name in checkpoint]
    return checkpoint | {name: apply_to_collection(checkpoint[name], Tensor, lambda t: t) for name in copied}


def _write(value: Any, path: Path) -> None:
    try:
        with atomic(path) as scratch, scratch.open("wb") as file:
            torch.save(value, file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error, RuntimeError) and error.__context__ else error
        raise InputError(
            f"cannot write {path}: {cause}. The last checkpoint stays; make room, and go on with --resume"
        ) from None


def _read(path: Path, weights_only: bool = True, rank: int = 0) -> Any:
    """One of the present ranks checks the file's checksums, which torch does not."""
    group = torch.distributed
    checks = not group.is_initialized() or rank % group.get_world_size() == group.get_rank()
    try:
        with zipfile.ZipFile(path) as archive:
            if checks and archive.testzip():
                raise ValueError("a checksum is wrong")
        return torch.load(path, "cpu", weights_only=weights_only, mmap=True)
    except Exception as error:  # zipfile, the unpickler and torch each raise their own kinds
        cause = "it holds more than tensors" if "weights_only" in str(error) else f"{error!s:.200}"
        raise InputError(f"cannot resume: {path} is damaged: {cause}") from None


def _shards_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.shards")


def _remove_shards(path: Path, kept: Path | None = None) -> None:
    for folder in set(_shards_of(path).glob("*")) - {kept} if kept else [_shards_of(path)]:
        shutil.rmtree(folder, ignore_errors=True)

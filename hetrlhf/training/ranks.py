"""Small things that every rank needs from every other."""

from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import Strategy
from torch import Tensor


def from_all_ranks[Value](trainer: Trainer, own: list[Value]) -> list[Value]:
    """Every rank's list, joined in the order of the ranks. Tensors in them must be on the CPU."""
    if trainer.world_size == 1:
        return own
    trainer.strategy.barrier()  # sharded ranks may still need this one for their passes
    lists: list[Any] = [None] * trainer.world_size
    torch.distributed.all_gather_object(lists, own)
    return [value for each in lists for value in each]


def over_ranks(tensor: Tensor, operation: str, strategy: Strategy) -> Tensor:
    """A CPU tensor's sum or max over the ranks. It goes by way of the device, where NCCL needs it."""
    return strategy.reduce(tensor.to(strategy.root_device, copy=True), reduce_op=operation).cpu()

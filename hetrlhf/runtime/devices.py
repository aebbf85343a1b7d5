"""Which device does the work, and how much room it has there."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import nn

_WORKING: ContextVar[torch.device | None] = ContextVar("working", default=None)


def chosen_device(name: str | None = None) -> torch.device:
    """By default this rank's GPU, if there is one."""
    if name or not torch.cuda.is_available():
        return torch.device(name or "cpu")
    rank = os.environ.get("LOCAL_RANK")
    return torch.device("cuda", int(rank) % torch.cuda.device_count()) if rank else torch.device("cuda")


def free_bytes(device: torch.device) -> int:
    """On a GPU, counting what torch holds and does not use."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Inside this block, models load onto `device`, and start-up checks and wide solves run there."""
    token = _WORKING.set(device)
    try:
        yield
    finally:
        _WORKING.reset(token)


def working_device() -> torch.device:
    return _WORKING.get() or torch.device("cpu")


def loading_gpu(build: Callable[[], nn.Module]) -> torch.device | None:
    """The GPU of `working_on`, if the model that `build` makes fits there twice in float32.

    A policy copies itself as its reference. A larger model is rounded on the CPU, and moves afterwards.
    """
    if (device := working_device()).type != "cuda":
        return None
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in build().parameters())
    return device if 2 * 4 * weights <= free_bytes(device) else None


@contextmanager
def exact_float32() -> Iterator[None]:
    """Many programs switch TF32 on, whose rounding would fail the start-up checks."""
    products, convolutions = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before = products.fp32_precision, convolutions.fp32_precision
    products.fp32_precision = convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        products.fp32_precision, convolutions.fp32_precision = before

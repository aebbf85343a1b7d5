"""Putting back what a training run changes of its process."""

import logging
import os
import random
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

# Set by `seed_everything`, and by a deterministic Trainer.
_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "CUBLAS_WORKSPACE_CONFIG")


@contextmanager
def process_restored() -> Iterator[None]:
    """Afterwards, the seeds, signal handlers, warnings, logging and torch's switches are as they were."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        stack.enter_context(torch.random.fork_rng(range(gpus)))
        stack.callback(logging.getLogger("hetrlhf").setLevel, logging.getLogger("hetrlhf").level)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        for name in _VARIABLES:
            stack.callback(_set_variable, name, os.environ.get(name))
        for number in signal.valid_signals() if threading.current_thread() is threading.main_thread() else ():
            stack.callback(_set_handler, number, signal.getsignal(number))
        yield


def _set_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    os.environ.update({} if value is None else {name: value})


def _set_handler(number: int, handler: object) -> None:
    if handler is not None and signal.getsignal(number) != handler:  # None is one that Python did not set
        signal.signal(number, handler)  # type: ignore[arg-type]

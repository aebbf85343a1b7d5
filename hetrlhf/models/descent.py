"""Gradient descent for heads, on fixed features."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

_BATCH_RECORDS = 2048


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside, torch's random numbers on the CPU follow `seed`; afterwards they go on as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def minimise(objective: Callable[[], Tensor], parameters: Iterable[Tensor], iterations: int) -> None:
    """L-BFGS, in place. It runs wherever it is called from, gradients off included."""
    optimizer = torch.optim.LBFGS(
        list(parameters), max_iter=iterations, history_size=20, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = objective()
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    optimizer.zero_grad()


def batches_by_member(member: Tensor) -> Iterator[np.ndarray]:
    """Shuffled batches of records, without end, that keep those of one `member` [records] together."""
    while True:
        order = torch.randperm(len(member))
        order = order[torch.randperm(int(member.max()) + 2)[member[order]].argsort(stable=True)]
        yield from np.array_split(order.numpy(), -(-len(order) // _BATCH_RECORDS))

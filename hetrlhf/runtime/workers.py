"""Independent passes side by side on a CPU.

A pass is thousands of small operations, and cores that share one wait for each other after every one. Giving
each core a pass of its own is a tenth to a quarter faster.
"""

import copy
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain

import torch

from hetrlhf.runtime.passes import Passes

_MOST_WORKERS = 4  # each holds a pass's activations


def available(passes: Passes) -> bool:
    """Not on a sharded model, whose passes all ranks take in one order."""
    return passes.model.device.type == "cpu" and torch.get_num_threads() > 1 and not passes.gate


def side_by_side[Work, Result](
    passes: Passes, run: Callable[[Passes, Work], Result], jobs: list[Work]
) -> Iterator[Result]:
    """`run` on each job, in order and without gradients."""

    @torch.no_grad()
    def on_own_replica(job: Work) -> Result:
        if (thread := threading.get_ident()) not in passes.replicas:
            shared = {id(each): each for each in chain(passes.model.parameters(), passes.model.buffers())}
            passes.replicas[thread] = copy.deepcopy(passes, {id(passes.replicas): {}, **shared})
        return run(passes.replicas[thread], job)

    return _pool(torch.get_num_threads(), os.getpid()).map(on_own_replica, jobs)


@cache
def _pool(cores: int, _process: int) -> ThreadPoolExecutor:
    workers = min(cores, _MOST_WORKERS)
    pool, everyone = ThreadPoolExecutor(workers), threading.Barrier(workers)

    def take_share(_: int) -> None:
        torch.get_num_threads()  # or the thread's first operation would reset the count
        torch.set_num_threads(cores // workers)
        everyone.wait()

    list(pool.map(take_share, range(workers)))
    torch.set_num_threads(cores)  # it is also the default for later threads
    return pool

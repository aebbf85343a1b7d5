"""Real processes and ranks, forked from a server that has done the imports once."""

import gc
import multiprocessing
import os
import socket
import time
from multiprocessing.connection import wait

# Or a library that asks for a GPU as it is imported would leave the forks unable to use one.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "hetrlhf.api.fit",
        "omegaconf",
        "peft",
        "pytest",
        "torch.utils.tensorboard",
        "transformers.models.llama.modeling_llama",
    ]
)


def run_together(function, arguments, environments, seconds=600):
    """`function(*arguments)` in a process for each environment; their exit codes. One failure ends all."""
    processes = [
        _FORKS.Process(target=_main, args=(function, arguments, os.environ | own)) for own in environments
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + seconds
    while (alive := [p for p in processes if p.exitcode is None]) and not any(p.exitcode for p in processes):
        if not wait([process.sentinel for process in alive], deadline - time.monotonic()):
            break
    for process in processes:
        process.join(0.5)
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


def started(function, *arguments):
    """`function(*arguments)` in a process that the caller must end."""
    process = _FORKS.Process(target=_main, args=(function, arguments, dict(os.environ)))
    process.start()
    return process


def run_ranks(ranks, function, *arguments):
    """As a launcher would start them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    environments = [meeting | {"LOCAL_RANK": str(rank)} for rank in range(ranks)] if ranks > 1 else [{}]
    return run_together(function, arguments, environments)


def _main(function, arguments, environment):
    import torch

    gc.freeze()  # or the first collection would copy all of the server's memory
    os.environ.update(environment)
    torch.set_num_threads(1)
    function(*arguments)

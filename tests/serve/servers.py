"""A real server in a process of its own, and simulated people to answer it."""

import re
import socket
import sys
import time
from contextlib import contextmanager

import httpx

from hetrlhf.cli.main import main
from hetrlhf.feedback.simulate import Simulation, simulate
from tests.processes import started

SIMULATED = simulate(Simulation(annotators=14, labels=40, clusters=2, rank=3, noise=0.3, prompts=20))
POOL = [
    {"prompt": row["prompt"], "response": row[side]}
    for row in SIMULATED.rows
    for side in ("chosen", "rejected")
]


def choice_of(person, question):
    first, second = SIMULATED.true_rewards([question["response_a"], question["response_b"]])[:, person]
    return "a" if first > second else "b" if second > first else "tie"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _command(arguments, printed):
    with printed.open("w", buffering=1) as sys.stdout:
        sys.stderr = sys.stdout
        sys.exit(main(["serve", *map(str, arguments)]))


@contextmanager
def running(folder, *arguments):
    """Yields the owner's client, and ends by SIGKILL. What the server prints is in printed.txt."""
    (printed := folder / "printed.txt").write_text("")
    process = started(_command, arguments, printed)
    try:
        while not (found := re.search(r"Serving on (\S+);.*token: (\S+)\n", printed.read_text(), re.S)):
            assert process.is_alive(), printed.read_text()
            time.sleep(0.05)
        with httpx.Client(base_url=found[1], headers=bearer(found[2]), timeout=60, trust_env=False) as client:
            yield client
    finally:
        process.kill()
        process.join()

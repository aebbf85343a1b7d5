"""Time every command beside a peer, with peak memory. Text is made up, and annotators are simulated.

    python benchmarks/commands [JOB_PATTERN ...] [--work FOLDER] [--list] [--prepare]

Each side runs alone in a fresh process with an empty cache. `command` is the whole time of the command as it
is typed, or of the peer's script. `call` is what the Python function takes, once its libraries are imported.
"""

import argparse
import fnmatch
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from inputs import Inputs
from jobs import JOBS, OUT, Sides

from hetrlhf.cli.main import COMMANDS

# These get the allocator setting that `hetrlhf fit` gives itself.
_TRAINING = ("share_of_peak", "transformers_training")
_WORKER = str(Path(__file__).with_name("worker.py"))
_COLUMNS = ("job", "rows", "command", "call", "GB", "peer's command", "call", "GB", "speed", "of call", "")


@dataclass(frozen=True)
class Timing:
    command: float
    call: float | None
    gigabytes: float
    remark: str


def timed(task: list[Any], cache: str, as_typed: bool = False, fails: bool = False) -> Timing:
    """`as_typed` runs the `hetrlhf` program itself, and otherwise a worker makes the call."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        task = [each.replace(OUT, f"{scratch}/out") if isinstance(each, str) else each for each in task]
        arguments = ["-m", "hetrlhf", *task] if as_typed else [_WORKER, json.dumps(task)]
        environment = os.environ | {"HETRLHF_CACHE": cache, "HF_HUB_OFFLINE": "1"}
        if task[0] in _TRAINING:
            environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        printed = output.read()
    if os.waitstatus_to_exitcode(status) != (2 if fails else 0):
        raise SystemExit(f"{task} failed:\n{printed[-3000:]}")
    call, remark = (None, "") if as_typed else json.loads(printed.splitlines()[-1])
    return Timing(seconds, call, usage.ru_maxrss / 1e6, remark)


def report(name: str, rows: int, sides: Sides, with_peer: bool) -> None:
    def show(label: str, ours: Timing, peer: Timing | None = None) -> None:
        cells = [label, f"{rows:,}" if rows else ""]
        for side in filter(None, (ours, peer)):
            cells += [f"{figure:.2f}" if figure else "" for figure in astuple(side)[:3]]
        if peer and peer.call and ours.call:
            cells += [f"{peer.command / ours.command:.1f}x", f"{peer.call / ours.call:.1f}x"]
        _print_row([*cells, *[""] * (len(_COLUMNS) - 1 - len(cells)), ours.remark])

    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as own_cache:
        if not rows:
            return show(name, timed(sides.ours, cache, as_typed=True, fails=sides.fails))
        ours = timed(sides.ours, cache)
        peer = timed(sides.peer, cache) if sides.peer and with_peer else None
        if sides.ours[0] in COMMANDS:
            ours = replace(ours, command=timed(sides.ours, own_cache, as_typed=True).command)
        show(name, ours, peer)
        if sides.again:
            show(f"{name}, again", timed(sides.ours, cache))


def _print_row(cells: Sequence[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="jobs to run, such as 'score-*'")
    parser.add_argument("--work", type=Path, help="keep the generated inputs here, for the next run")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[3] / "shared/data/tldr_openai")
    parser.add_argument("--only", choices=("small", "large"), help="one of the two sizes")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--list", action="store_true", help="name the jobs, and run none")
    parser.add_argument("--prepare", action="store_true", help="make the inputs in --work, and time nothing")
    arguments = parser.parse_args()
    names = [name for name in JOBS if any(fnmatch.fnmatch(name, each) for each in arguments.patterns)]
    if arguments.list or not names:
        return print(*names or ["No such job. There are:", *JOBS], sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(arguments.work or Path(scratch), arguments.data)
        if not arguments.prepare:
            # In a process of its own, since a child's peak memory starts from its parent's.
            command = [sys.executable, __file__, *sys.argv[1:], "--prepare", "--work", str(inputs.folder)]
            subprocess.run(command, check=True)
            _print_row(_COLUMNS)
            _print_row(["---"] * len(_COLUMNS))
        for name in names:
            sizes = JOBS[name].sizes
            for rows in {"small": sizes[:1], "large": sizes[-1:], None: sizes}[arguments.only]:
                try:
                    sides = JOBS[name].sides(inputs, rows)
                except FileNotFoundError as error:
                    print(f"Skipped {name}: {error}", file=sys.stderr)
                    continue
                if not arguments.prepare:
                    report(name, rows, sides, not arguments.no_peers)


if __name__ == "__main__":
    main()

"""Time every command beside a peer, with peak memory. docs/timings.md has the method and the results.

    python benchmarks/commands [JOB_PATTERN ...] [--work FOLDER] [--list] [--prepare]

Each side runs alone in a fresh process with an empty cache. `command` is that process's whole time. `call` is
the part after its libraries are imported, which is what the Python function takes.
"""

import argparse
import fnmatch
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inputs import Inputs
from jobs import JOBS, OUT, Sides

_MODELS = (
    "transformers.modeling_utils",
    "transformers.modeling_layers",
    "transformers.models.auto.tokenization_auto",
)
# What each side would import during its call. Any other command imports `_MODELS` and our run folder.
_LIBRARIES = {
    **dict.fromkeys(("fit", "share_of_peak", "experiment"), ("hetrlhf.api.fit", *_MODELS)),
    "pool": ("hetrlhf.convex.vcg", "pyarrow.json", "pyarrow.compute"),
    "evaluate": ("hetrlhf.runs.folder", "hetrlhf.metrics.measure", *_MODELS),
    "compare": ("hetrlhf.runs.folder", "hetrlhf.analysis.report", *_MODELS),
    **{f"transformers_{task}": _MODELS for task in ("scores", "training", "samples", "copy")},
    "embeddings": _MODELS,
    "regressions": ("sklearn.linear_model", "pandas", *_MODELS),
    "pandas_pool": ("pandas", "pyarrow.json"),
    "datasets_map": ("datasets", *_MODELS),
}


@dataclass(frozen=True)
class Timing:
    command: float
    call: float | None
    gigabytes: float
    remark: str


def work(task: list[Any]) -> None:
    """Run one side in this process, and print its call's seconds and its remark."""
    import peers
    import stages

    from hetrlhf.cli.main import main

    for library in _LIBRARIES.get(task[0], ("hetrlhf.runs.folder", *_MODELS)):
        importlib.import_module(library)
    start, remark = time.perf_counter(), ""
    if hasattr(stages, task[0]):
        remark = getattr(stages, task[0])(*task[1:])
    elif hasattr(peers, task[0]):
        getattr(peers, task[0])(*task[1:])
    elif status := main(task):
        raise SystemExit(status)
    print("\n" + json.dumps([time.perf_counter() - start, remark]))


def timed(task: list[Any], cache: str, as_typed: bool = False) -> Timing:
    """`as_typed` runs the command itself, for jobs that are nothing but starting up."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        task = [each.replace(OUT, f"{scratch}/out") if isinstance(each, str) else each for each in task]
        arguments = ["-m", "hetrlhf", *task] if as_typed else [__file__, "--worker", json.dumps(task)]
        environment = os.environ | {"HETRLHF_CACHE": cache, "HF_HUB_OFFLINE": "1"}
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        printed = output.read()
    if os.waitstatus_to_exitcode(status) not in ((0, 2) if as_typed else (0,)):
        raise SystemExit(f"{task} failed:\n{printed[-3000:]}")
    call, remark = (None, "") if as_typed else json.loads(printed.splitlines()[-1])
    return Timing(seconds, call, usage.ru_maxrss / 1e6, remark)


def report(name: str, rows: int, sides: Sides, with_peer: bool) -> None:
    def show(label: str, ours: Timing, peer: Timing | None) -> None:
        cells = [label, f"{rows:,}" if rows else "", f"{ours.command:.2f}"]
        cells += [f"{ours.call:.2f}" if ours.call else "", f"{ours.gigabytes:.2f}"]
        if peer and peer.call and ours.call:
            cells += [f"{peer.call:.2f}", f"{peer.gigabytes:.2f}", f"{peer.call / ours.call:.1f}x"]
        print("| " + " | ".join([*cells, *[""] * (8 - len(cells)), ours.remark]) + " |", flush=True)

    with tempfile.TemporaryDirectory() as cache:
        ours = timed(sides.ours, cache, as_typed=not rows)
        show(name, ours, timed(sides.peer, cache) if sides.peer and with_peer else None)
        if sides.again:
            show(f"{name}, again", timed(sides.ours, cache), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="jobs to run, such as 'score-*'")
    parser.add_argument("--work", type=Path, help="keep the generated inputs here, for the next run")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[3] / "shared/data/tldr_openai")
    parser.add_argument("--only", choices=("small", "large"), help="one of the two sizes")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--list", action="store_true", help="name the jobs, and run none")
    parser.add_argument("--prepare", action="store_true", help="make the inputs in --work, and time nothing")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments.worker)
    names = [name for name in JOBS if any(fnmatch.fnmatch(name, each) for each in arguments.patterns)]
    if arguments.list or not names:
        return print(*names or ["No such job. There are:", *JOBS], sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(arguments.work or Path(scratch), arguments.data)
        if not arguments.prepare:
            # In a process of its own, since a child's peak memory starts from its parent's.
            command = [sys.executable, __file__, *sys.argv[1:], "--prepare", "--work", str(inputs.folder)]
            subprocess.run(command, check=True)
            print(
                "| job | rows | command | call | GB | peer's call | peer's GB | speed | |\n"
                + "| --- " * 9
                + "|"
            )
        for name in names:
            sizes = JOBS[name].sizes
            for rows in {"small": sizes[:1], "large": sizes[-1:], None: sizes}[arguments.only]:
                try:
                    sides = JOBS[name].sides(inputs, rows)
                except FileNotFoundError as error:
                    print(f"Skipped {name}: {error}", file=sys.stderr)
                    continue
                if not arguments.prepare:
                    report(name, rows, sides, rows == sizes[0] and not arguments.no_peers)


if __name__ == "__main__":
    main()

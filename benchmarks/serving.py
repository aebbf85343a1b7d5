"""`hetrlhf serve` on MiniLM, as a real server with its clients on the same machine.

    python benchmarks/serving.py [JOB ...] [--data FOLDER] [--people 100000]

The run is `compare`'s on simulated annotators. The pool and the new texts are travel plans with a sentence
of a TL;DR summary added, so that each is distinct.
"""

import argparse
import itertools
import os
import random
import re
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import orjson

import hetrlhf
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.simulate import Simulation, simulate
from hetrlhf.files import write_json_lines

SIMULATED = simulate(Simulation(annotators=40, labels=40, clusters=3, rank=5))
POOL_SIZE, A_PROMPT, RANKED, CLIENTS, PORT = 10_000, 20, 16, 32, 8765
TOKEN = os.urandom(16).hex()


class Client:
    """The standard library's, since the clients share the server's cores."""

    def __init__(self) -> None:
        self.connection = HTTPConnection("127.0.0.1", PORT)

    def __call__(self, path: str, body: Any = None) -> Any:
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        self.connection.request("POST" if body else "GET", path, body and orjson.dumps(body), headers)
        reply = self.connection.getresponse()
        if reply.status != 200:
            raise RuntimeError(reply.read())
        return orjson.loads(reply.read())


@contextmanager
def server(folder: Path, store: str) -> Iterator[subprocess.Popen]:
    command = [sys.executable, "-m", "hetrlhf", "serve", folder / "out/best", "--pool", folder / "pool.jsonl"]
    command += ["--store", folder / store, "--port", str(PORT)]
    environment = os.environ | {"HETRLHF_TOKEN": TOKEN}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            assert process.stdout and process.stdout.readline()
            yield process
        finally:
            process.kill()


def texts(sentences: list[str], count: int, tag: str) -> list[dict[str, str]]:
    plans, draw = SIMULATED.feedback.responses, random.Random(tag).choice
    return [
        {"prompt": f"Plan {tag} trip {at // A_PROMPT}.", "response": f"{draw(plans)} {draw(sentences)}"}
        for at in range(count)
    ]


def answer_to(person: int, question: dict[str, Any]) -> dict[str, str]:
    first, second = SIMULATED.true_rewards([question["response_a"], question["response_b"]])[:, person]
    return {"question": question["id"], "choice": "a" if first >= second else "b"}


def timed(call: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - started, result


def percentiles(seconds: list[float]) -> str:
    return "median {:.1f} ms, 95th percentile {:.1f} ms".format(*1000 * np.percentile(seconds, [50, 95]))


def resident_mb(process: subprocess.Popen) -> int:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) // 1024


def answering(folder: Path, options: Any) -> str:
    with server(folder, "answering.db"):
        call, seconds = Client(), []
        for person in range(10):
            reply = call(f"/question?annotator=p{person}")
            for _ in range(30):
                took, reply = timed(
                    call, f"/answer?annotator=p{person}", answer_to(person, reply["question"])
                )
                seconds.append(took)
    return f"an answer to the next question, 10 people with 30 each: {percentiles(seconds)}"


def ranking(folder: Path, options: Any) -> str:
    """One person's ten answers are copied under each id. Weights are fitted on first use, then stored."""
    with server(folder, "ranking.db"):
        reply = (call := Client())("/question?annotator=first")
        for _ in range(10):
            reply = call("/answer?annotator=first", answer_to(0, reply["question"]))
    columns = "key_a, key_b, choice, prompt, response_a, response_b"
    theirs = f"SELECT ?, {columns} FROM answers WHERE annotator = 'first'"
    copied = f"INSERT INTO answers (annotator, {columns}) {theirs}"
    rows, lines = options.pool[:RANKED], []
    body = {"prompt": rows[0]["prompt"], "responses": [row["response"] for row in rows]}
    for start, stop in itertools.pairwise([0, options.people // 10, options.people]):
        with closing(sqlite3.connect(folder / "ranking.db")) as database, database:
            database.executemany(copied, ((f"p{at}",) for at in range(start, stop)))
        with server(folder, "ranking.db") as process:
            call, people = Client(), random.Random(0).sample(range(start, stop), 300)
            first, later = (
                [timed(call, "/rank", body | {"annotator": f"p{at}"})[0] for at in people] for _ in "12"
            )
            lines.append(
                f"ranking {RANKED} known responses, {stop:,} people stored: {percentiles(later)}; the first "
                f"time after an answer, {percentiles(first)}; {resident_mb(process)} MB"
            )
    return "\n".join(lines)


def scoring(folder: Path, options: Any) -> str:
    """Each request is one prompt with four new responses. The median of three turns."""
    model, rates = hetrlhf.load(folder / "out/best"), []
    clients = threading.local()

    def send(rows: list[dict[str, str]]) -> None:
        call = vars(clients).setdefault("call", Client())
        call("/score", {"prompt": rows[0]["prompt"], "responses": [row["response"] for row in rows]})

    with server(folder, "scoring.db"):
        for _ in range(3):
            own, served = (
                texts(options.sentences, 2000, f"{side} {random.random():.4f}") for side in ("own", "served")
            )
            alone = timed(hetrlhf.score, model, own)[0]
            with ThreadPoolExecutor(CLIENTS) as threads:
                together = timed(lambda: list(threads.map(send, map(list, itertools.batched(served, 4)))))[0]  # noqa: B023
            rates.append((alone / together, len(own) / alone, len(served) / together))
    share, alone, together = sorted(rates)[1]
    return (
        f"{CLIENTS} clients on new text: {together:.0f} texts/s, against `score`'s {alone:.0f}: {share:.0%}"
    )


def killing(folder: Path, options: Any) -> str:
    acknowledged: list[tuple[str, ...]] = []

    def label(person: int) -> None:
        def call(path: str, body: Any = None) -> Any:
            while True:
                try:
                    return Client()(f"{path}?annotator=p{person}", body)["question"]
                except (OSError, HTTPException):
                    time.sleep(0.2)

        question = call("/question")
        for _ in range(20):
            following = call("/answer", answer := answer_to(person, question))
            acknowledged.append(
                (f"p{person}", question["response_a"], question["response_b"], answer["choice"])
            )
            question = following

    with ThreadPoolExecutor(20) as threads:
        work = [threads.submit(label, person) for person in range(20)]
        for enough in (100, 200, 300, 400):
            with server(folder, "killing.db"):
                while len(acknowledged) < enough and not all(own.done() for own in work):
                    time.sleep(0.003)
    with closing(sqlite3.connect(folder / "killing.db")) as database:
        stored = database.execute("SELECT annotator, response_a, response_b, choice FROM answers").fetchall()
    lost = len(set(acknowledged) - set(stored))
    return f"20 people, three kills: {len(acknowledged)} acknowledged, {len(stored)} stored, {lost} lost"


JOBS = {job.__name__: job for job in (answering, ranking, scoring, killing)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data/tldr_openai")
    parser.add_argument("--people", type=int, default=100_000)
    parser.add_argument("--folder", type=Path, help="keep the run and the cache here, for the next time")
    options = parser.parse_args()
    if not options.data.is_dir():
        return print(f"Skipped: {options.data} is absent; pass --data, a folder with OpenAI's TL;DR batches.")
    options.sentences = [text.strip().partition(". ")[0] for text in read_feedback(options.data).responses]
    options.pool = texts(options.sentences, POOL_SIZE, "a")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        os.environ["HETRLHF_CACHE"] = str(folder / "cache")
        write_json_lines(folder / "pool.jsonl", options.pool)
        if not (folder / "out").exists():
            hetrlhf.compare(SIMULATED.rows, "sentence-transformers/all-MiniLM-L6-v2", folder / "out")
        for name in options.jobs or JOBS:
            (folder / f"{name}.db").unlink(missing_ok=True)
            print(JOBS[name](folder, options), flush=True)


if __name__ == "__main__":
    main()

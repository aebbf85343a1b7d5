"""Time and peak memory of `compare` and `adapt`.

python benchmarks/compare_speed.py command TABLE    the whole command with an empty cache, then one `adapt`
python benchmarks/compare_speed.py rows N           N simulated comparisons, 100 by each annotator
python benchmarks/compare_speed.py heads TABLE      seconds to fit each head on the same fold and features
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from populations import population

import hetrlhf
from hetrlhf.analysis import validation
from hetrlhf.analysis.candidates import Extras, named_heads
from hetrlhf.analysis.findings import findings
from hetrlhf.analysis.report import render_report
from hetrlhf.analysis.study import run_study
from hetrlhf.api.encoders import QUICK_BACKBONE
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import TRAIN
from hetrlhf.feedback.splits import folds
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.bayesian import BayesianHead


def command(table: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HETRLHF_CACHE"], out = f"{scratch}/cache", Path(scratch) / "out"
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "hetrlhf", "compare", table, "--out", out], check=True)
        _report("compare", start, resource.RUSAGE_CHILDREN)

        model, feedback = hetrlhf.load(out / "best"), read_feedback(table)
        rows = [
            {"prompt": feedback.prompts[prompt], "annotator": "a newcomer"}
            | {"chosen": feedback.responses[first], "rejected": feedback.responses[second]}
            for prompt, (first, second) in zip(feedback.prompt[:20], feedback.items[:20], strict=True)
        ]
        seconds = timeit.repeat(lambda: hetrlhf.adapt(model, rows), number=1, repeat=51)
        print(f"adapt, from 20 rows of text to a new model: median {1e3 * np.median(seconds):.1f} ms")


def rows(count: str) -> None:
    """Everything between the features and the report; 384 features for each of a tenth as many texts."""
    size = int(count)
    simulated = population(0, groups=4, annotators=size // 100, labels=100, prompts=size // 40, width=384)
    start = time.perf_counter()
    study = run_study(simulated.representation, simulated.feedback)
    render_report(study.results() | findings(study), study)
    _report(
        f"{size:,} rows, {study.held.folds} folds, {study.verdict.clusters} clusters",
        start,
        resource.RUSAGE_SELF,
    )


def heads(table: str) -> None:
    """Ours has the chain that `compare` gives a fold, and the peers their defaults."""
    pairs = read_feedback(table).part(TRAIN).pairs()
    items = Backbone(BackboneConfig(QUICK_BACKBONE, frozen=1)).represent(pairs)
    training = pairs.select(next(iter(folds(pairs, 5, seed=0)))[0])
    ours = partial(BayesianHead, steps=validation._FOLD_STEPS)
    extras = Extras({"ours": ours} | named_heads("lore,pal,vpl"))
    for name in extras.heads:
        fit = partial(extras.fitted, name, items[training.mentioned_items()], training.compact(), 0)
        print(f"{name}: {np.median(timeit.repeat(fit, number=1, repeat=3)):.2f} s", flush=True)


def _report(what: str, start: float, who: int) -> None:
    print(f"{what}: {time.perf_counter() - start:.0f} s, {resource.getrusage(who).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    benchmarks = {"command": command, "rows": rows, "heads": heads}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("argument")
    arguments = parser.parse_args()
    benchmarks[arguments.benchmark](arguments.argument)

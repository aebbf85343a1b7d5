"""Personal rewards on new text: python benchmarks/ratings.py {explained,statements,rows} [--data FOLDER]

explained: `compare` on each set's training ratings, and `score` on its test rows, whose texts are all new.
statements: Bowling Green's comparisons, with 30% of the statements held out.
rows: how the head's time and memory grow with simulated ratings.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import hetrlhf
from hetrlhf.api.encoders import default_backbone, frozen_backbone
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import TEST, TRAIN
from hetrlhf.metrics.measure import measure, metric_for
from hetrlhf.models.backbone import BackboneConfig, describe
from hetrlhf.models.bayesian import fit_bayesian_head
from hetrlhf.models.config import DEPTHS

_BINS = 10


def explained(arguments: argparse.Namespace, out: Path) -> None:
    print("| data | encoder | finding | test R squared | calibration error |")
    figures = []
    for path in sorted(arguments.data.glob(f"ratings/{arguments.only}*.jsonl.gz")):
        name, feedback = path.name.split(".")[0], read_feedback(path)
        training, test = feedback.part(TRAIN).compact(), feedback.part(TEST).compact()
        results = hetrlhf.compare(training, arguments.backbone, out / name)
        scores = hetrlhf.score(out / name / "best", path)
        expected = np.array([row["axes"]["rating"] for row in scores])[feedback.split == TEST]
        given = test.values[:, 0]
        figures.append(
            1 - np.square(given - expected).sum() / np.square(given - training.values.mean()).sum()
        )
        gaps = np.bincount((expected * _BINS).astype(int), given - expected)
        error = f"{np.abs(gaps).sum() / len(given):.3f}" if np.isin(given, (0, 1)).all() else ""
        print(
            f"| {name} | {results['backbone']} | {results['finding']} | {figures[-1]:.1%} | {error} |",
            flush=True,
        )
    print(f"| mean | | | {np.mean(figures):.1%} | |")


def statements(arguments: argparse.Namespace, _out: Path) -> None:
    """Heads learn from training pairs of the other statements, and meet all pairs of the held-out ones."""
    feedback = read_feedback(arguments.data / "comparisons/polis_bowling_green.jsonl.gz")
    config = BackboneConfig(arguments.backbone or default_backbone(feedback), frozen=1, depths=DEPTHS)
    representation = frozen_backbone(config, feedback, "fp32").represent(feedback)
    print("| split | pooled | personal | calibration error |")
    for seed in range(5):
        held = (np.random.default_rng(seed).random(len(feedback.responses)) < 0.3)[feedback.items]
        training = feedback.select(~held.any(axis=1) & (feedback.split == TRAIN))
        each, found = torch.tensor([*range(len(feedback.annotators)), -1]), []
        for rank, lookup in ((0, 0 * each), (None, each)):
            head, metric = fit_bayesian_head(representation, training, rank=rank), metric_for(feedback)
            measure(metric, head, representation, feedback.select(held.all(axis=1)), lookup)
            found.append(metric.compute())
        accuracies = " | ".join(f"{own['accuracy']:.1%}" for own in found)
        print(f"| {seed} | {accuracies} | {found[1]['calibration_error']:.3f} |", flush=True)


def rows(_arguments: argparse.Namespace, _out: Path) -> None:
    print("| ratings | processor seconds | peak GB so far |")
    for count in (250_000, 1_000_000):
        generator, people, texts = np.random.default_rng(0), count // 100, count // 50
        features, tastes = generator.normal(size=(texts, 32)), 1 + generator.normal(size=(people, 4))
        who, what = generator.integers(people, size=count), generator.integers(texts, size=count)
        stars = (
            (3 + (features[what, :4] * tastes[who]).sum(1) / 3 + generator.normal(size=count))
            .round()
            .clip(1, 5)
        )
        columns = zip(who.tolist(), what.tolist(), stars.tolist(), strict=True)
        feedback = read_feedback(
            [{"prompt": "p", "response": str(y), "annotator": i, "rating": x} for i, y, x in columns]
        )
        representation = describe(
            feedback, torch.from_numpy(features[list(map(int, feedback.responses))]).float()
        )
        start = time.process_time()
        fit_bayesian_head(representation, feedback)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"| {count:,} | {time.process_time() - start:.0f} | {peak:.1f} |", flush=True)


def main() -> None:
    benchmarks = {"explained": explained, "statements": statements, "rows": rows}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared/data")
    parser.add_argument("--only", default="", help="the start of a set's name")
    parser.add_argument("--backbone")
    parser.add_argument("--out", type=Path, help="keep the reports and runs here")
    arguments = parser.parse_args()
    if arguments.benchmark != "rows" and not any(arguments.data.glob("ratings/*.jsonl.gz")):
        print(f"Skipped: {arguments.data} holds no ratings.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[arguments.benchmark](arguments, arguments.out or Path(scratch))


if __name__ == "__main__":
    main()

"""Personal rewards on new text: python benchmarks/ratings.py BENCHMARK [--data FOLDER]

explained: `compare` on each set's training ratings, and `score` on its test rows, whose texts are all new.
peers: LoRe, PAL, VPL and ours on those rows, all at their default settings, on the backbone's top layer.
statements: Bowling Green's comparisons, with 30% of the statements held out.
rows: how the head's time and memory grow with simulated ratings.
"""

import argparse
import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import hetrlhf
from hetrlhf.analysis.candidates import Extras, named_heads
from hetrlhf.api.encoders import backbone_names, default_backbone, frozen_backbone
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import TEST, TRAIN, Feedback
from hetrlhf.metrics.measure import measure, metric_for
from hetrlhf.models.backbone import BackboneConfig, describe
from hetrlhf.models.bayesian import BayesianHead, fit_bayesian_head
from hetrlhf.models.config import DEPTHS
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward import RewardModel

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
        figures.append(_r_squared(expected[:, None], test, training)[0])
        gaps = np.bincount((expected * _BINS).astype(int), given - expected)
        error = f"{np.abs(gaps).sum() / len(given):.3f}" if np.isin(given, (0, 1)).all() else ""
        print(
            f"| {name} | {results['backbone']} | {results['finding']} | {figures[-1]:.1%} | {error} |",
            flush=True,
        )
    print(f"| mean | | | {np.mean(figures):.1%} | |")


def peers(arguments: argparse.Namespace, _out: Path) -> None:
    print("| data | LoRe | PAL | VPL | ours |")
    extras = Extras(named_heads("lore,pal,vpl") | {"ours": BayesianHead})
    for path in sorted(arguments.data.glob(f"ratings/{arguments.only}*.jsonl.gz")):
        feedback, cells = read_feedback(path), []
        training, test = feedback.part(TRAIN), feedback.part(TEST)
        items = replace(_represented(arguments, feedback, training.compact()), lower=None)
        lookup = RewardModel.personal(None, None, training.compact().annotators).member_lookup(test)
        for name in extras.heads:
            head = extras.fitted(name, items[training.mentioned_items()], training.compact(), 0)
            with torch.no_grad():
                expected = head.expected_ratings(
                    items, torch.from_numpy(test.items[:, 0]), lookup[test.annotator]
                )
            cells.append(f"{_r_squared(expected.numpy(), test, training)[0]:.1%}")
        print(f"| {path.name.split('.')[0]} | {' | '.join(cells)} |", flush=True)


def _represented(arguments: argparse.Namespace, feedback: Feedback, training: Feedback) -> Representation:
    first, *others = backbone_names(arguments.backbone) or [default_backbone(training)]
    config = BackboneConfig(first, frozen=1, depths=DEPTHS, also=others)
    return frozen_backbone(config, feedback, "fp32").represent(feedback)


def _r_squared(expected: np.ndarray, test: Feedback, training: Feedback) -> np.ndarray:
    """Against the training mean: [ratings, axes] -> [axes]."""
    return 1 - np.square(test.values - expected).sum(0) / np.square(
        test.values - training.values.mean(0)
    ).sum(0)


def statements(arguments: argparse.Namespace, _out: Path) -> None:
    """Heads learn from training pairs of the other statements, and meet all pairs of the held-out ones."""
    feedback = read_feedback(arguments.data / "comparisons/polis_bowling_green.jsonl.gz")
    representation = _represented(arguments, feedback, feedback)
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
    benchmarks = {own.__name__: own for own in (explained, peers, statements, rows)}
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

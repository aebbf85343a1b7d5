"""`compare` and `adapt` on real comparisons, measured on test rows that neither sees.

python benchmarks/compare_real.py {accuracy,newcomers} [--data FOLDER] [--backbone NAME] [--out FOLDER]
"""

import argparse
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import hetrlhf
from hetrlhf.analysis.plots import COLOURS
from hetrlhf.api.encoders import default_backbone
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import TEST, TRAIN, Feedback, group_indices
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.bayesian import fit_bayesian_head
from hetrlhf.models.config import DEPTHS
from hetrlhf.models.head import Representation
from hetrlhf.models.reward import RewardModel

LABELS = (0, 1, 3, 5, 10, 20)
_FOLDS, _DRAWS = 4, 3


def accuracy(files: list[Path], model: str | None, out: Path) -> None:
    """Pooled and then personal accuracy: on the test rows, and in `compare`'s own three settings."""
    print("| data | finding | winner | test rows | known text | new text | new people |")
    table = []
    for path in files:
        name, feedback = path.name.split(".")[0], read_feedback(path)
        training, test = feedback.part(TRAIN).compact(), feedback.part(TEST).compact()
        backbone = _backbone(model, training)
        results = hetrlhf.compare(training, model, out / name)
        tested = [
            hetrlhf.evaluate(each, test)["accuracy"]
            for each in (_fitted(backbone, training, 0), out / name / "best")
        ]
        held = [
            (own["pooled"], own["personal"]) if own else (np.nan,) * 2 for own in results["accuracy"].values()
        ]
        table.append([tested, *held])
        print(f"| {name} | {results['finding']} | {results['best']} | {_cells(table[-1])} |", flush=True)
    print(f"| mean | | | {_cells(np.nanmean(table, axis=0))} |")


def _cells(pairs: Iterable[Sequence[float]]) -> str:
    return " | ".join(f"{100 * pooled:.1f}, {100 * personal:.1f}" for pooled, personal in pairs)


def newcomers(files: list[Path], model: str | None, out: Path) -> None:
    """Each annotator with enough training rows is held out once, and adapted from random draws of them.

    The plot is newcomers.png in `out`.
    """
    axes = Figure((6, 3.4), layout="constrained").subplots()
    print("| data | newcomers | pooled |", " | ".join(map(str, LABELS)), "|")
    for path in (path for path in files if path.name.startswith("polis")):
        feedback, generator = read_feedback(path), np.random.default_rng(0)
        training, test = feedback.part(TRAIN), feedback.part(TEST)
        backbone = _backbone(model, training)
        eligible = np.intersect1d(
            np.flatnonzero(np.bincount(training.annotator) >= max(LABELS)), test.annotator
        )
        correct, rows = np.zeros(1 + len(LABELS)), 0
        for held in np.array_split(generator.permutation(eligible), _FOLDS):
            theirs = np.isin(training.annotator, held)
            others, tested = training.select(~theirs).compact(), test.select(np.isin(test.annotator, held))
            shared, representation = _fitted(backbone, others), backbone.represent(tested)
            correct[:2] += [
                _correct(m, representation, tested) for m in (_fitted(backbone, others, 0), shared)
            ]
            rows += len(tested)
            own = training.select(theirs)
            for _ in range(_DRAWS):
                orders = [generator.permutation(records) for records in group_indices(own.annotator)]
                for column, labels in enumerate(LABELS[1:], 2):
                    given = own.select(np.concatenate([order[:labels] for order in orders])).compact()
                    correct[column] += _correct(hetrlhf.adapt(shared, given), representation, tested) / _DRAWS
        cells = " | ".join(f"{share:.1%}" for share in correct / rows)
        print(f"| {path.name.split('.')[0]} | {len(eligible)} | {cells} |", flush=True)
        name = path.name.split(".")[0].removeprefix("polis_").replace("_", " ").title()
        (line,) = axes.plot(LABELS, correct[1:] / rows, "o-", color=COLOURS[len(axes.lines) // 2], label=name)
        axes.axhline(correct[0] / rows, color=line.get_color(), linestyle=":", linewidth=1)
    axes.set(xlabel="comparisons given by the newcomer", ylabel="test accuracy", xticks=LABELS)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.legend(title="dotted: pooled", frameon=False, loc="outside right center")
    out.mkdir(parents=True, exist_ok=True)
    axes.figure.savefig(out / "newcomers.png", dpi=110)


def _backbone(name: str | None, training: Feedback) -> Backbone:
    return Backbone(BackboneConfig(name or default_backbone(training), frozen=1, depths=DEPTHS))


def _fitted(backbone: Backbone, training: Feedback, rank: int | None = None) -> RewardModel:
    head, names = fit_bayesian_head(backbone.represent(training), training, rank=rank), training.annotators
    if rank == 0:
        return RewardModel.pooled(backbone, head, names)
    return RewardModel.personal(backbone, head, names)


def _correct(model: RewardModel, representation: Representation, test: Feedback) -> float:
    chance = model.head.win_probability(representation, torch.from_numpy(test.items), model.member_of(test))
    return float(((chance.numpy() > 0.5) == (test.values[:, 0] > 0.5)).sum())


def main() -> None:
    benchmarks = {"accuracy": accuracy, "newcomers": newcomers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument(
        "--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared/data/comparisons"
    )
    parser.add_argument("--backbone", help="by default, compare's own choice for each set")
    parser.add_argument("--out", type=Path, help="keep the reports and runs here")
    arguments = parser.parse_args()
    if not (files := sorted(arguments.data.glob("*.jsonl.gz"))):
        print(f"Skipped: {arguments.data} holds no comparisons.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[arguments.benchmark](files, arguments.backbone, arguments.out or Path(scratch))


if __name__ == "__main__":
    main()

"""LoRe, PAL and VPL against our head, on real comparisons and the same frozen features.

python benchmarks/peers.py tune [--data FOLDER]     each peer's settings, chosen on validation rows
python benchmarks/peers.py test [--data FOLDER]     test rows, over seeds, at the settings that `tune` wrote
python benchmarks/peers.py folds [--data FOLDER]    known text, new text and new people: `hetrlhf.benchmark`
"""

import argparse
import json
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

import hetrlhf
from hetrlhf.analysis.candidates import Extras
from hetrlhf.api.compare import DEFAULT_BACKBONE
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import TEST, TRAIN, Feedback
from hetrlhf.feedback.splits import folds
from hetrlhf.metrics.measure import measure, metric_for
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.bayesian import BayesianHead
from hetrlhf.models.head import HeadType
from hetrlhf.models.peers import PAL, VPL, LoRe
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward import RewardModel

PEERS = {"lore": LoRe, "pal": PAL, "vpl": VPL}
# Besides these, every fit chooses its own number of steps.
GRIDS = {
    "lore": {"rank": [2, 6], "ridge": [0.3, 1.5, 6.0]},
    "pal": {"prototypes": [2, 6], "scale": [0.5, 1.2, 2.5]},
    "vpl": {"beta": [0.005, 0.05], "ridge": [30, 200, 1200]},
}
CHOSEN = Path(__file__).with_suffix(".json")
_ENOUGH_TO_CHOOSE = 600


def measured(
    head: HeadType, items: Representation, training: Feedback, held: Feedback, seed: int
) -> np.ndarray:
    """Accuracy and log loss."""
    own, metric = training.compact(), metric_for(held, itemised=False)
    fitted = Extras({"": head}).fitted("", items[training.mentioned_items()], own, seed)
    measure(
        metric, fitted, items, held, RewardModel.personal(None, fitted, own.annotators).member_lookup(held)
    )
    return np.array([metric.compute()[name] for name in ("accuracy", "log_loss")])


def tune(name: str, feedback: Feedback, items: Representation, _: list[int]) -> None:
    training, splits = feedback.part(TRAIN), []
    for masks in folds(training, 5, seed=100):
        splits.append([training.select(mask) for mask in masks])
        if sum(len(held) for _, held in splits) >= _ENOUGH_TO_CHOOSE or len(splits) == 2:
            break
    chosen = {}
    for peer, grid in GRIDS.items():
        tried = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
        losses = [
            sum(measured(partial(PEERS[peer], **own), items, *split, 0)[1] for split in splits)
            for own in tried
        ]
        chosen[peer] = tried[int(np.argmin(losses))]
        print(name, peer, chosen[peer], np.round(losses, 3) / len(splits), flush=True)
    CHOSEN.write_text(
        json.dumps((json.loads(CHOSEN.read_text()) if CHOSEN.exists() else {}) | {name: chosen})
    )


def tuned(name: str) -> dict[str, HeadType]:
    return {peer: partial(PEERS[peer], **own) for peer, own in json.loads(CHOSEN.read_text())[name].items()}


def test(name: str, feedback: Feedback, items: Representation, seeds: list[int]) -> None:
    cells = []
    for head in (tuned(name) | {"ours": partial(BayesianHead, steps=2000)}).values():
        found = np.mean(
            [measured(head, items, feedback.part(TRAIN), feedback.part(TEST), own) for own in seeds], 0
        )
        cells.append(f"{100 * found[0]:.1f}, {found[1]:.3f}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def on_folds(name: str, feedback: Feedback, _: Representation, seeds: list[int]) -> None:
    found = defaultdict(lambda: defaultdict(list))
    for row in hetrlhf.benchmark(feedback.part(TRAIN).compact(), tuned(name), DEFAULT_BACKBONE, seeds=seeds):
        found[row["setting"]][row["model"]].append(row)
    for setting, models in found.items():
        cells = []
        for rows in (models[model] for model in (*PEERS, "pooled", "shared")):
            accuracy, loss = (np.mean([row[key] for row in rows]) for key in ("accuracy", "log_loss"))
            wins = all(row["over_shared"]["log_loss"]["low"] > 0 for row in rows)
            cells.append(f"{100 * accuracy:.1f}, {loss:.3f}" + "*" * wins)
        print(f"| {name} | {setting} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parts = {"tune": tune, "test": test, "folds": on_folds}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument(
        "--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared/data/comparisons"
    )
    parser.add_argument("--sets", nargs="*", default=[""], help="parts of the files' names")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    backbone = Backbone(BackboneConfig(DEFAULT_BACKBONE, frozen=1))
    for path in (
        path for part in arguments.sets for path in sorted(arguments.data.glob(f"*{part}*.jsonl.gz"))
    ):
        feedback = read_feedback(path)
        with torch.no_grad():
            parts[arguments.part](
                path.name.split(".")[0], feedback, backbone.represent(feedback), arguments.seeds
            )


if __name__ == "__main__":
    main()

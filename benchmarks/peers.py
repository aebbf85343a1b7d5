"""LoRe, PAL and VPL against our head, on real comparisons and the same frozen features.

python benchmarks/peers.py tune [--data FOLDER]     each peer's settings, chosen on validation rows
python benchmarks/peers.py test [--data FOLDER]     test rows, over seeds, at the settings that `tune` wrote
python benchmarks/peers.py folds [--data FOLDER]    new text and new people, on folds of the training rows
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from hetrlhf.analysis import study, validation
from hetrlhf.analysis.candidates import Extras
from hetrlhf.api.encoders import QUICK_BACKBONE
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import TEST, TRAIN, Feedback
from hetrlhf.feedback.splits import folds, usual_unit
from hetrlhf.metrics.measure import measure, metric_for
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.bayesian import BayesianHead
from hetrlhf.models.head import HeadType
from hetrlhf.models.peers import PAL, VPL, LoRe
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward import RewardModel

PEERS = {"lore": LoRe, "pal": PAL, "vpl": VPL}
# The search starts in the middle of each list. Besides these, every fit chooses its own number of steps.
GRIDS = {
    "lore": {"rank": [2, 6, 16], "ridge": [0.004, 0.02, 0.1, 0.4, 1.5, 6.0, 25.0]},
    "pal": {"scale": [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0], "prototypes": [2, 6, 16]},
    "vpl": {"ridge": [0.3, 3, 20, 120, 600, 3000, 15000], "beta": [0.001, 0.01, 0.1]},
}
CHOSEN = Path(__file__).with_suffix(".json")
_ENOUGH_TO_CHOOSE = 600
_FEW_TEXTS = {"lore": 1000, "pal": 100}  # steps are then so cheap that the peer may take them all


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

    def loss(peer: str, settings: dict[str, float]) -> float:
        found = np.mean([measured(partial(PEERS[peer], **settings), items, *split, 0)[1] for split in splits])
        print(name, peer, settings, f"{found:.3f}", flush=True)
        return found

    grids = GRIDS | {
        peer: GRIDS[peer] | {"patience": [1000]} for peer, few in _FEW_TEXTS.items() if len(items) < few
    }
    grids |= {peer: {"patience": [100]} | grids[peer] for peer in _FEW_TEXTS}
    chosen = {peer: descend(grid, partial(loss, peer)) for peer, grid in grids.items()}
    before = json.loads(CHOSEN.read_text()) if CHOSEN.exists() else {}
    CHOSEN.write_text(json.dumps(before | {name: chosen}, indent=2) + "\n")


def descend(grid: dict[str, list[float]], loss: Callable[[dict[str, float]], float]) -> dict[str, float]:
    """Move one setting after another along its list, for as long as the loss falls."""
    best = {setting: values[len(values) // 2] for setting, values in grid.items()}
    least = loss(best)
    for setting, values in grid.items():
        middle = len(values) // 2
        for side in (values[:middle][::-1], values[middle + 1 :]):
            for value in side:
                if (found := loss(tried := best | {setting: value})) >= least:
                    break
                best, least = tried, found
            if best[setting] != values[middle]:
                break
    return best


def tuned(name: str) -> dict[str, HeadType]:
    """A set that was not tuned gets the defaults."""
    chosen = json.loads(CHOSEN.read_text()).get(name, {})
    return {peer: partial(head, **chosen.get(peer, {})) for peer, head in PEERS.items()}


def test(name: str, feedback: Feedback, items: Representation, seeds: list[int]) -> None:
    cells = []
    for head in (tuned(name) | {"ours": partial(BayesianHead, steps=2000)}).values():
        found = np.mean(
            [measured(head, items, feedback.part(TRAIN), feedback.part(TEST), own) for own in seeds], 0
        )
        cells.append(f"{100 * found[0]:.1f}, {found[1]:.3f}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def on_folds(name: str, feedback: Feedback, items: Representation, seeds: list[int]) -> None:
    """Two of the settings of `hetrlhf.benchmark`. A star marks a log loss that is surely below ours."""
    pairs, extras = feedback.part(TRAIN).pairs(), Extras(tuned(name))
    units = {"new text": "prompt" if usual_unit(pairs) == "prompt" else "response", "new people": "annotator"}
    for setting, unit in units.items():
        held = [validation.cross_validate(items, pairs, unit, seed, (), extras=extras) for seed in seeds]
        by_seed, cells = [study.measured(own, PEERS) for own in held], []
        for model in (*PEERS, "pooled", "shared"):
            rows = [own[model] for own in by_seed]
            accuracy, loss = (np.mean([row[key] for row in rows]) for key in ("accuracy", "log_loss"))
            wins = all(row["over_shared"]["log_loss"]["low"] > 0 for row in rows)
            cells.append(f"{100 * accuracy:.1f}, {loss:.3f}" + "*" * wins)
        print(f"| {name} | {setting} | {len(held[0].pairs):,} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parts = {"tune": tune, "test": test, "folds": on_folds}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument(
        "--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared/data/comparisons"
    )
    parser.add_argument("--sets", nargs="*", default=[""], help="parts of the files' names")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--held_out", type=int, default=500, help="`folds` stops at so many comparisons")
    arguments = parser.parse_args()
    validation.ENOUGH_TO_MEASURE = arguments.held_out
    backbone = Backbone(BackboneConfig(QUICK_BACKBONE, frozen=1))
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

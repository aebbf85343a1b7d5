"""Building on a reward checkpoint: python benchmarks/existing_scores.py [--data FOLDER] [--labels N]

A cross-encoder labels pairs of real texts, and each way of using it is measured on pairs of other prompts.
Then a reward is exported, and becomes the backbone of a fit whose rates are zero.
"""

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import hetrlhf
from hetrlhf.api.encoders import QUICK_BACKBONE
from hetrlhf.feedback.read import read_feedback

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
HELD_OUT = 500
QUIET = {"trainer.enable_checkpointing": False, "trainer.enable_progress_bar": False}
QUIET |= {"trainer.precision": "32-true"}


def titled_pairs(path: Path, count: int) -> list[dict[str, Any]]:
    """A post's title and two of its summaries, for each of `count` posts, with people's own choice."""
    feedback, rows = read_feedback(path), {}
    for prompt, items, win in zip(feedback.prompt, feedback.items, feedback.values[:, 0], strict=True):
        title = str(feedback.prompts[prompt]).partition("TITLE: ")[2].partition("\n")[0]
        chosen, rejected = (feedback.responses[item] for item in items[:: 1 if win > 0.5 else -1])
        if title and chosen != rejected:
            rows.setdefault(title, {"prompt": title, "chosen": chosen, "rejected": rejected})
    return list(rows.values())[:count]


def statement_pairs(path: Path, count: int) -> list[dict[str, Any]]:
    """Three of a conversation's statements, drawn by lot. Few are related, so their scores lie close."""
    statements, generator = sorted({*read_feedback(path).responses}), random.Random(0)
    generator.shuffle(statements)
    names = ("prompt", "chosen", "rejected")
    return [
        dict(zip(names, [prompt, *generator.sample(statements, 2)], strict=True))
        for prompt in statements[:count]
    ]


SETS = {
    "summaries": ("tldr.jsonl.gz", titled_pairs),
    "statements": ("polis_bowling_green.jsonl.gz", statement_pairs),
}


@torch.no_grad()
def model_labelled(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """By plain transformers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(CROSS_ENCODER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(CROSS_ENCODER)
    labelled = []
    for row in rows:
        texts = [row["chosen"], row["rejected"]]
        inputs = tokenizer([row["prompt"]] * 2, texts, padding=True, truncation=True, return_tensors="pt")
        low, high = sorted(zip(model(**inputs).logits[:, 0].tolist(), texts, strict=True))
        labelled.append(
            {"prompt": row["prompt"], "chosen": high[1], "rejected": low[1]}
            | {"chosen_judge": high[0], "rejected_judge": low[0]}
        )
    return labelled


def accuracies(train: list[dict[str, Any]], test: list[dict[str, Any]], folder: Path) -> dict[str, float]:
    runs = {}
    for name, backbone, features in (
        ("compare, the checkpoint", CROSS_ENCODER, None),
        ("compare, a column beside MiniLM", QUICK_BACKBONE, "judge"),
        ("compare, a column and no backbone", "none", "judge"),
    ):
        hetrlhf.compare(train, backbone, folder / name, features=features)
        runs[name] = folder / name / "best"
    for name, settings in {
        "fit, the checkpoint": {"model.backbone.name": CROSS_ENCODER},
        "fit, the checkpoint, no validation": {
            "model.backbone.name": CROSS_ENCODER,
            "data.validation_share": 0,
        },
        "fit, a column beside MiniLM": {"model.backbone.name": QUICK_BACKBONE, "data.features": ["judge"]},
        "fit, the checkpoint frozen, without its head": {"model.backbone.name": CROSS_ENCODER}
        | {"model.backbone.frozen": 1, "model.backbone.keep_head": False},
    }.items():
        settings |= QUIET | {"data.path": train}
        runs[name] = hetrlhf.fit("conf/reward/pooled.yaml", settings, run_dir=folder / name).run_dir
    return {name: hetrlhf.evaluate(run, test)["accuracy"] for name, run in runs.items()}


def round_trip(rows: list[dict[str, Any]], backbone: str, folder: Path) -> list[float]:
    """The test log loss of a fine-tuned reward, and of a fit from its export at a rate of zero."""
    data = QUIET | {"data.path": [row | {"split": ("train", "test")[at % 2]} for at, row in enumerate(rows)]}
    start = {"model.backbone.name": backbone, "model.optimizer.head_learning_rate": 0.3}
    first = hetrlhf.fit("conf/reward/pooled.yaml", data | start, run_dir=folder)
    still = {"model.optimizer.learning_rate": 0, "model.optimizer.head_learning_rate": 0}
    still |= {"model.backbone.name": hetrlhf.export(folder, folder / "export")}
    again = hetrlhf.fit("conf/reward/pooled.yaml", data | still, run_dir=folder / "again")
    return [each.metrics["test"]["log_loss"] for each in (first, again)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data/comparisons")
    parser.add_argument("--sets", nargs="*", choices=list(SETS), default=list(SETS))
    parser.add_argument("--labels", type=int, default=300)
    parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-135M", help="for the export")
    arguments = parser.parse_args()
    if not all((arguments.data / file).exists() for file, _ in SETS.values()):
        print(f"Skipped: {arguments.data} lacks the comparison files.")
        return
    print("| texts | labels | held-out pairs | way | accuracy |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.sets:
            file, pairs = SETS[name]
            rows = model_labelled(pairs(arguments.data / file, arguments.labels + HELD_OUT))
            train, test = rows[: arguments.labels], rows[arguments.labels :]
            for way, accuracy in accuracies(train, test, Path(folder) / name).items():
                print(f"| {name} | {len(train)} | {len(test)} | {way} | {accuracy:.1%} |", flush=True)
        rows = titled_pairs(arguments.data / SETS["summaries"][0], 120)
        own, again = round_trip(rows, arguments.backbone, Path(folder) / "exported")
    print(f"\nTest log loss: {own:.6f} as trained, and {again:.6f} from its export at a rate of zero.")


if __name__ == "__main__":
    main()

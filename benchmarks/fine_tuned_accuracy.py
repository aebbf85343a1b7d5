"""Test accuracy of conf/reward/shared.yaml against pooled.yaml, with the top layers trained.

python benchmarks/fine_tuned_accuracy.py [--data FOLDER] [--backbone NAME] [--max-steps N]
"""

import argparse
import tempfile
from pathlib import Path

import hetrlhf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data/comparisons")
    parser.add_argument("--backbone", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--max-steps", type=int, default=1000, help="-1 for the whole epoch")
    arguments = parser.parse_args()
    paths = sorted(arguments.data.glob("*.jsonl.gz"), key=lambda path: path.stat().st_size)
    if not paths:
        print(f"Skipped: {arguments.data} has no comparison files.")
        return

    print("| data | steps | pooled.yaml | shared.yaml |\n" + "| --- " * 4 + "|")
    for path in paths:
        settings = {
            "data.path": path,
            "model.backbone.name": arguments.backbone,
            "trainer.max_epochs": 1,
            "trainer.max_steps": arguments.max_steps,
            "trainer.enable_checkpointing": False,
            "trainer.enable_progress_bar": False,
        }
        cells = []
        for config in ("pooled", "shared"):
            with tempfile.TemporaryDirectory() as run_dir:
                metrics = hetrlhf.fit(f"conf/reward/{config}.yaml", settings, run_dir=run_dir).metrics
            cells.append(f"{100 * metrics['test']['accuracy']:.1f}")
        print(f"| {path.name.partition('.')[0]} | {metrics['steps']} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Reward training beside TRL's RewardTrainer: pairs a second and peak memory.

    python benchmarks/reward_speed.py [--data FOLDER] [--pairs N] [--workloads grouped single]

Each side runs alone in a fresh process, on the same rows, with the same layers frozen, the same precision
and no gradient clipping. The clock runs from the start of the first step to the end of an epoch; for
hetrlhf, to when its finished model is ready. Loading, tokenising and saving are left out on both sides.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

BACKBONE = "HuggingFaceTB/SmolLM2-135M"
FROZEN = 0.7
PAIRS_A_STEP = 8
MAX_LENGTH = 1024
# What the `hetrlhf` command asks of glibc for itself. Both sides get it.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
WORKLOADS = {"grouped": ("batch18.json", 3), "single": ("batch13.json", 1)}


def workload_rows(path: Path, one_a_post: bool, pairs: int | None) -> list[dict[str, str]]:
    """Rows in TRL's layout. A limit takes whole posts, so that the pairs a post stay as they are."""
    from hetrlhf.feedback.read import read_feedback
    from hetrlhf.feedback.records import group_indices

    feedback = read_feedback(path)
    rows: list[dict[str, str]] = []
    for group in group_indices(feedback.prompt):
        if pairs and len(rows) >= pairs:
            break
        for record in group[:1] if one_a_post else group:
            chosen, rejected = feedback.items[record][:: 1 if feedback.values[record, 0] else -1]
            rows.append(
                {
                    "prompt": feedback.prompts[feedback.prompt[record]],
                    "chosen": feedback.responses[chosen],
                    "rejected": feedback.responses[rejected],
                    "annotator": feedback.annotators[feedback.annotator[record]],
                    "split": "train",
                }
            )
    return rows


def bf16_is_native() -> bool:
    import torch

    return (
        torch.cuda.is_bf16_supported() if torch.cuda.is_available() else torch.cpu._is_avx512_bf16_supported()
    )


def time_trl(path: Path, epochs: int, overrides: dict[str, Any]) -> dict[str, Any]:
    import datasets
    import torch
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(BACKBONE)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        BACKBONE, num_labels=1, dtype=torch.float32, attn_implementation=overrides.pop("attention", "sdpa")
    )
    layers = model.model.layers
    for module in (model.model.embed_tokens, *layers[: int(FROZEN * len(layers))]):
        module.requires_grad_(False)
    # Rows sorted by length leave next to no padding.
    rows = sorted(
        json.loads(path.read_text()),
        key=lambda row: max(
            len(tokenizer(row["prompt"] + row[side]).input_ids) for side in ("chosen", "rejected")
        ),
    )
    marks = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

        on_epoch_end = on_train_begin

    settings = {
        "output_dir": str(path.parent / "trl"),
        # On a CPU, a pair at a time is faster and smaller than the whole step at once.
        "per_device_train_batch_size": PAIRS_A_STEP if torch.cuda.is_available() else 1,
        "gradient_accumulation_steps": 1 if torch.cuda.is_available() else PAIRS_A_STEP,
        "num_train_epochs": epochs,
        "max_length": MAX_LENGTH,
        "bf16": bf16_is_native(),
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "optim": "adamw_torch_fused",
        "max_grad_norm": 0.0,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
    }
    trainer = trl.RewardTrainer(
        model,
        trl.RewardConfig(**settings | overrides),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Clock()],
    )
    trainer.train()
    return {"pairs": len(trainer.train_dataset), "steps": trainer.state.global_step, "marks": marks}


def time_hetrlhf(path: Path, epochs: int, model: str) -> dict[str, Any]:
    import lightning

    from hetrlhf.api.configuration import Configured

    marks = []

    class Clock(lightning.Callback):
        def on_train_start(self, *_: Any) -> None:
            marks.append(time.perf_counter())

    settings = {
        "data": {"path": path, "batch_size": PAIRS_A_STEP},
        "model.backbone": {"name": BACKBONE, "frozen": FROZEN, "max_length": MAX_LENGTH},
        "trainer": {"max_epochs": epochs, "enable_checkpointing": False},
        "run_dir": path.parent / "run",
    }
    configured = Configured.of([f"conf/reward/{model}.yaml"], settings)
    trainer, module = configured.trainer, configured.model
    trainer.callbacks.append(Clock())
    trainer.fit(module, datamodule=configured.datamodule)
    marks.append(time.perf_counter())
    return {"pairs": module.counts["train_records"], "steps": trainer.global_step, "marks": marks}


def in_fresh_process(
    side: str, rows: list[dict[str, str]], epochs: int, overrides: str = "{}"
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.json"
        path.write_text(json.dumps(rows))
        command = [sys.executable, __file__, "--worker", side, str(path), str(epochs), "--trl", overrides]
        done = subprocess.run(
            command,
            env=os.environ | {"HETRLHF_CACHE": folder} | KEEP_FREED_MEMORY,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise SystemExit(done.stderr[-3000:])
        return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data/tldr_openai")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--models", nargs="*", default=["pooled", "shared", "clustered"])
    parser.add_argument("--pairs", type=int, help="about this many pairs a workload (default: every row)")
    parser.add_argument("--epochs", type=int, help="at most this many epochs")
    parser.add_argument("--trl", default="{}", help="RewardConfig settings to try, and `attention`, as JSON")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        side, path, epochs = arguments.worker[0], Path(arguments.worker[1]), int(arguments.worker[2])
        timed = (
            time_trl(path, epochs, json.loads(arguments.trl))
            if side == "trl"
            else time_hetrlhf(path, epochs, side)
        )
        print(
            "\n" + json.dumps(timed | {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20})
        )
        return
    if not arguments.data.is_dir():
        print(
            f"Skipped: {arguments.data} is absent; pass --data, a folder with batch13.json and batch18.json."
        )
        return

    print("| workload | epochs | trainer | pairs | steps | seconds | pairs/s | against TRL | peak GB |")
    print("| --- " * 9 + "|")
    for workload in arguments.workloads:
        file, longest = WORKLOADS[workload]
        longest = min(longest, arguments.epochs or longest)
        rows = workload_rows(arguments.data / file, workload == "single", arguments.pairs)
        trl = in_fresh_process("trl", rows, longest, arguments.trl)
        for epochs in sorted({1, longest}):
            # TRL does nothing after an epoch, so its first epoch is its one-epoch run.
            runs = {
                "TRL": trl | {"marks": trl["marks"][: epochs + 1], "steps": trl["steps"] * epochs // longest}
            }
            runs |= {model: in_fresh_process(model, rows, epochs) for model in arguments.models}
            rates = {
                name: run["pairs"] * epochs / (run["marks"][-1] - run["marks"][0])
                for name, run in runs.items()
            }
            for name, run in runs.items():
                print(
                    f"| {workload} | {epochs} | {name} | {run['pairs']} | {run['steps']} "
                    f"| {run['marks'][-1] - run['marks'][0]:.1f} | {rates[name]:.2f} "
                    f"| {rates[name] / rates['TRL']:.1f}x | {run['peak_gb']:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()

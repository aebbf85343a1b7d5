"""On one GPU, beside the peers, on random Llama shapes: reward training, DPO, scoring and sampling.

    python benchmarks/gpu_speed.py [--shapes 1B 8B] [--jobs reward dpo score sample] [--steps 8 64]

Both sides take the same TL;DR rows, in bfloat16, with the same layers frozen and the same pairs in a step.
The peer gets rows sorted by length, its frozen matrices in bfloat16, and the best of the pass sizes that fit.
The sides take turns in one process, and a rate is the median of `--repeats` runs. The clock leaves out
loading and saving; for training it runs from the first step until the finished model is ready.
No model is downloaded, only a tokenizer. `--shapes tiny --pairs 8` tries the script out, also on a CPU.
"""

import argparse
import gc
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import lightning
import torch
import transformers
import trl
from policy_speed import NEW_TOKENS, trl_settings
from reward_speed import BACKBONE, FROZEN, MAX_LENGTH, WORKLOADS, workload_rows

from hetrlhf.api.configuration import Configured
from hetrlhf.api.sampling_options import open_policy
from hetrlhf.api.training_run import staying_on_device
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.policy.sampling import sample
from hetrlhf.runtime.devices import chosen_device, working_on

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
SHAPES = {
    "tiny": (64, 128, 4, 8, 49_152),
    "1B": (2048, 8192, 16, 32, 128_256),
    "8B": (4096, 14_336, 32, 32, 128_256),
}
SAMPLES = 16
DEVICE = chosen_device()
ON_GPU = DEVICE.type == "cuda"


@dataclass(frozen=True)
class Task:
    model: str
    rows: list[dict[str, str]]
    step: int
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def prompts(self) -> list[str]:
        """For sampling: a quarter as many as there are pairs."""
        return list(dict.fromkeys(row["prompt"] for row in self.rows))[: len(self.rows) // 4]


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def write_model(shape: str, tokenizer: Any, folder: str) -> None:
    sizes = dict(zip(SIZES, SHAPES[shape], strict=True))
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 2, "max_position_embeddings": 8192}
    config = transformers.LlamaConfig(
        **sizes, **ids, num_key_value_heads=8, tie_word_embeddings=shape != "8B"
    )
    torch.manual_seed(0)
    with DEVICE:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def stock(task: Task, kind: str, trains: bool) -> Any:
    """In bfloat16, but for the weights that train."""
    options = {"num_labels": 1} if kind == "SequenceClassification" else {}
    loader = getattr(transformers, f"AutoModelFor{kind}")
    model = loader.from_pretrained(
        task.model, dtype=torch.bfloat16, device_map=DEVICE, use_kernels=False, **options
    ).requires_grad_(False)
    layers, tied = model.model.layers, model.config.tie_word_embeddings
    top = [model.score] if options else [] if tied else [model.lm_head]
    for module in (*layers[int(FROZEN * len(layers)) :], model.model.norm, *top) if trains else ():
        module.float().requires_grad_()
    return model


def trl_training(job: str, task: Task, folder: Path, at_once: int) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.model)
    texts = [row["prompt"] + max(row["chosen"], row["rejected"], key=len) for row in task.rows]
    lengths = list(map(len, tokenizer(texts).input_ids))
    rows = [task.rows[at] for at in sorted(range(len(texts)), key=lengths.__getitem__)]
    settings = trl_settings(folder, task.step, at_once) | {"bf16": True, "disable_tqdm": True}
    settings |= {"max_length": MAX_LENGTH, "train_sampling_strategy": "sequential"}
    marks = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            marks.append(now())

        on_epoch_end = on_train_begin

    common = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    if job == "reward":
        trainer = trl.RewardTrainer(
            stock(task, "SequenceClassification", True), trl.RewardConfig(**settings), **common
        )
    else:
        models = stock(task, "CausalLM", True), stock(task, "CausalLM", False)
        trainer = trl.DPOTrainer(*models, trl.DPOConfig(**settings), **common)
    trainer.add_callback(Clock())
    trainer.train()
    return marks[-1] - marks[0]


def our_training(config: str, task: Task, folder: Path) -> float:
    (folder / "rows.json").write_text(json.dumps(task.rows))
    settings = {
        "data": {"path": folder / "rows.json", "batch_size": task.step},
        "model.backbone": {"name": task.model, "frozen": FROZEN, "max_length": MAX_LENGTH},
        "trainer": {"enable_checkpointing": False, "logger": False, "devices": 1, "precision": "bf16-mixed"},
        "run_dir": folder / "run",
    }
    configured, marks = Configured.of([f"conf/{config}.yaml"], settings | task.settings), []

    class Clock(lightning.Callback):
        def on_train_start(self, *_: Any) -> None:
            marks.append(now())

    configured.trainer.callbacks.append(Clock())
    with staying_on_device(configured.model, configured.trainer):
        configured.trainer.fit(configured.model, datamodule=configured.datamodule)
    return now() - marks[0]


@torch.inference_mode()
def stock_scoring(task: Task, folder: Path, at_once: int) -> float:
    """Each distinct text once."""
    model = stock(task, "SequenceClassification", False)
    tokenizer, started = transformers.AutoTokenizer.from_pretrained(task.model), now()
    texts = {row["prompt"] + row[side] for row in task.rows for side in ("chosen", "rejected")}
    encoded = sorted(tokenizer(list(texts)).input_ids, key=len)
    for at in range(0, len(encoded), 4 * at_once):
        # Padding on the right needs no mask, which lets attention take its fastest kernel.
        padded = tokenizer.pad({"input_ids": encoded[at : at + 4 * at_once]}, return_tensors="pt")
        model(padded.input_ids.to(DEVICE), use_cache=False)
    return now() - started


def our_scoring(task: Task, folder: Path) -> float:
    with working_on(DEVICE):
        backbone = Backbone(BackboneConfig(task.model, FROZEN, max_length=MAX_LENGTH)).place("bf16").freeze()
    started = now()
    backbone.represent(read_feedback(task.rows))
    return now() - started


@torch.inference_mode()
def stock_sampling(task: Task, folder: Path, at_once: int) -> float:
    model = stock(task, "CausalLM", False)
    tokenizer, started = transformers.AutoTokenizer.from_pretrained(task.model, padding_side="left"), now()
    prompts = sorted(task.prompts, key=len)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    for at in range(0, len(prompts), at_once):
        inputs = tokenizer(prompts[at : at + at_once], padding=True, return_tensors="pt").to(DEVICE)
        drawn = model.generate(**inputs, do_sample=True, top_k=0, num_return_sequences=SAMPLES, **lengths)
        tokenizer.batch_decode(drawn[:, -NEW_TOKENS:])
    return now() - started


def our_sampling(task: Task, folder: Path) -> float:
    policy = open_policy(task.model, "bf16")
    policy.text.stops, started = [], now()
    sample(policy, task.prompts, SAMPLES, NEW_TOKENS, [[at] for at in range(len(task.prompts))])
    return now() - started


JOBS: dict[str, tuple[Callable[..., float], Callable[..., float]]] = {
    "reward": (partial(trl_training, "reward"), partial(our_training, "reward/pooled")),
    "dpo": (partial(trl_training, "dpo"), partial(our_training, "policy/dpo")),
    "score": (stock_scoring, our_scoring),
    "sample": (stock_sampling, our_sampling),
}


def measured(side: Callable[..., float], task: Task, *arguments: int) -> tuple[float, float]:
    """Seconds, which are infinite if it ran out of memory, and peak GB. The cache starts empty."""
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        os.environ["HETRLHF_CACHE"] = folder
        try:
            seconds = side(task, Path(folder), *arguments)
        except torch.OutOfMemoryError:
            seconds = math.inf
    return seconds, torch.cuda.max_memory_allocated() / 1e9 if ON_GPU else math.nan


def compared(job: str, task: Task, sizes: list[int], repeats: int) -> str:
    """The table's cells from the peer's pass size on."""
    peer, ours = JOBS[job]
    first = {size: measured(peer, task, size) for size in dict.fromkeys(min(n, task.step) for n in sizes)}
    best = min(first, key=first.__getitem__)
    runs = [(first[best], measured(ours, task))]
    runs += [(measured(peer, task, best), measured(ours, task)) for _ in range(repeats - 1)]
    work = len(task.prompts) * SAMPLES if job == "sample" else len(task.rows)
    medians = [statistics.median_high(side) for side in zip(*runs, strict=True)]
    cells = " | ".join(f"{work / seconds:.1f} | {peak:.0f}" for seconds, peak in medians)
    return f"{best} | {work} | {cells} | {medians[0][0] / medians[1][0]:.1f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1B", "8B"])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", nargs="+", type=int, default=[8, 64], help="pairs in a step")
    parser.add_argument("--at_once", nargs="+", type=int, default=[8, 16], help="the peer's pass sizes")
    parser.add_argument("--pairs", type=int, default=640, help="about this many a workload")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data/tldr_openai")
    parser.add_argument("--tokenizer", default=BACKBONE, help="a hub name or a folder")
    options = parser.parse_args()
    if not options.data.is_dir():
        return print(f"Skipped: {options.data} is absent; pass --data, a folder with OpenAI's TL;DR batches.")
    if not ON_GPU and options.shapes != ["tiny"]:
        return print("Skipped: there is no GPU; only --shapes tiny runs on a CPU.")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer, pad_token="<|im_end|>")
    rows = {
        name: workload_rows(options.data / WORKLOADS[name][0], name == "single", options.pairs)
        for name in options.workloads
    }
    versions = ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, transformers, trl))
    print(f"On {torch.cuda.get_device_name() if ON_GPU else 'a CPU'}, with {versions}.\n")
    print("| shape | job | workload | step | peer's pass | work | peer's rate | GB | our rate | GB | ratio |")
    print("| --- " * 11 + "|")
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as model:
            write_model(shape, tokenizer, model)
            for job in options.jobs:
                trains = job in ("reward", "dpo")
                for workload in list(rows)[-1:] if job == "sample" else rows:
                    for step in options.steps if trains else [max(options.at_once)]:
                        task = Task(model, rows[workload], step)
                        cells = compared(job, task, options.at_once, options.repeats)
                        print(
                            f"| {shape} | {job} | {workload} | {step if trains else '-'} | {cells} |",
                            flush=True,
                        )


if __name__ == "__main__":
    main()

"""Beside TRL and transformers: reward training, DPO, scoring and sampling, on a GPU or a CPU.

    python benchmarks/speed.py [--shapes 1B 8B] [--jobs reward dpo score sample] [--steps 8 64]

A CPU runs SmolLM2-135M on TL;DR. A GPU runs Llama shapes with random weights on made-up words, offline.
Both sides take the rows in the same precision, with the same layers frozen and the same pairs in a step.
The peer gets rows sorted by length, its frozen matrices in that precision, and its best pass size.
The sides take turns, and a rate is the median of `--repeats` runs. The clock leaves out loading and saving;
for training it runs from the first step until the finished model is ready.

"Of the limit" is the arithmetic that the job cannot avoid, over what this machine's fastest matrix product
does in our time. "At most" is the ratio that a program at that limit would reach.
"""

import argparse
import gc
import json
import math
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import lightning
import tokenizers
import torch
import transformers
import trl
from limits import fastest_rate, least_flops
from policy_speed import NEW_TOKENS, trl_settings
from workloads import BACKBONE, FROZEN, MAX_LENGTH, WORDS, WORKLOADS, bf16_is_native, workload

from hetrlhf.api.configuration import Configured
from hetrlhf.api.sampling_options import open_policy
from hetrlhf.api.training_run import staying_on_device
from hetrlhf.cli import heap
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
_PADDING = "<|im_end|>"  # token 2, in SmolLM2 too
DEVICE = chosen_device()
ON_GPU = DEVICE.type == "cuda"
BF16 = bf16_is_native()
DTYPE, PRECISION = (torch.bfloat16, "bf16") if BF16 else (torch.float32, "fp32")


@dataclass(frozen=True)
class Task:
    model: str
    rows: list[dict[str, str]]
    step: int
    frozen: float = FROZEN
    epochs: int = 1
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def prompts(self) -> list[str]:
        """For sampling: a quarter as many as there are pairs."""
        return list(dict.fromkeys(row["prompt"] for row in self.rows))[: len(self.rows) // 4]


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def write_model(shape: str, folder: str) -> None:
    sizes = dict(zip(SIZES, SHAPES[shape], strict=True))
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 2, "max_position_embeddings": 8192}
    config = transformers.LlamaConfig(
        **sizes, **ids, num_key_value_heads=8, tie_word_embeddings=shape != "8B"
    )
    torch.manual_seed(0)
    with DEVICE:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    numbers = {word: at for at, word in enumerate(["<end>", "<unknown>", _PADDING, *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)


def tokenizer_of(model: str, **options: Any) -> Any:
    return transformers.AutoTokenizer.from_pretrained(model, pad_token=_PADDING, **options)


def stock(task: Task, kind: str, trains: bool) -> Any:
    """In `DTYPE`, but for the weights that train."""
    options = {"num_labels": 1, "pad_token_id": 2} if kind == "SequenceClassification" else {}
    loader = getattr(transformers, f"AutoModelFor{kind}")
    model = loader.from_pretrained(
        task.model, dtype=DTYPE, device_map=DEVICE, use_kernels=False, **options
    ).requires_grad_(False)
    layers, tied = model.model.layers, model.config.tie_word_embeddings
    top = [model.score] if options else [] if tied else [model.lm_head]
    trained = (*layers[int(task.frozen * len(layers)) :], model.model.norm, *top) if task.frozen else [model]
    for module in trained if trains else ():
        module.float().requires_grad_()
    return model


def trl_training(job: str, task: Task, folder: Path, at_once: int) -> float:
    tokenizer = tokenizer_of(task.model)
    texts = [row["prompt"] + max(row["chosen"], row["rejected"], key=len) for row in task.rows]
    lengths = list(map(len, tokenizer(texts).input_ids))
    rows = [task.rows[at] for at in sorted(range(len(texts)), key=lengths.__getitem__)]
    settings = trl_settings(folder, task.step, at_once) | {"disable_tqdm": True}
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
        "model.backbone": {"name": task.model, "frozen": task.frozen, "max_length": MAX_LENGTH},
        "trainer": {"enable_checkpointing": False, "logger": False, "devices": 1, "max_epochs": task.epochs},
        "run_dir": folder / "run",
    }
    configured, marks = Configured.of([f"conf/{config}.yaml"], settings | task.settings), []

    class Clock(lightning.Callback):
        def on_train_start(self, *_: Any) -> None:
            marks.append(now())

    configured.trainer.callbacks.append(Clock())
    with staying_on_device(configured.model, configured.trainer):
        configured.trainer.fit(configured.model, datamodule=configured.datamodule)
    return (now() - marks[0]) / task.epochs


@torch.inference_mode()
def stock_scoring(task: Task, folder: Path, at_once: int) -> float:
    """Each distinct text once."""
    model = stock(task, "SequenceClassification", False)
    tokenizer, started = tokenizer_of(task.model), now()
    texts = {row["prompt"] + row[side] for row in task.rows for side in ("chosen", "rejected")}
    encoded = sorted(tokenizer(list(texts)).input_ids, key=len)
    for at in range(0, len(encoded), 4 * at_once):
        # Padding on the right needs no mask, which lets attention take its fastest kernel.
        padded = tokenizer.pad({"input_ids": encoded[at : at + 4 * at_once]}, return_tensors="pt")
        model(padded.input_ids.to(DEVICE), use_cache=False)
    return now() - started


def our_scoring(task: Task, folder: Path) -> float:
    with working_on(DEVICE):
        backbone = (
            Backbone(BackboneConfig(task.model, FROZEN, max_length=MAX_LENGTH)).place(PRECISION).freeze()
        )
    started = now()
    backbone.represent(read_feedback(task.rows))
    return now() - started


@torch.inference_mode()
def stock_sampling(task: Task, folder: Path, at_once: int) -> float:
    model = stock(task, "CausalLM", False)
    tokenizer, started = tokenizer_of(task.model, padding_side="left"), now()
    prompts = sorted(task.prompts, key=len)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    for at in range(0, len(prompts), at_once):
        inputs = tokenizer(prompts[at : at + at_once], padding=True, return_tensors="pt").to(DEVICE)
        drawn = model.generate(**inputs, do_sample=True, top_k=0, num_return_sequences=SAMPLES, **lengths)
        tokenizer.batch_decode(drawn[:, -NEW_TOKENS:])
    return now() - started


def our_sampling(task: Task, folder: Path) -> float:
    policy = open_policy(task.model, PRECISION)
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
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, (torch.cuda.max_memory_allocated() if ON_GPU else resident) / 1e9


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """On a CPU, in a process of its own, so that the peak memory is its own too."""
    if ON_GPU:
        return function(*arguments)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), heap.keep_freed_memory) as pool:
        return pool.submit(function, *arguments).result()


def compared(job: str, task: Task, options: argparse.Namespace, flops_a_second: float) -> str:
    """The table's cells from the peer's pass size on."""
    peer, ours = JOBS[job]
    peer_task, trains = task, job in ("reward", "dpo")
    if trains:
        # TRL shares nothing between pairs, so its rate shows on a sample that spans their lengths.
        rows = sorted(task.rows, key=lambda row: len(row["prompt"] + row["chosen"] + row["rejected"]))
        kept = min(max(options.peer_pairs, task.step), len(rows))
        peer_task = replace(task, rows=[rows[int((at + 0.5) * len(rows) / kept)] for at in range(kept)])
    sizes = dict.fromkeys(min(size, task.step) for size in options.at_once)
    first = {size: alone(measured, peer, peer_task, size) for size in sizes}
    best = min(first, key=first.__getitem__)
    runs = [(first[best], alone(measured, ours, task))]
    for _ in range(options.repeats - 1):
        runs.append((alone(measured, peer, peer_task, best), alone(measured, ours, task)))
    (peer_seconds, peer_peak), (seconds, peak) = map(statistics.median_high, zip(*runs, strict=True))
    peer_seconds *= len(task.rows) / len(peer_task.rows)
    work = len(task.prompts) * SAMPLES if job == "sample" else len(task.rows)
    cells = (
        f"{best} | {work} | {work / peer_seconds:.2f} | {peer_peak:.1f} | {work / seconds:.2f} | {peak:.1f}"
    )
    if job == "sample":  # bound by memory traffic, not by arithmetic
        return f"{cells} | {peer_seconds / seconds:.1f}x | - | -"
    least = alone(least_flops, job, task.model, task.rows, task.frozen, task.epochs) / flops_a_second
    return f"{cells} | {peer_seconds / seconds:.1f}x | {least / seconds:.0%} | {peer_seconds / least:.1f}x"


def parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--shapes", nargs="+", default=["1B"] if ON_GPU else [BACKBONE], help="of tiny, 1B, 8B, or models")
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--steps", nargs="+", type=int, default=[8, 64] if ON_GPU else [8], help="pairs in a step")
    add("--at_once", nargs="+", type=int, default=[8, 16] if ON_GPU else [1], help="the peer's pass sizes")
    add("--pairs", type=int, default=640 if ON_GPU else 96, help="about this many a workload")
    add("--peer_pairs", type=int, default=192 if ON_GPU else 16, help="of those, for TRL")
    add("--frozen", type=float, default=FROZEN)
    add("--epochs", type=int, default=1, help="ours; TRL's rate is the same in every epoch")
    add("--repeats", type=int, default=3)
    add("--data", type=Path, default=Path(__file__).parents[2] / "shared/data/tldr_openai")
    return parser.parse_args()


def main() -> None:
    options = parsed()
    if not options.data.is_dir() and set(options.shapes) - SHAPES.keys():
        return print(f"Skipped: {options.data} is absent; pass --data, a folder with OpenAI's TL;DR batches.")
    rate = alone(fastest_rate, DEVICE, DTYPE)
    versions = ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, transformers, trl))
    machine = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU cores"
    print(f"On {machine}, which multiplied {PRECISION} at {rate / 1e9:,.0f} GFLOP/s, with {versions}.\n")
    print(
        "| shape | job | workload | step | peer's pass | work | peer's rate | GB | our rate | GB | ratio ",
        end="",
    )
    print("| of the limit | at most |\n" + "| --- " * 13 + "|")
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as folder:
            model, data = (folder, None) if shape in SHAPES else (shape, options.data)
            rows = {name: workload(name, data, options.pairs) for name in options.workloads}
            if shape in SHAPES:
                alone(write_model, shape, folder)
            for job in options.jobs:
                trains = job in ("reward", "dpo")
                for name in list(rows)[-1:] if job == "sample" else rows:
                    for step in options.steps if trains else [max(options.at_once)]:
                        task = Task(model, rows[name], step, options.frozen, options.epochs if trains else 1)
                        cells = compared(job, task, options, rate)
                        print(
                            f"| {shape} | {job} | {name} | {step if trains else '-'} | {cells} |",
                            flush=True,
                        )


if __name__ == "__main__":
    main()

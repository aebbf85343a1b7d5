"""Policies beside their peers, on SmolLM2-135M and TL;DR posts: a rate, and peak memory.

    python benchmarks/policy_speed.py [JOB ...] [--data FOLDER] [--ppo_python PYTHON]

Each side runs alone in a fresh process with an empty cache, on the same rows, at the same precision, with
the same layers frozen and the same step size. Loading and saving are left out on both sides.

TRL has had no PPO since 0.29, so that job needs --ppo_python: the interpreter of an environment with
trl==0.29.1. Responses are held to one length on both sides, by ignoring stop tokens.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from workloads import (
    BACKBONE,
    FROZEN,
    KEEP_FREED_MEMORY,
    MAX_LENGTH,
    PAIRS_A_STEP,
    bf16_is_native,
    workload_rows,
)

NEW_TOKENS = 48
BEST_OF = 16
EPISODES_A_ROLLOUT = 16
PPO_EPOCHS = 2

Rows = list[dict[str, str]]


def fit_ours(config: str, rows: Rows, folder: Path, settings: dict[str, Any]) -> float:
    import lightning

    from hetrlhf.api.configuration import Configured

    (folder / "rows.json").write_text(json.dumps(rows))
    common = {"data.path": folder / "rows.json", "data.batch_size": PAIRS_A_STEP, "run_dir": folder / "run"}
    common |= {"model.backbone.name": BACKBONE, "model.backbone.max_length": MAX_LENGTH}
    common |= {"trainer.enable_checkpointing": False, "trainer.logger": False, "trainer.max_epochs": 1}
    configured = Configured.of([f"conf/policy/{config}.yaml"], common | settings)
    marks = []

    class Clock(lightning.Callback):
        def on_train_start(self, _trainer: Any, module: Any) -> None:
            module.policy.text.stops = []
            marks.append(time.perf_counter())

    configured.trainer.callbacks.append(Clock())
    configured.trainer.fit(configured.model, datamodule=configured.datamodule)
    return time.perf_counter() - marks[0]


def our_lora_dpo(rows: Rows, folder: Path) -> float:
    return fit_ours("dpo", rows, folder, {"model.backbone.frozen": FROZEN, "model.backbone.lora_rank": 16})


def our_cluster_dpo(rows: Rows, folder: Path) -> float:
    settings = {"model.backbone.frozen": FROZEN, "model.backbone.lora_rank": 16, "model.clusters": 4}
    return fit_ours("cluster_dpo", rows, folder, settings)


def our_ppo(rows: Rows, folder: Path, samples: int) -> float:
    settings = {"model.reward.run": untrained_reward(folder), "model.backbone.frozen": FROZEN}
    settings |= {"model.rollout.samples": samples, "model.rollout.max_new_tokens": NEW_TOKENS}
    settings |= {"model.update.epochs": PPO_EPOCHS, "data.batch_size": EPISODES_A_ROLLOUT // samples}
    return fit_ours("ppo", rows, folder, settings)


def our_best_of(rows: Rows, folder: Path) -> float:
    import hetrlhf
    from hetrlhf.api.opening import open_run
    from hetrlhf.api.sampling_options import open_policy

    policy, reward = open_policy(BACKBONE, None), open_run(untrained_reward(folder), None, cached=False)
    policy.text.stops = []
    started = time.perf_counter()
    hetrlhf.generate(policy, rows, reward=reward, best_of=BEST_OF, max_new_tokens=NEW_TOKENS)
    return time.perf_counter() - started


def untrained_reward(folder: Path) -> Path:
    from hetrlhf.models.backbone import Backbone, BackboneConfig
    from hetrlhf.models.linear_head import LinearHead
    from hetrlhf.models.reward import RewardModel
    from hetrlhf.runs.folder import save

    backbone = Backbone(BackboneConfig(BACKBONE, FROZEN))
    save(RewardModel(backbone, LinearHead(backbone.width, 1), "population", ["everyone"], {}), folder / "rm")
    return folder / "rm"


def stock(kind: str, frozen: float) -> Any:
    """A causal model or a classifier. One that is wholly frozen is kept in bf16, which is faster."""
    import torch
    import transformers

    dtype = torch.bfloat16 if frozen == 1 and bf16_is_native() else torch.float32
    options = {"num_labels": 1, "pad_token_id": 2} if kind == "SequenceClassification" else {}
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(BACKBONE, dtype=dtype, **options)
    layers = model.model.layers
    for module in (model.model.embed_tokens, *layers[: int(frozen * len(layers))]) if frozen else ():
        module.requires_grad_(False)
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def stock_tokenizer(**options: Any) -> Any:
    import transformers

    return transformers.AutoTokenizer.from_pretrained(BACKBONE, pad_token="<|im_end|>", **options)


def trl_settings(folder: Path, step: int, at_once: int | None) -> dict[str, Any]:
    import torch

    # On a CPU, small passes are faster than the whole step at once.
    at_once = at_once or (step if torch.cuda.is_available() else 1)
    return {
        "output_dir": str(folder / "trl"),
        "per_device_train_batch_size": at_once,
        "gradient_accumulation_steps": step // at_once,
        "num_train_epochs": 1,
        "bf16": bf16_is_native(),
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "max_grad_norm": 0.0,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
    }


def trl_ppo(rows: Rows, folder: Path, samples: int, at_once: int | None = None, **settings: Any) -> float:
    import datasets
    from trl.experimental import ppo

    tokenizer = stock_tokenizer(padding_side="left")
    prompts = sorted((tokenizer(row["prompt"]).input_ids for row in rows for _ in range(samples)), key=len)
    own = {"num_ppo_epochs": PPO_EPOCHS, "response_length": NEW_TOKENS, "temperature": 1.0}
    own |= {"num_sample_generations": 0, "local_rollout_forward_batch_size": EPISODES_A_ROLLOUT}
    dataset = datasets.Dataset.from_dict({"input_ids": prompts})
    trainer = ppo.PPOTrainer(
        ppo.PPOConfig(**trl_settings(folder, EPISODES_A_ROLLOUT, at_once) | own | settings),
        tokenizer,
        stock("CausalLM", FROZEN),
        stock("CausalLM", 1),
        stock("SequenceClassification", 1),
        dataset,
        stock("SequenceClassification", FROZEN),
        eval_dataset=dataset,
    )
    # Its loader shuffles, which pads every prompt to the longest; in order of length there is less padding.
    batches = [prompts[at : at + EPISODES_A_ROLLOUT] for at in range(0, len(prompts), EPISODES_A_ROLLOUT)]
    trainer.dataloader = [tokenizer.pad({"input_ids": batch}, return_tensors="pt") for batch in batches]
    started = time.perf_counter()
    trainer.train()
    return time.perf_counter() - started


def stock_best_of(rows: Rows, folder: Path, at_once: int = 4) -> float:
    import torch

    tokenizer, model, reward_model = (
        stock_tokenizer(),
        stock("CausalLM", 1),
        stock("SequenceClassification", 1),
    )
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    started = time.perf_counter()
    with torch.inference_mode():
        for row in rows:
            inputs = tokenizer(row["prompt"], return_tensors="pt").to(model.device)
            drawn = model.generate(**inputs, do_sample=True, top_k=0, num_return_sequences=BEST_OF, **lengths)
            scores = torch.cat([reward_model(part, use_cache=False).logits for part in drawn.split(at_once)])
            tokenizer.decode(drawn[scores.argmax()])
    return time.perf_counter() - started


class Job(NamedTuple):
    file: str
    rows: int
    unit: str
    ours: Callable[..., float]
    peer: Callable[..., float]
    samples: int | None = None


JOBS = {
    "cluster_dpo": Job("batch18.json", 256, "pairs", our_cluster_dpo, our_lora_dpo),
    "ppo_4": Job("batch13.json", 4, "episodes", our_ppo, trl_ppo, samples=4),
    "ppo_1": Job("batch13.json", 16, "episodes", our_ppo, trl_ppo, samples=1),
    "best_of": Job("batch13.json", 4, "prompts", our_best_of, stock_best_of),
}


def in_fresh_process(python: str, side: Callable[..., float], rows: Rows, settings: dict) -> list[float]:
    """Seconds, and peak GB."""
    with tempfile.TemporaryDirectory() as folder:
        task = json.dumps([side.__name__, rows, folder, settings])
        environment = os.environ | {"HETRLHF_CACHE": folder} | KEEP_FREED_MEMORY
        command = [python, __file__, "--worker"]
        done = subprocess.run(command, input=task, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data/tldr_openai")
    parser.add_argument("--ppo_python", help="an interpreter with trl==0.29.1")
    parser.add_argument("--rows", type=int, help="about this many pairs or prompts")
    parser.add_argument("--sides", nargs="+", choices=("ours", "peer"), default=["peer", "ours"])
    parser.add_argument("--peer", type=json.loads, default={}, help="peer settings to try, and at_once")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        side, rows, folder, settings = json.load(sys.stdin)
        seconds = globals()[side](rows, Path(folder), **settings)
        print("\n" + json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20]))
        return
    if not arguments.data.is_dir():
        print(f"Skipped: {arguments.data} is absent; pass --data, a folder with OpenAI's TL;DR batches.")
        return

    print("| job | side | work | seconds | a second | against the peer | peak GB |\n" + "| --- " * 7 + "|")
    for name in arguments.jobs or JOBS:
        job = JOBS[name]
        if job.peer is trl_ppo and not arguments.ppo_python and "peer" in arguments.sides:
            print(f"Skipped {name}: it needs --ppo_python.")
            continue
        rows = workload_rows(
            arguments.data / job.file, job.file == "batch13.json", arguments.rows or job.rows
        )
        work, peer_seconds = len(rows) * (job.samples or 1), None
        for side in arguments.sides:
            function = getattr(job, side)
            python = arguments.ppo_python if function is trl_ppo else sys.executable
            settings = ({"samples": job.samples} if job.samples else {}) | (
                arguments.peer if side == "peer" else {}
            )
            seconds, peak = in_fresh_process(python, function, rows, settings)
            peer_seconds = seconds if side == "peer" else peer_seconds
            ratio = f"{peer_seconds / seconds:.2f}x" if peer_seconds else "-"
            figures = f"{work} {job.unit} | {seconds:.1f} | {work / seconds:.2f} | {ratio} | {peak:.1f}"
            print(f"| {name} | {function.__name__} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

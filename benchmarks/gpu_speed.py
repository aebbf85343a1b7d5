"""On one GPU: attention kernels, then reward training and DPO beside TRL, on random Llama shapes.

    python benchmarks/gpu_speed.py [--shapes 1B 8B] [--data FOLDER] [--frozen 0.7]

The sides are those of reward_speed.py and policy_speed.py, each alone in a fresh process with an empty cache
and the same layers frozen. TRL gets its fastest pass size that fits. The weights are random, so no model is
downloaded; the tokenizer is SmolLM2's. `--shapes tiny --pairs 8` tries the script out, also on a CPU.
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
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import reward_speed
import torch
import transformers
from reward_speed import PAIRS_A_STEP, WORKLOADS, bf16_is_native, workload_rows
from torch import Tensor

from hetrlhf.feedback.read import read_feedback
from hetrlhf.runtime import attention
from hetrlhf.runtime.packing import make_packs
from hetrlhf.runtime.tokens import TextEncoder

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
SHAPES = {
    "tiny": (64, 128, 4, 8, 49_152),
    "1B": (2048, 8192, 16, 32, 128_256),
    "8B": (4096, 14_336, 32, 32, 128_256),
}
TARGETS = {"grouped": 8, "single": 2}
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
PASS_TOKENS = 4096 if ON_GPU else 1024
REPEATS = 20 if ON_GPU else 1

Rows = list[dict[str, str]]
Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]


def llama_config(shape: str) -> Any:
    sizes = dict(zip(SIZES, SHAPES[shape], strict=True))
    ids = {"bos_token_id": 0, "eos_token_id": 0, "max_position_embeddings": 8192}
    return transformers.LlamaConfig(**sizes, **ids, num_key_value_heads=8, tie_word_embeddings=shape != "8B")


def write_model(shape: str, tokenizer: Any, folder: Path) -> None:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(llama_config(shape), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def sdpa_in_tiles(visible: Tensor, dtype: torch.dtype, size: int) -> Kernel:
    """The package's own attention. On a GPU it takes the whole row as one tile."""
    layer = torch.nn.Linear(1, 1)
    mask: Any = attention.block_mask(visible, dtype, None, layer)
    with mock.patch.object(attention, "_CPU_TILE", size):
        mask.tiling.tiles = [tile._replace(mask=tile.mask.to(DEVICE)) for tile in mask.tiling.tiles]
    return lambda *inputs: attention.tiled_attention(layer, *inputs, mask)[0]


def flex(visible: Tensor) -> Kernel:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    seen, compiled = visible.to(DEVICE), torch.compile(flex_attention)
    blocks = create_block_mask(lambda _b, _h, query, key: seen[query, key], None, None, *seen.shape, DEVICE)
    return lambda *inputs: compiled(*inputs, block_mask=blocks, enable_gqa=True).transpose(1, 2)


def compare_kernels(shape: str, workload: str, rows: Rows, tokenizer: Any) -> None:
    """One layer's attention, forward and backward, on the workload's first full pass."""
    items = TextEncoder(tokenizer, 1024, causal=True, read_prompt=True).encode(read_feedback(rows))
    visible, config = make_packs(items, PASS_TOKENS, packed=True)[0].visibility(), llama_config(shape)
    dtype = torch.bfloat16 if bf16_is_native() else torch.float32
    inputs = [
        torch.randn(1, heads, len(visible), config.head_dim, dtype=dtype, device=DEVICE, requires_grad=True)
        for heads in (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
    ]
    kernels = {"SDPA, one tile": sdpa_in_tiles(visible, dtype, len(visible))}
    kernels |= {f"SDPA, tiles of {size}": sdpa_in_tiles(visible, dtype, size) for size in (1024, 512, 256)}
    kernels |= {"FlexAttention": flex(visible)} if ON_GPU else {}  # it has no backward pass on a CPU
    expected = kernels["SDPA, one tile"](*inputs)
    for name, kernel in kernels.items():
        torch.testing.assert_close(kernel(*inputs), expected, atol=0.05, rtol=0.05)
        for _ in ("warm-up", "timed"):
            started = time.perf_counter()
            for _ in range(REPEATS):
                gradients = torch.autograd.grad(kernel(*inputs).sum(), inputs)
            gradients[0].sum().item()  # waits for the GPU
        milliseconds = 1000 * (time.perf_counter() - started) / REPEATS
        print(f"| {shape} | {workload} | {len(visible)} | {name} | {milliseconds:.2f} |", flush=True)


def seconds_of(job: str, rows: Rows, folder: Path, frozen: float, at_once: int | None) -> float:
    """An epoch of ours or, given the pairs `at_once` in a pass, of TRL's."""
    import policy_speed

    if job == "DPO" and at_once:
        stock = policy_speed.stock
        policy_speed.stock = lambda kind, share: stock(kind, max(share, frozen))
        return policy_speed.trl_dpo(rows, folder, at_once)
    if job == "DPO":
        return policy_speed.our_dpo(rows, folder, **{"model.backbone.frozen": frozen})
    (path := folder / "rows.json").write_text(json.dumps(rows))
    if at_once:
        steps = {
            "per_device_train_batch_size": at_once,
            "gradient_accumulation_steps": PAIRS_A_STEP // at_once,
        }
        marks = reward_speed.time_trl(path, 1, steps)["marks"]
    else:
        marks = reward_speed.time_hetrlhf(path, 1, "pooled")["marks"]
    return marks[-1] - marks[0]


def work() -> None:
    model, frozen, job, rows, folder, at_once = json.load(sys.stdin)
    reward_speed.BACKBONE, reward_speed.FROZEN = model, frozen  # before policy_speed imports them
    try:
        seconds = seconds_of(job, rows, Path(folder), frozen, at_once)
    except torch.OutOfMemoryError:
        seconds = float("inf")
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print("\n" + json.dumps([seconds, (torch.cuda.max_memory_allocated() if ON_GPU else host) / 1e9]))


def in_fresh_process(model: str, frozen: float, job: str, rows: Rows, at_once: int | None) -> list[float]:
    """Seconds, which are infinite if it ran out of memory, and peak GB."""
    with tempfile.TemporaryDirectory() as folder:
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        done = subprocess.run(
            [sys.executable, __file__, "--worker"],
            input=json.dumps([model, frozen, job, rows, folder, at_once]),
            env=os.environ | {"HETRLHF_CACHE": folder, "CUDA_VISIBLE_DEVICES": first_gpu},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        raise SystemExit(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def compare_training(shape: str, workload: str, rows: Rows, model: str, options: Any) -> None:
    for job in ("reward", "DPO"):
        run = partial(in_fresh_process, model, options.frozen, job, rows)
        theirs, ours = min(map(run, options.at_once)), run(None)
        cells = [
            f"{len(rows) / seconds:.1f} | {peak:.1f}" if seconds < float("inf") else "out of memory | -"
            for seconds, peak in (theirs, ours)
        ]
        ratio = f"{theirs[0] / ours[0]:.1f}x" if theirs[0] + ours[0] < float("inf") else "-"
        print(
            f"| {shape} | {job} | {workload} | {' | '.join(cells)} | {ratio} | {TARGETS[workload]}x |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1B", "8B"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data/tldr_openai")
    parser.add_argument("--pairs", type=int, help="about this many pairs a workload (default: every row)")
    parser.add_argument("--frozen", type=float, default=reward_speed.FROZEN, help="on both sides")
    parser.add_argument(
        "--at_once", nargs="+", type=int, choices=(1, 2, 4, 8), default=[8, 2], help="for TRL"
    )
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work()
    if not options.data.is_dir():
        return print(f"Skipped: {options.data} is absent; pass --data, a folder with OpenAI's TL;DR batches.")
    if not ON_GPU and options.shapes != ["tiny"]:
        return print("Skipped: there is no GPU; only --shapes tiny runs on a CPU.")

    tokenizer = transformers.AutoTokenizer.from_pretrained(reward_speed.BACKBONE)
    rows = {
        name: workload_rows(options.data / WORKLOADS[name][0], name == "single", options.pairs)
        for name in options.workloads
    }
    print(f"On {torch.cuda.get_device_name() if ON_GPU else 'a CPU'}.\n")
    print("| shape | workload | tokens | attention | ms |\n" + "| --- " * 5 + "|")
    for shape in options.shapes:
        for workload, own in rows.items():
            compare_kernels(shape, workload, own, tokenizer)
    print("\n| shape | job | workload | TRL pairs/s | peak GB | our pairs/s | peak GB | ratio | target |")
    print("| --- " * 9 + "|")
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as model:
            write_model(shape, tokenizer, Path(model))
            torch.cuda.empty_cache()
            for workload, own in rows.items():
                compare_training(shape, workload, own, model, options)


if __name__ == "__main__":
    main()

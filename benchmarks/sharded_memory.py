"""A CPU rank's private memory while a model is loaded and sharded: python benchmarks/sharded_memory.py

The model is a random Llama of 0.4B weights, stored in bfloat16, set up as conf/reward/pooled.yaml has it.
Private memory is Linux's RssAnon, less what it was before loading; the pages of the mapped file are shared.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import transformers
from workloads import BACKBONE

SIZES = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "vocab_size": 49_152}


def private_gb() -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def measure(model: str, ranks: int) -> None:
    from hetrlhf.api.configuration import Configured

    configs = ["conf/reward/pooled.yaml", *["conf/trainer/fsdp.yaml"] * (ranks > 1)]
    trainer = {"accelerator": "cpu", "devices": ranks, "precision": "bf16-mixed"}
    settings = {"model.backbone.name": model, "data.simulation.labels": 2, "run_dir": f"{model}/run"}
    settings |= {"trainer": trainer | {"limit_train_batches": 0, "logger": False}}
    configured = Configured.of(configs, settings)
    seen = [private_gb()]

    def watch() -> None:
        while True:
            seen.append(private_gb())
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    configured.trainer.fit(configured.model, datamodule=configured.datamodule)
    if configured.trainer.is_global_zero:
        print(f"| {ranks} | {max(seen) - seen[0]:.2f} | {private_gb() - seen[0]:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return measure(options.worker, options.ranks[0])
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.LlamaConfig(**SIZES, num_attention_heads=16, num_key_value_heads=4)
        transformers.AutoModel.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(BACKBONE).save_pretrained(folder)
        print("| ranks | peak GB | GB once loaded |\n| --- | --- | --- |", flush=True)
        # glibc would otherwise keep freed blocks of up to 32 MB, and they would count as in use.
        environment = os.environ | {"HETRLHF_CACHE": folder, "MALLOC_MMAP_THRESHOLD_": "131072"}
        for ranks in options.ranks:
            command = [sys.executable, __file__, "--worker", folder, "--ranks", str(ranks)]
            subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()

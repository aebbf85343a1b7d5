"""A small run of every module, with uneven groups and odd numbers of rows, and how to compare two."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from safetensors.torch import load_file

import hetrlhf
from hetrlhf.training import checkpoint_files
from tests import tiny

# Passes are small, so ranks differ in how many they take, and some steps leave a rank with nothing.
_COMMON = {
    "model.backbone.frozen": 0.5,
    "model.backbone.pass_tokens": 64,
    "model.optimizer.learning_rate": 1e-3,
    "model.optimizer.warmup_steps": 3,
    "data.batch_size": 5,
    "trainer.accelerator": "cpu",
    "trainer.precision": "32-true",
    "trainer.enable_progress_bar": False,
}
_CLIPPED = {"trainer.gradient_clip_val": 0.01}
_PREVIEW = {"model.preview.prompts": 1, "model.preview.max_new_tokens": 2}
_ROLLOUT = {"model.rollout.max_new_tokens": 5, "model.rollout.samples": 2, "model.update.minibatches": 2}
CASES = {
    "pooled": ("reward/pooled", _CLIPPED | {"model.backbone.held_tokens": 0}),
    "shared": (
        "reward/shared",
        {"model.estimator": "plain", "trainer.accumulate_grad_batches": 2, "trainer.max_epochs": 2},
    ),
    "clustered": ("reward/clustered", {"model.estimator": "plain", "model.restarts": 2}),
    "axes": ("reward/axes", {"model.backbone.frozen": 0}),
    "sft": ("policy/sft", _PREVIEW | {"model.backbone.frozen": 0}),
    "dpo": ("policy/dpo", _PREVIEW | _CLIPPED),
    "pop_dpo": ("policy/pop_dpo", _PREVIEW | {"model.loss": "sampled"}),
    "cluster_dpo": ("policy/cluster_dpo", _PREVIEW | {"model.backbone.lora_rank": 2}),
    "personal": (
        "policy/personal",
        _PREVIEW | {"trainer.max_epochs": 1, "model.directions": 1, "model.backbone.frozen": 0.75},
    ),
    "ppo": ("policy/ppo", _ROLLOUT | {"model.reward.alpha": -1.0, "model.reward.anchor_samples": 2}),
}


def write_inputs(folder):
    """A backbone that stops at one token in six, so that samples end at different lengths; and data."""
    import transformers

    tiny.build(folder / "backbone", language_head=True)
    transformers.GenerationConfig(eos_token_id=list(range(1, 100))).save_pretrained(folder / "backbone")
    rows = tiny.simulated_rows(labels=5, prompts=7)[:19] + tiny.simulated_rows("validation", seed=1)[::6]
    tiny.write_rows(folder / "votes.jsonl", rows)
    ratings = [
        {"prompt": row["prompt"], "response": row["chosen"], "split": row["split"]}
        | {"length": len(row["chosen"]), "hotel": int("hotel" in row["chosen"])}
        for row in rows
    ]
    tiny.write_rows(folder / "ratings.jsonl", ratings)
    fit(folder, "clustered", folder / "reward")
    return folder


def fit(inputs, case, run_dir, how="alone", settings=None, resume=False, ranks=2):
    config, own = CASES[case]
    given = {
        "model.backbone.name": inputs / "backbone",
        "data.path": inputs / ("ratings.jsonl" if case == "axes" else "votes.jsonl"),
        "trainer.devices": 1 if how == "alone" else ranks,
    }
    if case in ("ppo", "personal"):
        given |= {"model.reward.run": inputs / "reward"}
    if (case, how) == ("pop_dpo", "fsdp"):
        given |= {"trainer.strategy.reshard_after_forward": False}
    if how == "ddp":
        given |= {"trainer.strategy": "ddp"}
    configs = [f"conf/{config}.yaml", *["conf/trainer/fsdp.yaml"] * (how == "fsdp")]
    merged = {name: v for name, v in (_COMMON | given | own | (settings or {})).items() if v is not None}
    return hetrlhf.fit(configs, merged, run_dir=run_dir, resume=resume)


def checkpoint_of(run):
    return checkpoint_files.read(Path(run, "checkpoints/last.ckpt"), True, in_pieces=False)


def saved_tensors(run):
    return {
        f"{path.name}:{name}": tensor
        for path in Path(run, "model").rglob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def best_at(epoch):
    """Callbacks that log a metric which peaks after this many epochs, and monitor it."""

    def log(trainer, module):
        module.log("validation/peak", -abs(trainer.current_epoch + 1.0 - epoch), sync_dist=True)

    return [LambdaCallback(on_validation_epoch_end=log), EarlyStopping("validation/peak", mode="max")]


def outcome(run):
    """All that a finished run learned. Adam's moments show a gradient's scale, which its updates hide."""
    checkpoint = checkpoint_of(run)
    state = checkpoint["optimizer_states"][0]["state"]
    tensors = saved_tensors(run)
    # Rounding turns eigenvectors whose values are close, but not the matrix that they stand for.
    if (axes := tensors.pop("head.safetensors:laplace.axes", None)) is not None:
        tensors["hessians"] = axes.mT @ (tensors["head.safetensors:laplace.values"][..., None] * axes)
    tensors |= {f"moment:{at}": own["exp_avg"] for at, own in state.items()}
    if "membership" in checkpoint:
        tensors |= checkpoint["membership"]
    if "ppo" in checkpoint:
        tensors |= {"betas": torch.tensor(checkpoint["ppo"]["betas"])}
    described = [json.loads(Path(run, name).read_text()) for name in ("metrics.json", "model/model.json")]
    return tensors, dict(leaves(described))


def assert_same_run(run, expected, tolerance):
    """Each tensor is within `tolerance` of its largest entry."""
    (tensors, figures), (expected_tensors, expected_figures) = outcome(run), outcome(expected)
    assert tensors.keys() == expected_tensors.keys()
    for name, wanted in expected_tensors.items():
        limit = tolerance * float(wanted.double().abs().max()) if wanted.numel() else 0
        torch.testing.assert_close(
            tensors[name], wanted, atol=limit, rtol=0, msg=lambda m, n=name: f"{n}: {m}"
        )
    assert figures == {
        name: pytest.approx(value, rel=tolerance, abs=tolerance) if isinstance(value, float) else value
        for name, value in expected_figures.items()
    }


def leaves(value, path=""):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, f"{path}/{key}")
    else:
        yield path, value

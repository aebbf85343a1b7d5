"""Two real CPU ranks against one process. One launch runs everything, and the tests read what it left."""

import json
import logging
import os
import shutil
from unittest import mock

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from safetensors.torch import load_file

from hetrlhf import InputError
from hetrlhf.data import FeedbackDataModule
from hetrlhf.models.config import BackboneConfig
from hetrlhf.models.policy.sampling import sample
from hetrlhf.modules import SFT, ShardedStrategy
from hetrlhf.modules.optimizer import OptimizerConfig
from hetrlhf.runtime.cache import StateCache
from hetrlhf.runtime.sharding import local
from hetrlhf.runtime.tokens import to_ids
from hetrlhf.training.last_checkpoint import LastCheckpoint
from tests import tiny
from tests.modules import cases
from tests.processes import run_ranks

PROMPTS = [["Plan a trip."], ["Go hiking in the", "Oslo", "Take the train to", "Stay at a luxury hotel."]]
CACHED = {"data.batch_size": 10, "trainer.max_epochs": 2}
FROZEN = {"model.backbone.frozen": 1, "model.solver": "sgd"}
BF16 = {"trainer.precision": "bf16-mixed", "model.optimizer.learning_rate": 1e-6}


def fit_and_keep_step_two(inputs, case, run, how):
    save = LastCheckpoint._save

    def copying(callback, trainer):
        if trainer.global_step == 2 or trainer.is_last_batch:
            save(callback, trainer)
        if trainer.global_step == 2 and trainer.is_global_zero:
            shutil.copytree(run, f"{run}-step2")

    with mock.patch.object(LastCheckpoint, "_save", copying):
        return cases.fit(inputs, case, run, how, {"checkpoint_minutes": 0})


def stored_by(fit, cache):
    keys, put = [], StateCache.put
    with (
        mock.patch.dict(os.environ, HETRLHF_CACHE=str(cache)),
        mock.patch.object(StateCache, "put", lambda own, new: keys.extend(map(repr, new)) or put(own, new)),
    ):
        fit()
    return keys


def on_each_rank(inputs, out):
    rank, seen = int(os.environ["LOCAL_RANK"]), {}
    for how in ("fsdp", "ddp"):
        os.environ["HETRLHF_CACHE"] = str(out / f"cache-{how}")
        for case in cases.CASES:
            model = fit_and_keep_step_two(inputs, case, out / f"{case}-{how}", how).model
            seen[f"{case}-{how}"] = {
                "annotators": model.annotators,
                "share": sum(local(p).numel() for p in model.parameters())
                / sum(p.numel() for p in model.parameters()),
            }
    cases.fit(inputs, "dpo", out / "dpo-alone-step2", "fsdp", resume=True)
    cases.fit(inputs, "pooled", out / "frozen-fsdp", "fsdp", FROZEN)
    monitored = {"trainer.max_epochs": 2, "trainer.callbacks": cases.best_at(epoch=1)}
    for how in ("fsdp", "ddp"):
        cases.fit(inputs, "dpo", out / f"best-{how}", how, monitored)
    cases.fit(inputs, "dpo", out / "bf16-fsdp", "fsdp", BF16)
    seen["stored"] = stored_by(
        lambda: cases.fit(inputs, "pooled", out / "cached", "fsdp", CACHED), out / "both"
    )

    def note(*_):
        seen["speaks"] = logging.getLogger("hetrlhf.data").isEnabledFor(logging.WARNING)

    noting = {"trainer.callbacks": [LambdaCallback(on_train_start=note)], "trainer.max_steps": 1}
    cases.fit(inputs, "pooled", out / "noted", "ddp", noting)
    assert logging.getLogger("hetrlhf.data").isEnabledFor(logging.WARNING)

    module = SFT(backbone=BackboneConfig(str(inputs / "backbone"), 0.5), optimizer=OptimizerConfig(0))
    data = FeedbackDataModule(tiny.simulated_rows(labels=1))
    trainer = tiny.train(module, data, devices=2, strategy=ShardedStrategy())
    greedy = sample(module.policy, PROMPTS[rank], 1, 12, [[0]] * len(PROMPTS[rank]), temperature=0)
    trainer.strategy.barrier()
    seen["greedy"] = [[to_ids(tokens).tolist() for tokens in item[:2]] for item in greedy.items]
    (out / f"{rank}.json").write_text(json.dumps(seen))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return cases.write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def out(inputs, tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    for case in cases.CASES:
        fit_and_keep_step_two(inputs, case, out / f"{case}-alone", "alone")
    assert run_ranks(2, on_each_rank, inputs, out) == [0, 0]
    return out


@pytest.fixture(scope="module")
def seen(out):
    return [json.loads((out / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("how", ["fsdp", "ddp"])
@pytest.mark.parametrize("case", cases.CASES)
def test_updates_metrics_and_clusters_are_those_of_one_process(out, seen, case, how):
    cases.assert_same_run(out / f"{case}-{how}", out / f"{case}-alone", 1e-3)
    alone = json.loads((out / f"{case}-alone/model/model.json").read_text())["annotators"]
    for own in (rank[f"{case}-{how}"] for rank in seen):
        assert own["annotators"] == alone
        assert own["share"] < 0.55 if how == "fsdp" else own["share"] == 1
    if "cluster" in case:
        assert set(alone.values()) == {0, 1}


@pytest.mark.parametrize("how", ["fsdp", "ddp"])
def test_seven_rows_count_as_seven(out, how):
    assert json.loads((out / f"pooled-{how}/metrics.json").read_text())["validation"]["records"] == 7


@pytest.mark.parametrize("case", ["pooled", "dpo"])
def test_the_whole_sharded_gradient_is_clipped(out, case):
    """Two gradients of norm 0.01 leave Adam a second moment of that square, times (1 - 0.999 ** 2)."""
    state = cases.checkpoint_of(out / f"{case}-fsdp-step2")["optimizer_states"][0]["state"]
    squares = sum(own["exp_avg_sq"].sum() for own in state.values())
    assert squares == pytest.approx(0.01**2 * (1 - 0.999**2), rel=1e-3)


@pytest.mark.parametrize("case", cases.CASES)
def test_a_checkpoint_from_two_ranks_goes_on_in_one_process(inputs, out, tmp_path, case):
    run = shutil.copytree(out / f"{case}-fsdp-step2", tmp_path / "run")
    assert len(list(run.glob("checkpoints/last.ckpt.shards/*/*.pt"))) == 2
    assert cases.checkpoint_of(run)["global_step"] == 2
    cases.fit(inputs, case, run, resume=True)
    cases.assert_same_run(run, out / f"{case}-alone", 1e-3)
    assert [path.name for path in run.glob("checkpoints/last*")] == ["last.ckpt"]


def test_only_the_first_rank_prints_notes(seen):
    assert [rank["speaks"] for rank in seen] == [True, False]


def test_a_checkpoint_from_one_process_goes_on_in_two(out):
    cases.assert_same_run(out / "dpo-alone-step2", out / "dpo-alone", 1e-3)


def test_a_missing_shard_is_named(inputs, out, tmp_path):
    run = shutil.copytree(out / "dpo-fsdp-step2", tmp_path / "run")
    next(run.rglob("1.pt")).unlink()
    with pytest.raises(InputError, match=r"1\.pt is damaged"):
        cases.fit(inputs, "dpo", run, resume=True)


def test_ranks_fill_the_cache_together_and_nothing_twice(inputs, seen, tmp_path):
    alone = stored_by(lambda: cases.fit(inputs, "pooled", tmp_path / "run", settings=CACHED), tmp_path)
    assert sorted(seen[0]["stored"] + seen[1]["stored"]) == sorted(set(alone))
    assert min(len(rank["stored"]) for rank in seen) > len(alone) / 4


def test_on_a_frozen_backbone_a_sharded_step_moves_only_the_head(inputs, out):
    source = load_file(inputs / "backbone/model.safetensors")
    for name, weight in load_file(out / "frozen-fsdp/model/backbone/model.safetensors").items():
        assert weight.equal(source[f"model.{name}"])
    checkpoint = cases.checkpoint_of(out / "frozen-fsdp")
    assert [name for name in checkpoint["state_dict"] if "backbone" in name] == []
    (moments,) = checkpoint["optimizer_states"][0]["state"].values()
    assert moments["exp_avg"].any()


def test_sharded_bf16_rounds_as_one_process_does(inputs, out, tmp_path, empty_cache):
    cases.fit(inputs, "dpo", tmp_path / "run", settings=BF16)
    cases.assert_same_run(out / "bf16-fsdp", tmp_path / "run", 0.1)
    weights = load_file(out / "bf16-fsdp/model/backbone/model.safetensors")
    dtypes = [weights[f"model.layers.{layer}.mlp.up_proj.weight"].dtype for layer in (0, 3)]
    assert dtypes == [torch.bfloat16, torch.float32]


def test_greedy_output_is_that_of_transformers_though_ranks_stop_at_different_lengths(inputs, seen):
    model = transformers.AutoModelForCausalLM.from_pretrained(inputs / "backbone")
    for prompt, response in seen[0]["greedy"] + seen[1]["greedy"]:
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False, pad_token_id=1)
        assert response == expected[0, len(prompt) :].tolist()
    assert len({max(len(response) for _, response in rank["greedy"]) for rank in seen}) == 2


@pytest.mark.parametrize("how", ["fsdp", "ddp"])
def test_ranks_go_back_to_their_best_weights(out, how):
    torch.testing.assert_close(
        cases.saved_tensors(out / f"best-{how}"), cases.saved_tensors(out / f"dpo-{how}")
    )

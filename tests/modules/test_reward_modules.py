import numpy as np
import pytest
import torch
from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.metrics import adjusted_rand_score

import hetrlhf
from hetrlhf import InputError
from hetrlhf.data import FeedbackDataModule
from hetrlhf.feedback.simulate import Simulation, simulate
from hetrlhf.models.backbone import BackboneConfig
from hetrlhf.modules import AxesReward, ClusteredReward, PooledReward, SharedReward
from hetrlhf.modules.optimizer import OptimizerConfig
from tests.tiny import simulated_rows, train


def plain_shared(folder, **backbone):
    torch.manual_seed(0)
    return SharedReward(
        BackboneConfig(folder, 0.5, **backbone), OptimizerConfig(1e-3, warmup_steps=3), "plain"
    )


class Gradients(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen = torch.cat([p.grad.flatten() for p in module.parameters() if p.requires_grad])


class Killed(Exception):
    pass


class KillAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise Killed


@pytest.mark.parametrize("frozen", [0.5, 1])
@pytest.mark.parametrize("estimator", ["bayesian", "plain"])
def test_planted_groups_and_rewards_are_recovered_from_text(tiny_model, frozen, estimator):
    settings = Simulation(annotators=12, clusters=2, labels=80, rank=3, prompts=8)
    simulated = simulate(settings)
    torch.manual_seed(0)
    backbone = BackboneConfig(tiny_model(), frozen, pooling="mean")
    module = ClusteredReward(backbone=backbone, optimizer=OptimizerConfig(1e-3, 2e-2), estimator=estimator)
    train(module, FeedbackDataModule(simulation=settings, batch_size=32, validation_share=0))
    model = module.reward_model
    labels = [model.clusters[name] for name in simulated.feedback.annotators]
    assert adjusted_rand_score(simulated.cluster, labels) == 1
    plans = sorted(set(simulated.feedback.responses))
    for who in (0, 1):
        rewards = model.score(simulated.feedback.prompts[0], plans, simulated.feedback.annotators[who])
        assert np.corrcoef(rewards, simulated.true_rewards(plans)[:, who])[0, 1] > 0.9


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_gradient_steps_alone_learn_what_a_pooled_model_cannot(tiny_model, lora_rank):
    rows = simulated_rows(None, annotators=2, clusters=1, labels=400, prompts=60, noise=0)
    rows = [
        row | {"chosen": row["rejected"], "rejected": row["chosen"]}
        if row["annotator"].endswith("1")
        else row
        for row in rows
    ]
    accuracy = {}
    for kind in (PooledReward, SharedReward):
        torch.manual_seed(0)
        backbone = BackboneConfig(tiny_model(), 0.5, lora_rank, pooling="mean")
        module = kind(backbone, OptimizerConfig(1e-3, 3e-2), "plain")
        train(module, FeedbackDataModule(rows, batch_size=24, validation_share=0.25), max_epochs=2)
        accuracy[kind] = module.results["validation"]["accuracy"]
    assert accuracy[PooledReward] < 0.62 and accuracy[SharedReward] > 0.85


@pytest.mark.parametrize("frozen", [0.5, 1])
def test_axes_learn_from_partly_missing_ratings(tiny_model, frozen):
    feedback = simulate(Simulation(labels=200, prompts=100)).feedback
    rows = [
        {
            "prompt": feedback.prompts[prompt],
            "response": text,
            "luxury": 70 + 20 * ("luxury" in text) if at % 3 else None,
            "sporty": 1 + ("hiking" in text),
        }
        for at, (prompt, text) in enumerate(zip(feedback.item_prompt, feedback.responses, strict=True))
    ]
    torch.manual_seed(0)
    module = AxesReward(BackboneConfig(tiny_model(), frozen, pooling="mean"), OptimizerConfig(2e-3, 3e-2))
    train(module, FeedbackDataModule(rows, validation_share=0.2), max_epochs=2)
    axes = module.results["validation"]["axes"]
    assert axes["luxury"]["rmse"] < 5 and axes["sporty"]["rmse"] < 0.25  # half their spread


def test_neither_grouping_nor_uneven_accumulation_changes_the_gradient(tiny_model):
    rows, gradients = simulated_rows(prompts=5), []
    for pack, pass_tokens, accumulated in [(True, 9999, 1), (False, 9999, 1), (True, 100, 1), (True, 100, 4)]:
        data = FeedbackDataModule(rows, batch_size=40 // accumulated, grouped=pack)
        module, seen = plain_shared(tiny_model(), pack=pack, pass_tokens=pass_tokens), Gradients()
        module.optimizer_config = OptimizerConfig(0, 0)
        # The second step has the first one's gradient, unless something was left over.
        train(
            module, data, callbacks=[seen], accumulate_grad_batches=accumulated, max_epochs=1 + len(gradients)
        )
        gradients.append(seen.seen)
    assert len({len(batch.records) for batch in data.train_dataloader()}) > 1
    for other in gradients[1:]:
        torch.testing.assert_close(other, gradients[0], atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("split", ["train", None])
@pytest.mark.parametrize("how", ["killed", "stopped"])
@pytest.mark.parametrize("step", [2, 4, 6])
def test_a_resumed_run_ends_like_an_uninterrupted_one(tiny_model, tmp_path, split, how, step):
    def run(**options):
        module = plain_shared(tiny_model())
        data = FeedbackDataModule(simulated_rows(split), batch_size=10)
        return module, train(module, data, max_epochs=3, **options)

    whole, trainer = run()
    assert trainer.global_step == 12
    if how == "killed":
        saver = ModelCheckpoint(tmp_path, "last", every_n_train_steps=1, enable_version_counter=False)
        with pytest.raises(Killed):
            run(callbacks=[saver, KillAt(step)], enable_checkpointing=True)
    else:
        run(max_steps=step)[1].save_checkpoint(tmp_path / "last.ckpt")
    resumed, trainer = run(ckpt_path=tmp_path / "last.ckpt")
    assert trainer.global_step == 12
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_trained_layers_are_in_train_mode_and_frozen_ones_are_not(tiny_model):
    modes = []

    class Modes(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            modes.append([layer.training for layer in module.working.backbone.model.layers])

    module = plain_shared(tiny_model())
    train(module, FeedbackDataModule(simulated_rows(None), batch_size=20), max_epochs=2, callbacks=[Modes()])
    assert "validation" in module.results
    assert modes == [[False, False, True, True]] * 4


def test_a_step_moves_only_what_is_not_frozen(tiny_model):
    module, data = plain_shared(tiny_model()), FeedbackDataModule(simulated_rows())
    module.prepare(data)
    before = {name: weight.clone() for name, weight in module.named_parameters()}
    train(module, data, max_steps=1)
    moved = {name for name, weight in module.named_parameters() if not torch.equal(weight, before[name])}
    assert moved == {
        name for name in before if not any(part in name for part in ("embed", "layers.0", "layers.1"))
    }


def test_a_pair_that_differs_only_past_the_limit_is_dropped_and_counted(tiny_model):
    long = {"prompt": "p", "chosen": "#" * 90 + "a", "rejected": "#" * 90 + "b", "split": "train"}
    empty = {"prompt": "#" * 90, "chosen": "", "rejected": "%" * 90, "split": "train"}
    module = PooledReward(BackboneConfig(tiny_model(), 0.5, max_length=64))
    trainer = train(module, FeedbackDataModule([long, empty]))
    assert module.counts == {"train_records": 1, "train_tokens": 56 + 1 + 64, "truncated": 2, "dropped": 1}
    assert trainer.callback_metrics["train/loss"].isfinite()


@pytest.mark.parametrize("frozen", [0.5, 1])
def test_test_rows_change_nothing(tiny_model, frozen):
    extra = simulated_rows("test", seed=5, annotators=6, prompts=20)
    scores = []
    for rows in (simulated_rows(), simulated_rows() + extra):
        torch.manual_seed(0)
        module = SharedReward(BackboneConfig(tiny_model(), frozen))
        train(module, FeedbackDataModule(rows))
        scores.append(module.reward_model.score_members(extra[0]["prompt"], [extra[0]["chosen"]]))
    torch.testing.assert_close(*scores)


def test_a_loss_that_is_not_finite_stops_the_run(tiny_model):
    module = PooledReward(BackboneConfig(tiny_model(), 0.5), OptimizerConfig(1e30, 1e30))
    with pytest.raises(InputError, match="not finite at step"):
        train(module, FeedbackDataModule(simulated_rows()))


def test_anchors_are_mean_training_rewards_under_the_final_weights(tiny_model):
    rows, module = simulated_rows(), plain_shared(tiny_model())
    train(module, FeedbackDataModule(rows))
    model = module.reward_model
    rewards = torch.cat(
        [model.score_members(row["prompt"], [row["chosen"], row["rejected"]]) for row in rows]
    )
    torch.testing.assert_close(model.anchors(), rewards.mean(0), atol=1e-5, rtol=1e-4)


def fitted_shared(folder, rows, frozen=1, seed=0):
    seed_everything(seed, verbose=False)
    module = SharedReward(BackboneConfig(folder, frozen))
    train(module, FeedbackDataModule(rows))
    return module


@pytest.mark.parametrize("frozen", [1, 0.5])
def test_a_personal_head_is_not_kept_where_validation_rows_favour_the_pooled_one(tiny_model, frozen):
    """One person opposes the rest in training, and sides with them in validation."""
    rows = simulated_rows(annotators=6, labels=80, prompts=40, clusters=1, noise=0.1)
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows[:80]]
    later = [row | {"prompt": "Now " + row["prompt"], "split": "validation"} for row in rows[:80]]
    module = fitted_shared(tiny_model("bert"), flipped + rows[80:] + later, frozen)
    losses = module.choice["validation_log_loss"]
    assert module.choice["kept"] != "personal" and ("trained" in losses) == (frozen < 1)
    assert hetrlhf.evaluate(module.reward_model, later)["log_loss"] == pytest.approx(
        min(losses.values()), abs=1e-3
    )
    assert len(module.reward_model.members) == 6
    if frozen == 1:  # a newcomer can still differ from it
        new = [row | {"annotator": "new"} for row in flipped]
        assert hetrlhf.evaluate(hetrlhf.adapt(module.reward_model, new[:50]), new[50:])["accuracy"] > 0.6


def test_the_global_seed_reaches_the_bayesian_head(tiny_model, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that it is put back
    heads = [
        fitted_shared(tiny_model("bert"), simulated_rows(), seed=seed).reward_model.head for seed in (1, 1, 2)
    ]
    assert [torch.equal(head.slopes[:, 0], heads[0].slopes[:, 0]) for head in heads[1:]] == [True, False]


def test_held_out_rows_that_repeat_training_are_left_out():
    rows = simulated_rows()
    held = [row | {"split": "validation"} for row in (rows[0], rows[1] | {"prompt": "Another"})]
    data = FeedbackDataModule(rows + held)
    data.setup()
    assert len(data.feedback) == len(rows) + 1
    assert "1 records: they are validation rows that repeat" in data.feedback.notes[-1]

"""What a Lightning user expects of any module."""

import functools

import lightning
import numpy as np
import pytest
import torch

import hetrlhf
from hetrlhf import InputError
from hetrlhf.data import FeedbackDataModule
from hetrlhf.models.backbone import BackboneConfig
from hetrlhf.models.peers import PAL
from hetrlhf.modules import DPO, POPDPO, PPO, SFT, ClusterDPO, ClusteredReward, PooledReward, SharedReward
from hetrlhf.modules.optimizer import OptimizerConfig
from hetrlhf.modules.policy.ppo_config import RewardConfig, RolloutConfig
from tests.tiny import fit, simulated_rows, train

ROWS = simulated_rows(None, labels=24, prompts=60)
OTHER = [row | {"prompt": f"Again: {row['prompt']}"} for row in ROWS[::-3]]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
RATE = {"optimizer": OptimizerConfig(1e-2, warmup_steps=0)}


def fitted(module, folder):
    trainer = train(module, FeedbackDataModule(ROWS), enable_checkpointing=True, default_root_dir=folder)
    return trainer, trainer.checkpoint_callback.best_model_path


@pytest.mark.parametrize(
    ("cls", "frozen", "settings"),
    [
        (PooledReward, 0.5, {}),
        (SharedReward, 0.5, {}),
        (SharedReward, 1, {"head": functools.partial(PAL, prototypes=3)}),
        (ClusteredReward, 1, {"clusters": 3}),
    ],
)
def test_a_reward_from_a_checkpoint_predicts_and_tests_as_its_run_does(
    cls, frozen, settings, tiny_model, tmp_path
):
    module = cls(backbone=BackboneConfig(tiny_model(), frozen), **RATE, **settings)
    trainer, path = fitted(module, tmp_path)
    assert module.hparams.backbone["frozen"] == frozen and settings.keys() <= module.hparams.keys()
    module.save(tmp_path / "run")
    scores = [
        [row["chosen_reward"], row["rejected_reward"]] for row in hetrlhf.score(tmp_path / "run", OTHER)
    ]
    expected = hetrlhf.evaluate(tmp_path / "run", OTHER)
    for own, runner in ((module, trainer), (cls.load_from_checkpoint(path), lightning.Trainer(**QUIET))):
        predicted = torch.cat(runner.predict(own, FeedbackDataModule(OTHER)))
        np.testing.assert_allclose(predicted, scores, atol=1e-3)
        (tested,) = runner.test(own, FeedbackDataModule(OTHER), verbose=False)
        assert tested["test/records"] == len(OTHER)
        assert tested["test/log_loss"] == pytest.approx(expected["log_loss"], abs=1e-3)


@pytest.fixture(scope="module")
def reward_run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward") / "run"
    return str(fit("shared", tiny_model(), ROWS, folder, model__backbone__frozen=1).run_dir)


@pytest.mark.parametrize("cls", [SFT, DPO, POPDPO, ClusterDPO, PPO])
def test_a_policy_from_a_checkpoint_predicts_and_tests_as_it_did(cls, tiny_model, tmp_path, reward_run):
    ppo = {"reward": RewardConfig(reward_run, alpha=-1, anchor_samples=2), "rollout": RolloutConfig(2, 4)}
    own = ppo if cls is PPO else {"preview": {"max_new_tokens": 4}}
    module = cls(backbone=BackboneConfig(tiny_model(language_head=True), 0.5), **RATE, **own)
    trainer, path = fitted(module, tmp_path)
    loaded, data = cls.load_from_checkpoint(path), FeedbackDataModule(OTHER)
    (before,), texts = trainer.test(module, data, verbose=False), trainer.predict(module, data)
    runner = lightning.Trainer(**QUIET)
    assert runner.test(loaded, data, verbose=False)[0] == pytest.approx(before, abs=1e-4) and before
    assert runner.predict(loaded, data) == texts and sum(map(len, texts)) == len(OTHER)
    assert loaded.policy.annotators == module.policy.annotators
    trained = dict(loaded.policy.named_parameters())
    assert all(trained[name].equal(weight) for name, weight in module.policy.named_parameters())


def test_testing_leaves_out_what_was_trained_on_and_training_goes_on_only_with_the_same_rows(
    tiny_model, tmp_path
):
    _, path = fitted(module := SharedReward(backbone=BackboneConfig(tiny_model(), 0.5)), tmp_path)
    loaded, held = SharedReward.load_from_checkpoint(path), module.results["validation"]["records"]
    (tested,) = lightning.Trainer(**QUIET).test(loaded, FeedbackDataModule(ROWS + OTHER), verbose=False)
    assert tested["test/records"] == held + len(OTHER)
    with pytest.raises(InputError, match="other training rows"):
        train(loaded, FeedbackDataModule(OTHER))
    assert train(loaded, FeedbackDataModule(ROWS)).global_step > 0


def test_a_checkpoint_neither_stores_code_nor_switches_any_on(tiny_model, tmp_path, reward_run):
    reward = RewardConfig(reward_run, rule=lambda rewards, shares: rewards.amin(-1), anchor_samples=2)
    backbone = BackboneConfig(tiny_model(language_head=True), 0.5, trust_remote_code=True)
    _, path = fitted(PPO(reward, RolloutConfig(2, 2), backbone=backbone), tmp_path)
    assert torch.load(path, weights_only=True)["hyper_parameters"]["backbone"]["trust_remote_code"]
    with pytest.raises(InputError, match="pass `reward`"):
        PPO.load_from_checkpoint(path)
    assert not PPO.load_from_checkpoint(path, reward=reward).backbone_config.trust_remote_code


def test_the_datamodule_and_the_trainer_stay_as_they_were_given(tiny_model):
    data = FeedbackDataModule(ROWS)
    before, settings = data.feedback, dict(vars(data))
    trainer = train(
        POPDPO(backbone=BackboneConfig(tiny_model(language_head=True), 0.5)), data, limit_train_batches=0.5
    )
    assert data.feedback is before and vars(data) | {"trainer": None} == settings
    assert trainer.limit_train_batches == 0.5
    with pytest.raises(InputError, match="no finished model"):
        _ = SharedReward().reward_model

"""Lightning's settings, as a user may put them in a config: each works, or is refused before any loading."""

import lightning
import pytest
import torch

import hetrlhf
from hetrlhf import InputError
from hetrlhf.data import FeedbackDataModule
from hetrlhf.models.config import BackboneConfig
from hetrlhf.modules import PooledReward
from tests import tiny
from tests.modules import cases


@pytest.fixture
def run(tiny_model, tmp_path):
    """Fits with these Trainer settings, on four steps an epoch and two batches of each held-out split."""
    rows = tiny.simulated_rows(labels=4)
    rows += tiny.simulated_rows("validation", labels=2, seed=1) + tiny.simulated_rows(
        "test", labels=2, seed=2
    )
    votes = tiny.write_rows(tmp_path / "votes.jsonl", rows)

    def fit(name="run", resume=False, **trainer):
        settings = {f"trainer__{setting}": value for setting, value in trainer.items()}
        return tiny.fit(
            "pooled", tiny_model(), votes, tmp_path / name, resume, data__batch_size=4, **settings
        )

    return fit


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return cases.write_inputs(tmp_path_factory.mktemp("inputs"))


def callback(name, **settings):
    return [{"class_path": name, "init_args": settings}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "bf16-true"}, "precision must be"),
        ({"strategy": "ddp_spawn", "devices": 2}, "spawned or forked"),
        ({"strategy": {"class_path": "ModelParallelStrategy"}}, "to shard"),
        ({"accumulate_grad_batches": -1}, "must be positive"),
        ({"val_check_interval": "00:00:10:00", "devices": 2}, "not a time"),
        ({"callbacks": callback("EMAWeightAveraging")}, "EMAWeightAveraging changes the model"),
        ({"callbacks": callback("EarlyStopping", monitor="val_loss")}, "validation/log_loss"),
    ],
)
def test_what_would_go_wrong_is_refused_before_anything_is_read(settings, message, tmp_path):
    settings = {f"trainer__{name}": value for name, value in settings.items()}
    with pytest.raises(InputError, match=message):
        tiny.fit("pooled", "no-such-backbone", "no-such-file.csv", tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_max_steps_alone_outlasts_an_epoch_and_resuming_under_it_loses_none(run):
    whole = run("whole", max_steps=10)
    assert (whole.metrics["steps"], run("parts").metrics["steps"]) == (10, 4)
    for limits in ({"max_steps": 8, "limit_val_batches": 0}, {"max_steps": 10, "max_epochs": 3}):
        resumed = run("parts", resume=True, **limits)
    assert resumed.metrics["steps"] == 10
    torch.testing.assert_close(resumed.model.backbone.state_dict(), whole.model.backbone.state_dict())


def test_a_trial_run_does_not_pass_for_a_whole_epoch(run):
    assert run(fast_dev_run=True).metrics["steps"] == 1
    with pytest.raises(InputError, match="fast_dev_run was True"):
        run(resume=True)


def test_limits_that_do_not_fit_the_rows_are_rounded(run):
    metrics = run(limit_train_batches=0.5, val_check_interval=3, limit_test_batches=0.1).metrics
    assert metrics["steps"] == 2
    assert 0 < metrics["test"]["records"] < metrics["validation"]["records"] == 8


def test_a_user_s_best_checkpoint_is_not_overwritten_by_the_last(run):
    first = callback("ModelCheckpoint", monitor="validation/records", filename="best", save_last="link")
    folder = run(max_epochs=2, callbacks=first).run_dir / "checkpoints"
    assert [torch.load(folder / f"{name}.ckpt")["global_step"] for name in ("best", "last")] == [4, 8]


def test_overfitting_repeats_its_batch(tiny_model):
    seen = []
    watch = lightning.pytorch.callbacks.LambdaCallback(
        on_train_batch_start=lambda _, __, batch, ___: seen.append(batch.records.tolist())
    )
    module, data = PooledReward(BackboneConfig(tiny_model())), FeedbackDataModule(tiny.simulated_rows())
    tiny.train(module, data, overfit_batches=1, max_epochs=3, callbacks=[watch])
    assert seen == seen[:1] * 3


def test_a_negative_clip_is_none_and_a_fit_can_follow_validation(tiny_model):
    def weights(clip, validates):
        torch.manual_seed(0)
        module, data = (
            PooledReward(BackboneConfig(tiny_model())),
            FeedbackDataModule(tiny.simulated_rows(None)),
        )
        if validates:
            lightning.Trainer(accelerator="cpu", barebones=True).validate(module, data, verbose=False)
        tiny.train(module, data, gradient_clip_val=clip, max_steps=2)
        return module.reward_model.state_dict()

    torch.testing.assert_close(weights(-1, True), weights(None, False))


def test_a_config_cannot_come_by_an_abbreviation_that_skips_its_checks():
    with pytest.raises(InputError):
        hetrlhf.fit([], {"conf": "conf/quickstart.yaml"})


@pytest.mark.parametrize("case", ["shared", "cluster_dpo", "ppo"])
def test_the_model_saved_is_the_one_that_a_monitor_found_best_even_after_resuming(case, inputs, tmp_path):
    def fit(name, epochs, *callbacks):
        settings = {"trainer.max_epochs": epochs, "trainer.callbacks": list(callbacks) or None}
        return cases.fit(inputs, case, tmp_path / name, settings=settings, resume=True)

    second, last = fit("second", 2), fit("last", 3, *cases.best_at(epoch=5))
    fit("best", 2, *cases.best_at(epoch=2))
    for _ in range(2):  # the second time, there is no step left to take
        best = fit("best", 3, *cases.best_at(epoch=2))
        assert (best.metrics["kept_step"], best.metrics["steps"]) == (
            second.metrics["steps"],
            last.metrics["steps"],
        )
        torch.testing.assert_close(cases.saved_tensors(best.run_dir), cases.saved_tensors(second.run_dir))
    with pytest.raises(AssertionError):
        torch.testing.assert_close(cases.saved_tensors(best.run_dir), cases.saved_tensors(last.run_dir))
    assert "kept_step" not in fit("rising", 2, *cases.best_at(epoch=5)).metrics

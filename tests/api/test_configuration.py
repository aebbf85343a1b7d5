import functools
import json
import shutil
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import pandas
import pytest
import yaml
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger

import hetrlhf
from hetrlhf import InputError
from hetrlhf.api.configuration import Configured
from hetrlhf.api.run_directory import may_change
from hetrlhf.cli.main import main
from hetrlhf.models.config import BackboneConfig
from hetrlhf.modules import PooledReward, ShardedStrategy
from hetrlhf.modules.optimizer import OptimizerConfig
from tests import tiny

PPO, SHARED = "conf/policy/ppo.yaml", "conf/reward/shared.yaml"
FIXTURES = Path(__file__).parents[1] / "fixtures"


class Part:
    def __init__(self, width: int, members: int, rank: int = 1) -> None:
        self.sizes = (width, members, rank)


class Ranked(Part):
    def __init__(self, width: int, members: int, rank: int, scale: float = 1.0) -> None:
        self.sizes = (width, members, rank, scale)


class Wide(Part):
    pass


class Noise:
    level = 0.0


class Slips(Noise):
    def __init__(self, level: float = 0.1) -> None:
        self.level = level


class Composed(PooledReward):
    def __init__(
        self,
        backbone: BackboneConfig | None = None,
        part: Callable[[int, int], Part] | None = None,
        noise: Noise | None = None,
    ) -> None:
        super().__init__(backbone)
        self.part, self.noise = part, noise


def worst(rewards, weights):
    return rewards.amin(-1)


def printed(capsys, *arguments):
    assert main(["fit", *map(str, arguments), "--print_config"]) == 0
    return yaml.safe_load(capsys.readouterr().out)


def stored_arguments(configured):
    return yaml.safe_load(configured.stored)["model"]["init_args"]


class KeyedLogger(CSVLogger):
    def __init__(self, save_dir: str, api_key: str) -> None:
        super().__init__(save_dir)
        self.api_key = api_key


def test_a_stored_config_loses_keys_and_keeps_text_that_mentions_an_address(tmp_path):
    logger = {"class_path": f"{__name__}.KeyedLogger", "save_dir": str(tmp_path), "api_key": "SECRET"}
    prefix = "Is https://example.org safe? Answer #1: "
    configured = Configured.of([SHARED], {"trainer.logger": logger, "model.backbone.prefix": prefix})
    assert configured.trainer.logger.api_key == "SECRET" and "SECRET" not in configured.stored
    assert stored_arguments(configured)["backbone"]["prefix"] == prefix


def test_a_nested_setting_can_be_null_and_leaves_its_neighbours(capsys):
    options = ["--model.kl.beta=0.3", "--model.kl.target", "null", "--model.init_args.reward.run=null"]
    found = printed(capsys, "-c", PPO, *options, "--model.reward.alpha", "-1e-3")["model"]["init_args"]
    assert (found["kl"]["beta"], found["kl"]["target"], found["reward"]["run"]) == (0.3, None, None)
    assert found["reward"]["alpha"] == -0.001


@pytest.mark.parametrize("setting", ["model.kl.target", "model.backbone.frozen", "trainer.max_steps"])
def test_a_bad_value_is_named_by_its_option(setting):
    with pytest.raises(InputError, match=rf"^options: {setting}: Expected type: \w+\. Got value: abc$"):
        Configured.of([PPO], {"data.batch_size": 2, setting: "abc", "data.grouped": False})


def test_a_bad_setting_is_blamed_on_its_own_file_alone(tmp_path):
    (tmp_path / "bad.yaml").write_text("data: {grouped: false, batch_size: many, split_seed: 1}")
    with pytest.raises(InputError, match=rf"^{tmp_path}/bad.yaml: data.batch_size: .*many$"):
        Configured.of([SHARED, tmp_path / "bad.yaml", "conf/trainer/fsdp.yaml"], {"seed_everything": 1})


@pytest.mark.parametrize("step", [1, -1])
def test_the_sharding_config_keeps_the_other_config_s_model(step):
    configured = Configured.of(["conf/policy/cluster_dpo.yaml", "conf/trainer/fsdp.yaml"][::step], {})
    backbone = configured.model.backbone_config
    assert backbone.lora_rank and backbone.activation_checkpointing
    assert isinstance(configured.trainer.strategy, ShardedStrategy)


def test_another_module_keeps_the_settings_that_it_takes():
    configured = Configured.of(["conf/paper/reward.yaml"], {"model": "DPO"})
    found = stored_arguments(configured)
    assert type(configured.model).__name__ == "DPO" and "estimator" not in found
    assert (found["backbone"]["pooling"], found["optimizer"]["warmup_steps"]) == ("last", 150)


def test_options_append_merge_and_interpolate_in_their_order(capsys, tmp_path):
    (tmp_path / "own.yaml").write_text(
        "data: {split_seed: '${seed_everything}', columns: {prompt: a, chosen: b}, batch_size: 3}"
    )
    (tmp_path / "trainer.yaml").write_text("max_epochs: 4")
    options = f"--data.batch_size 5 --config {SHARED} --config {tmp_path}/own.yaml --seed_everything 7"
    options += " --trainer.callbacks+=LearningRateMonitor --trainer.callbacks+=EarlyStopping"
    options += ' --trainer.callbacks.monitor validation/log_loss --data.columns={"prompt":"q"}'
    options += f" --data.columns.annotator 007 --trainer {tmp_path}/trainer.yaml"
    found = printed(capsys, *options.split())
    data, (first, second) = found["data"], found["trainer"]["callbacks"]
    assert (data["batch_size"], data["split_seed"], found["trainer"]["max_epochs"]) == (3, 7, 4)
    assert data["columns"] == {"prompt": "q", "annotator": "007"}
    assert first["class_path"].endswith("LearningRateMonitor")
    assert second["init_args"]["monitor"] == "validation/log_loss"


@pytest.mark.parametrize("config", sorted(FIXTURES.rglob("config.yaml")), ids=lambda path: path.parent.name)
def test_a_stored_config_comes_to_itself(config):
    def within(old, new):
        return all(within(old[k], new[k]) for k in old) if isinstance(old, dict) else old == new

    assert within(yaml.safe_load(config.read_bytes()), yaml.safe_load(Configured.of([config], {}).stored))


def test_times_dates_and_dataclasses_are_stored_so_that_they_can_be_read_again(tmp_path):
    (tmp_path / "dated.yaml").write_text("model: {init_args: {backbone: {revision: 2025-01-31}}}")
    saving = {"class_path": "ModelCheckpoint", "init_args": {"train_time_interval": timedelta(minutes=5)}}
    settings = {"trainer.callbacks": [saving], "model.optimizer": OptimizerConfig(0.5)}
    (tmp_path / "stored.yaml").write_text(Configured.of([SHARED, tmp_path / "dated.yaml"], settings).stored)
    again = Configured.of([tmp_path / "stored.yaml"], {})
    assert again.config.trainer.callbacks[0].init_args.train_time_interval == timedelta(minutes=5)
    assert again.model.backbone_config.revision == "2025-01-31"
    assert again.model.optimizer_config == OptimizerConfig(0.5)


def test_parts_come_from_a_config_and_from_options(capsys, tmp_path):
    parts = {"part": {"class_path": f"{__name__}.Ranked", "init_args": {"rank": 3}}, "noise": "Slips"}
    (tmp_path / "own.yaml").write_text(json.dumps({"model": {"class_path": "Composed", "init_args": parts}}))
    module = Configured.of([tmp_path / "own.yaml"], {"model.part.scale": 2, "model.noise.level": 0.3}).model
    assert (module.part(8, 5).sizes, module.noise.level) == ((8, 5, 3, 2.0), 0.3)

    options = ["--config", tmp_path / "own.yaml", "--model.part", "Wide", "--model.noise.init_args.level=0.2"]
    (tmp_path / "printed.yaml").write_text(yaml.safe_dump(printed(capsys, *options)))
    module = Configured.of([tmp_path / "printed.yaml"], {}).model
    assert (type(module.part(8, 5)), module.part(8, 5).sizes, module.noise.level) == (Wide, (8, 5, 1), 0.2)


@pytest.mark.parametrize(
    "settings",
    [
        {"model.part": Ranked, "model.part.rank": 3, "model.noise": Slips},
        {"model.part": functools.partial(Ranked, rank=3), "model.noise": {"class_path": Slips}},
    ],
)
def test_a_class_or_a_partial_is_stored_so_that_it_can_be_built_again(settings, tmp_path):
    configured = Configured.of([SHARED], {"model": Composed} | settings)
    (tmp_path / "stored.yaml").write_text(configured.stored)
    for module in (configured.model, Configured.of([tmp_path / "stored.yaml"], {}).model):
        assert (module.part(8, 5).sizes, module.noise.level) == ((8, 5, 3, 1.0), 0.1)


def test_other_objects_arrive_as_they_are_and_are_stored_by_name():
    class Local(Part):
        pass

    noise, stopping, table = Slips(0.4), EarlyStopping("validation/log_loss"), pandas.DataFrame({"a": [1]})
    settings = {"model": Composed, "model.part": Local, "model.noise": noise, "data.path": table}
    configured = Configured.of([SHARED], settings | {"trainer.callbacks": [stopping]})
    assert type(configured.model.part(8, 5)) is Local and configured.model.noise is noise
    assert configured.datamodule.path is table and stopping in configured.trainer.callbacks
    found = stored_arguments(configured)
    assert found["part"]["class_path"].endswith("<locals>.Local")
    assert found["noise"] == f"(an instance of {__name__}.Slips)"
    for rule, name in ((worst, f"{__name__}.worst"), (lambda rewards, weights: rewards, "<lambda>")):
        configured = Configured.of([PPO], {"model.reward.rule": rule})
        assert configured.model.reward.rule is rule
        assert stored_arguments(configured)["reward"]["rule"].endswith(name)


def test_an_object_of_the_wrong_kind_is_named():
    with pytest.raises(InputError, match=r"^options: model\.reward\.rule: "):
        hetrlhf.fit(PPO, {"model.reward.rule": object()})


def test_a_run_resumes_with_the_part_that_it_began_with_and_no_other(tiny_model, tmp_path):
    def fit(name, **settings):
        rows = tiny.simulated_rows(labels=2)
        return tiny.fit("pooled", tiny_model(), rows, tmp_path / name, True, model=Composed, **settings)

    fit("run", model__part=functools.partial(Ranked, rank=3))
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert fit("run", model__part=Ranked, model__part__rank=3, trainer__max_epochs=2).metrics["steps"] == 2
    for other in (None, Wide, functools.partial(Ranked, rank=4)):
        with pytest.raises(InputError, match=r"cannot resume .*model\.part"):
            fit("copy", model__part=other)


def test_what_may_change_on_resuming_and_in_a_finished_run():
    always = ["trainer.devices", "trainer.strategy.timeout_minutes", "model.backbone.cache_gb", "run_dir"]
    unfinished = ["trainer.max_epochs", "data.path", "model.backbone.revision", "model.reward.anchor_samples"]
    never = ["seed_everything", "model", "model.backbone.frozen", "data.batch_size", "trainer.fast_dev_run"]
    assert list(filter(may_change, always + unfinished + never)) == always + unfinished
    assert [name for name in always + unfinished + never if may_change(name, finished=True)] == always

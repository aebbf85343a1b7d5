import pytest

from hetrlhf import InputError
from hetrlhf.api.configuration import Configured
from hetrlhf.modules import ShardedStrategy

PPO = "--config=conf/policy/ppo.yaml"


def test_a_nested_setting_can_be_null_and_leaves_its_neighbours():
    options = ["--model.kl.beta=0.3", "--model.kl.target", "null", "--model.init_args.reward.run=null"]
    module = Configured([PPO, *options]).model
    assert (module.kl.beta, module.kl.target, module.reward.run) == (0.3, None, None)


@pytest.mark.parametrize("setting", ["model.kl.target", "model.backbone.frozen", "trainer.max_steps"])
def test_a_bad_value_is_named_by_its_option(setting):
    with pytest.raises(InputError, match=rf"options: {setting}: Expected a [^:]+ value: abc$"):
        Configured([PPO, f"--{setting}=abc"])


def test_the_sharding_config_keeps_the_first_config_s_model():
    configured = Configured(["--config=conf/policy/cluster_dpo.yaml", "--config=conf/trainer/fsdp.yaml"])
    backbone = configured.model.backbone_config
    assert backbone.lora_rank and backbone.activation_checkpointing
    assert isinstance(configured.trainer.strategy, ShardedStrategy)

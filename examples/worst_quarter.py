"""A new aggregation rule driving PPO.

python examples/worst_quarter.py REWARD_RUN PROMPTS MODEL LEARNING_RATE RUN_DIR
"""

import sys

import lightning
from torch import Tensor

from hetrlhf.data import FeedbackDataModule
from hetrlhf.models.config import BackboneConfig
from hetrlhf.modules import PPO
from hetrlhf.modules.optimizer import OptimizerConfig
from hetrlhf.modules.policy.ppo_config import RewardConfig, RolloutConfig


def worst_quarter(rewards: Tensor, shares: Tensor) -> Tensor:
    """The mean reward of the quarter who like a response least: [..., members], [members] -> [...].

    Unlike the minimum, it cannot be decided by one odd annotator in a crowd.
    """
    rising, order = rewards.sort(-1)
    below = shares[order].cumsum(-1) - shares[order]
    inside = (0.25 - below).clamp(min=0).minimum(shares[order])
    return (rising * inside).sum(-1) / 0.25


reward_run, prompts, name, rate, run_dir = sys.argv[1:]
module = PPO(
    reward=RewardConfig(reward_run, rule=worst_quarter, missing_eos_penalty=0),
    rollout=RolloutConfig(samples=8, max_new_tokens=16),
    backbone=BackboneConfig(name),
    optimizer=OptimizerConfig(learning_rate=float(rate)),
)
data = FeedbackDataModule(prompts, batch_size=8)
lightning.Trainer(max_epochs=5, default_root_dir=run_dir).fit(module, datamodule=data)
module.save(run_dir)

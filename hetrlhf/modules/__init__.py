"""One LightningModule per algorithm."""

from hetrlhf.modules.base import FeedbackModule
from hetrlhf.modules.policy.base import PolicyModule
from hetrlhf.modules.policy.cluster_dpo import ClusterDPO
from hetrlhf.modules.policy.dpo import DPO
from hetrlhf.modules.policy.personal import PersonalPolicy
from hetrlhf.modules.policy.pop_dpo import POPDPO
from hetrlhf.modules.policy.ppo import PPO
from hetrlhf.modules.policy.ppo_config import KLConfig, RewardConfig, RolloutConfig, UpdateConfig
from hetrlhf.modules.policy.sft import SFT
from hetrlhf.modules.reward.axes import AxesReward
from hetrlhf.modules.reward.base import RewardModule
from hetrlhf.modules.reward.clustered import ClusteredReward
from hetrlhf.modules.reward.pooled import PooledReward
from hetrlhf.modules.reward.shared import SharedReward
from hetrlhf.training.strategy import ShardedStrategy

__all__ = [
    "DPO",
    "POPDPO",
    "PPO",
    "SFT",
    "AxesReward",
    "ClusterDPO",
    "ClusteredReward",
    "FeedbackModule",
    "KLConfig",
    "PersonalPolicy",
    "PolicyModule",
    "PooledReward",
    "RewardConfig",
    "RewardModule",
    "RolloutConfig",
    "ShardedStrategy",
    "SharedReward",
    "UpdateConfig",
]

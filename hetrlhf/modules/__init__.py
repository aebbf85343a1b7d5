"""One LightningModule per algorithm."""

from hetrlhf.modules.axes import AxesReward
from hetrlhf.modules.base import RewardModule
from hetrlhf.modules.clustered import ClusteredReward
from hetrlhf.modules.pooled import PooledReward
from hetrlhf.modules.shared import SharedReward

__all__ = ["AxesReward", "ClusteredReward", "PooledReward", "RewardModule", "SharedReward"]

"""A trained reward model, and what is asked of it: objectives, uncertainty, newcomers and questions."""

from hetrlhf.models.reward.model import RewardModel

__all__ = ["RewardModel"]

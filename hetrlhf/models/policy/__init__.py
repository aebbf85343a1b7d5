"""Language-model policies: their log probabilities, their samples, and rewards for those."""

from hetrlhf.models.policy.model import REFERENCE, Policy

__all__ = ["REFERENCE", "Policy"]

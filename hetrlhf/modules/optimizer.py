"""AdamW with a linear warm-up, as in Appendix J."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hetrlhf.runtime.sharding import is_sharded
from hetrlhf.training.hyperparameters import require_at_least


@dataclass
class OptimizerConfig:
    """
    Args:
        learning_rate: for the backbone's layers. LoRA adapters take ten times this.
        head_learning_rate: for a reward's head, or PPO's value head.
        weight_decay: AdamW's, on the backbone; a head has its own penalty.
        warmup_steps: the rates rise linearly over this many steps, and then stay.
    """

    learning_rate: float = 2e-5
    head_learning_rate: float = 3e-3
    weight_decay: float = 0.0
    warmup_steps: int = 10

    def __post_init__(self) -> None:
        require_at_least(self, "model.optimizer", **dict.fromkeys(vars(self), 0))


def adamw(config: OptimizerConfig, backbone: nn.Module, head: nn.Module | None) -> dict[str, Any]:
    """What `configure_optimizers` returns."""
    trained = {name: parameter for name, parameter in backbone.named_parameters() if parameter.requires_grad}
    # An adapter starts at zero and is a product of two matrices, so it moves far more slowly.
    rate = config.learning_rate * (10 if any(".lora_" in name for name in trained) else 1)
    groups: list[dict[str, Any]] = [
        {
            "params": [weight for name, weight in trained.items() if is_sharded(name, weight) == split],
            "lr": rate,
            "weight_decay": config.weight_decay,
        }
        # A fused step cannot mix sharded and whole weights. One process keeps the groups, for checkpoints.
        for split in (True, False)
    ]
    if head is not None:
        groups.append(
            {"params": list(head.parameters()), "lr": config.head_learning_rate, "weight_decay": 0.0}
        )
    optimizer = torch.optim.AdamW(groups, fused=True)
    warmup = max(config.warmup_steps, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / warmup))
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

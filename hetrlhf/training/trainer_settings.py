"""The Trainer's settings under which a run would go wrong, where Lightning itself does not object."""

import torch
from lightning import Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from hetrlhf.errors import InputError
from hetrlhf.runtime.private import spawns_ranks
from hetrlhf.training.strategy import ShardedStrategy

DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
# Stored features, the frozen layers' cache and the checkpoints would not follow what these do.
_CHANGE_THE_MODEL = (
    callbacks.BaseFinetuning,
    callbacks.BatchSizeFinder,
    callbacks.LearningRateFinder,
    callbacks.ModelPruning,
    callbacks.StochasticWeightAveraging,
    callbacks.WeightAveraging,
)


def require_supported(trainer: Trainer) -> None:
    strategy = trainer.strategy
    if trainer.precision not in DTYPES:
        raise InputError(f"trainer.precision must be one of {', '.join(DTYPES)}, not {trainer.precision}")
    if (device := strategy.root_device.type) not in ("cpu", "cuda"):  # MPS has no float64
        raise InputError(f"trainer.accelerator must be cpu or cuda, not {device}")
    if spawns_ranks(strategy):
        raise InputError(
            "ranks that are spawned or forked, as in a notebook, hand back only part of a run; set "
            "trainer.devices to 1, or run a script with trainer.strategy ddp"
        )
    plain = isinstance(strategy, SingleDeviceStrategy | DDPStrategy | ShardedStrategy)
    if not plain or isinstance(strategy, DeepSpeedStrategy):
        raise InputError("to shard, add --config conf/trainer/fsdp.yaml or use hetrlhf's ShardedStrategy")
    for name in ("accumulate_grad_batches", "check_val_every_n_epoch", "val_check_interval"):
        if (value := getattr(trainer, name, None)) is not None and value <= 0:
            raise InputError(f"trainer.{name} must be positive, not {value}")
    by_time = not hasattr(trainer, "val_check_interval")
    if by_time and trainer.world_size > 1:  # each rank would go by its own clock
        raise InputError("on several ranks, trainer.val_check_interval must be in batches, and not a time")
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, _CHANGE_THE_MODEL):
            raise InputError(
                f"trainer.callbacks: {type(callback).__name__} changes the model outside its training "
                "steps, which is not supported"
            )

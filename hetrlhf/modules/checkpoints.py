"""Amendments to Lightning's checkpoints."""

from typing import Any

from lightning import LightningModule

from hetrlhf.errors import InputError


def leave_out_frozen(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Frozen weights come from the backbone again; the module must load with `strict_loading` off."""
    for name in _frozen_names(module):
        del checkpoint["state_dict"][name]


def require_all_trained(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    if checkpoint["state_dict"].keys() != module.state_dict().keys() - _frozen_names(module):
        raise InputError("cannot resume: the checkpoint is of a model with other trainable weights")


def reopen_unfinished_epoch(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Lightning counts an epoch that `max_steps` or `max_time` cut short as done, and would skip its rest."""
    loop = checkpoint["loops"]["fit_loop"]
    if 0 < loop["epoch_loop.batch_progress"]["current"]["ready"] < module.trainer.num_training_batches:
        for epochs in loop["epoch_progress"].values():
            epochs["processed"] = epochs["completed"] = epochs["started"] - 1


def _frozen_names(module: LightningModule) -> set[str]:
    return {name for name, parameter in module.named_parameters() if not parameter.requires_grad}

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


def require_finite_weights(module: LightningModule) -> None:
    """A step's own loss is from before its update, so it cannot vouch for the weights that are saved."""
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and not parameter.detach().sum().isfinite():
            raise InputError(
                f"{name} is not finite after step {module.global_step}: the gradient overflowed; lower the "
                "learning rate. The last checkpoint stays"
            )


def reopen_unfinished_epoch(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Lightning counts an epoch that `max_steps` or `max_time` cut short as done, and would skip its rest."""
    loop = checkpoint["loops"]["fit_loop"]
    if 0 < loop["epoch_loop.batch_progress"]["current"]["ready"] < module.trainer.num_training_batches:
        for epochs in loop["epoch_progress"].values():
            epochs["processed"] = epochs["completed"] = epochs["started"] - 1


def _frozen_names(module: LightningModule) -> set[str]:
    parameters = module.named_parameters(remove_duplicate=False)
    return {name for name, parameter in parameters if not parameter.requires_grad}

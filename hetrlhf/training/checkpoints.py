"""Amendments to Lightning's checkpoints."""

import re
from typing import Any

import xxhash
from lightning import LightningModule

from hetrlhf.errors import InputError
from hetrlhf.runs.manifest import FORMAT_VERSION
from hetrlhf.runtime.cache import fingerprint
from hetrlhf.runtime.packed_model import PackedModel
from hetrlhf.runtime.sharding import local
from hetrlhf.training.ranks import from_all_ranks

_SETTINGS = "the backbone's settings"
_INCIDENTAL = re.compile("_|transformers_version|dtype|use_cache")


def leave_out_frozen(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Frozen weights come from the backbone again; the module must load with `strict_loading` off."""
    for name in _frozen_names(module):
        del checkpoint["state_dict"][name]


def require_known_format(checkpoint: dict[str, Any]) -> None:
    version = checkpoint.get("format_version")
    if not isinstance(version, int):
        raise InputError("cannot resume: the checkpoint has no format version, so hetrlhf did not write it")
    if version > FORMAT_VERSION:
        raise InputError(
            f"cannot resume: the checkpoint's format is version {version}, and this hetrlhf reads up to "
            f"{FORMAT_VERSION}; upgrade hetrlhf"
        )


def backbone_digests(backbone: PackedModel) -> dict[str, str]:
    """Of a backbone just loaded: before it is rounded or sharded, so that any machine gets the same."""
    if not backbone.sides:
        return {}
    weights, tokenizer = xxhash.xxh3_128(), backbone.text.tokenizer
    for name, weight in sorted(backbone.model.named_parameters()):
        if ".lora_" not in name:
            weights.update(fingerprint(weight))
    tokens = repr((sorted(tokenizer.get_vocab().items()), tokenizer.chat_template))
    settings = {
        f"{_SETTINGS} ({name})": repr(value)
        for name, value in backbone.model.config.to_dict().items()
        if isinstance(value, str | int | float) and not _INCIDENTAL.match(name)
    }
    return settings | {
        "the backbone's weights": weights.hexdigest(),
        "the backbone's vocabulary and chat template": xxhash.xxh3_128_hexdigest(tokens.encode()),
    }


def require_same_sources(sources: dict[str, str], checkpoint: dict[str, Any]) -> None:
    """A checkpoint of format 1 has no digests to compare."""
    for source, digest in checkpoint.get("sources", {}).items():
        # Another version of transformers may know other settings.
        if sources.get(source, digest if source.startswith(_SETTINGS) else None) != digest:
            commit = checkpoint.get("revision") if source.startswith("the backbone") else None
            raise InputError(
                f"cannot resume: {source} have changed since the checkpoint was written; put back what the "
                f"run began with{f' (--model.backbone.revision {commit})' if commit else ''}, or start a new "
                "run in another folder"
            )


def require_all_trained(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    if checkpoint["state_dict"].keys() != module.state_dict().keys() - _frozen_names(module):
        raise InputError("cannot resume: the checkpoint is of a model with other trainable weights")


def require_finite_weights(module: LightningModule) -> None:
    """A step's own loss is from before its update, so it cannot vouch for the weights that are saved."""
    module.trainer.strategy.barrier()
    trained = {name: local(weight) for name, weight in module.named_parameters() if weight.requires_grad}
    own = [name for name, weight in trained.items() if not weight.detach().sum().isfinite()]
    if names := from_all_ranks(module.trainer, own):
        raise InputError(
            f"{names[0]} is not finite after step {module.global_step}: the gradient overflowed; lower the "
            "learning rate. The last checkpoint stays"
        )


def settle_position(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Record the last epoch as plainly open or plainly over.

    Lightning counts an epoch that `max_steps` or `max_time` cut short as done, and would skip its rest.
    Resuming under `max_steps`, it would enter a finished epoch again, and count it twice.
    """
    loop, length = checkpoint["loops"]["fit_loop"], module.trainer.num_training_batches
    batches = loop["epoch_loop.batch_progress"]
    over = batches["current"]["completed"] >= length
    if over or 0 < batches["current"]["ready"] < length:
        for epochs in loop["epoch_progress"].values():
            epochs["processed"] = epochs["completed"] = epochs["started"] - (not over)
    if over:
        batches |= {"current": dict.fromkeys(batches["current"], 0), "is_last_batch": False}


def _frozen_names(module: LightningModule) -> set[str]:
    parameters = module.named_parameters(remove_duplicate=False)
    return {name for name, parameter in parameters if not parameter.requires_grad}

"""A reward model as JSON values and tensors: its part of the run folder, and of a checkpoint."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from hetrlhf.errors import InputError
from hetrlhf.models import axes_head, bayesian, linear_head, peers  # noqa: F401 (the kinds of head that we ship)
from hetrlhf.models.backbone import OTHER_FOLDER, Backbone, BackboneConfig, open_backbone
from hetrlhf.models.columns import Columns
from hetrlhf.models.config import NO_BACKBONE, Format1Backbone
from hetrlhf.models.existing_head import ExistingHead
from hetrlhf.models.judged import JudgedTexts
from hetrlhf.models.laplace import Laplace
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward import RewardModel
from hetrlhf.models.storable import described, rebuilt
from hetrlhf.runs import format_1
from hetrlhf.runs.history import packed_history, unpacked_history
from hetrlhf.runs.manifest import BACKBONE_FOLDER
from hetrlhf.runtime.config import TEMPLATE_SETTINGS

_HEAD = "head.safetensors"
_MEMBERSHIP = ("member_kind", "members", "annotators", "clusters")
_VECTORS = ("mean_basis", "held_out_share")
_SUMMARIES = {"laplace": Laplace, "sample": Representation}
# With their values in a run that was saved without them.
_LATER_SETTINGS = TEMPLATE_SETTINGS | {"keep_head": False, "as_chat": None, "depths": 1}
# Settings that shape the scores. The others are about the machine, so the folder has no say in them.
_BACKBONE_SETTINGS = (
    "frozen",
    "max_length",
    "pooling",
    "read_prompt",
    "prefix",
    "as_format_1",
    *_LATER_SETTINGS,
)
_CHECKPOINT_LENGTH = 8192


def packed(model: RewardModel) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """All but the backbone's model."""
    head = model.head
    tensors = head.state_dict(prefix="head.") | {name: getattr(head, name) for name in _VECTORS}
    tensors["trained"] = None if model.trained is None else torch.from_numpy(model.trained)
    for name in _SUMMARIES:
        tensors |= {f"{name}.{key}": own for key, own in getattr(getattr(head, name), "__dict__", {}).items()}
    if head.judged:
        tensors |= {f"judged.{name}": own for name, own in head.judged.tensors().items()}
    about = {"head": described(head)} | {name: getattr(model, name) for name in _MEMBERSHIP}
    if model.rated:
        about["rated"] = model.rated
    if model.attributes:
        about["attributes"] = model.attributes
    if columns := model.backbone.columns:
        about["features"], tensors["columns"] = columns.sizes, columns.table
    if model.origin:
        about["origin"], (about["history"], later) = model.origin, packed_history(model.history)
        tensors |= {f"history.{name}": own for name, own in later.items()}
    return about, {
        name: own.cpu().contiguous().clone() for name, own in tensors.items() if torch.is_tensor(own)
    }


def unpacked(backbone: Backbone, about: dict[str, Any], tensors: dict[str, Tensor]) -> RewardModel:
    def under(part: str) -> dict[str, Tensor]:
        return {
            name.partition(".")[2]: own.cpu() for name, own in tensors.items() if name.startswith(f"{part}.")
        }

    if "features" in about:
        backbone.use_columns(Columns(about["features"], tensors["columns"].cpu()))
    head = rebuilt(about["head"]).take_tensors(under("head")).eval()
    for name in _VECTORS:
        setattr(head, name, tensors[name].cpu() if name in tensors else None)
    for name, summary in _SUMMARIES.items():
        setattr(head, name, summary(**under(name)) if under(name) else None)
    head.judged = JudgedTexts.from_tensors(under("judged")) if under("judged") else None
    if head.count != len(about["members"]):
        raise ValueError(f"its head has {head.count} members, and it names {len(about['members'])}")
    model = RewardModel(backbone, head, **{name: about[name] for name in _MEMBERSHIP})
    model.trained = tensors["trained"].cpu().numpy() if "trained" in tensors else None
    if "origin" in about:
        model.origin, model.history = about["origin"], unpacked_history(about["history"], under("history"))
    return model


def write_reward(model: RewardModel, folder: Path) -> dict[str, Any]:
    """Write the weights, and return the manifest's entries."""
    about, tensors = packed(model)
    model.backbone.save(folder / BACKBONE_FOLDER)
    save_file(tensors, folder / _HEAD)
    if others := model.backbone.others:
        about["other_backbones"] = [
            {name: getattr(own.config, name) for name in ("name", *_BACKBONE_SETTINGS)} for own in others
        ]
    return {
        "type": "reward",
        "base_model": model.backbone.config.name,
        "base_revision": model.backbone.revision,
        "backbone": {name: getattr(model.backbone.config, name) for name in _BACKBONE_SETTINGS},
    } | about


def read_reward(manifest: dict[str, Any], folder: Path, trusted: bool) -> RewardModel:
    tensors = load_file(folder / _HEAD)
    if manifest["format_version"] == 1:
        manifest, tensors = format_1.migrated(manifest, tensors, folder)
    rebuilt(manifest["head"])  # a class that is missing is named before the backbone loads
    settings = {name: (_LATER_SETTINGS | manifest["backbone"])[name] for name in _BACKBONE_SETTINGS}
    config = Format1Backbone if settings.pop("as_format_1") else BackboneConfig
    source = NO_BACKBONE if manifest["base_model"] == NO_BACKBONE else str(folder / BACKBONE_FOLDER)
    backbone = open_backbone(config(source, trust_remote_code=trusted, **settings))
    for at, other in enumerate(manifest.get("other_backbones", ())):
        own = {name: other[name] for name in settings}
        source = str(folder / BACKBONE_FOLDER / OTHER_FOLDER.format(at))
        backbone.others.append(Backbone(BackboneConfig(source, trust_remote_code=trusted, **own)))
        backbone.others[-1].config.name = other["name"]
    backbone.config.name, backbone.revision = manifest["base_model"], manifest.get("base_revision")
    return unpacked(backbone, manifest, tensors)


def read_checkpoint(name: str, trusted: bool) -> RewardModel:
    """A sequence classifier, as a reward of one member."""
    backbone = Backbone(BackboneConfig(name, 1, max_length=_CHECKPOINT_LENGTH, trust_remote_code=trusted))
    if (column := backbone.parts.existing_column) is None:
        raise InputError(f"{name}: its head cannot serve as a reward")
    return RewardModel.pooled(backbone, ExistingHead(column), [])
